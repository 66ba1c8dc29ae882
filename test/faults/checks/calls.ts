import type { LockMode } from 'nestjs-distributed-lock';
import type { Entry, EntryOf } from '../history.js';
import type { RuleName } from './recipes/rules.js';

export type CheckName =
  'updates' | 'overlap' | 'permits' | 'tokens' | 'progress' | 'leftovers' | 'errors' | 'exercise' | RuleName;

/** Something that should not have happened. */
export interface Finding {
  check: CheckName;
  at: number;
  text: string;
  /** The exception in the promises that covers it, if one does. */
  excuse?: 'forgot' | 'evicted';
}

/** All that the history says about one call. */
export interface Call extends EntryOf<'asked'> {
  entered?: EntryOf<'entered'>;
  lastHeldAt?: number;
  acknowledged?: EntryOf<'acknowledged'>;
  refused?: EntryOf<'refused'>;
  undone?: EntryOf<'undone'>;
  noted?: EntryOf<'noted'>;
  ended?: EntryOf<'ended'>;
}

/**
 * The time for which a caller certainly believed that it held a key: from after its first `assertHeld()` to before the
 * last one that passed. With only one, `to` is just before `from`.
 */
export interface Belief {
  call: string;
  worker: string;
  key: string;
  mode: LockMode;
  permits: number;
  token: bigint;
  askedAt: number;
  /** Just before the first `assertHeld()`. */
  enteringAt: number;
  from: number;
  to: number;
}

export function callsOf(history: readonly Entry[]): Call[] {
  const calls = new Map<string, Call>();
  for (const entry of history) {
    if (entry.type === 'asked') calls.set(entry.call, { ...entry });
    const call = 'call' in entry && calls.get(entry.call!);
    if (!call) continue;
    if (entry.type === 'held') call.lastHeldAt = entry.before;
    else if (entry.type === 'entered') call.entered = entry;
    else if (entry.type === 'acknowledged') call.acknowledged = entry;
    else if (entry.type === 'refused') call.refused = entry;
    else if (entry.type === 'undone') call.undone = entry;
    else if (entry.type === 'noted') call.noted = entry;
    else if (entry.type === 'ended') call.ended = entry;
  }
  return [...calls.values()];
}

/** The beliefs about each key, in the order in which they began. */
export function beliefsByKey(calls: readonly Call[]): Belief[][] {
  const byKey = new Map<string, Belief[]>();
  for (const { call, worker, keys, mode, permits = 1, at, entered, lastHeldAt } of calls) {
    if (!entered) continue;
    const times = { askedAt: at, enteringAt: entered.before, from: entered.at, to: lastHeldAt ?? entered.before };
    for (const key of keys) {
      if (!byKey.has(key)) byKey.set(key, []);
      byKey.get(key)!.push({ call, worker, key, mode, permits, token: BigInt(entered.tokens[key]!), ...times });
    }
  }
  return [...byKey.values()].map((beliefs) => beliefs.sort((a, b) => a.from - b.from));
}

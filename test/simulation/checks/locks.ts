import { isRecipeKey } from '../../../lib/common/keys.js';
import type { Call } from '../../faults/checks/calls.js';
import { entriesOf, type Entry, type Finding, type Setup } from '../history.js';
import { DRIFT, stretched } from '../world.js';
import { faultsIn } from './faults.js';

export type LockCall = Call & { waitMs: number; isNested?: boolean; maxHoldMs?: number; entered?: { leftMs?: number } };

const EXPECTED_CODES = ['LOCK_TIMEOUT', 'LOCK_BACKEND', 'LOCK_LOST', 'CANCELLED'];
const OUTAGES = ['cut', 'silent', 'lost replies', 'restart'];

/** Every wait ends in time, and every error is true. */
export function* checkCalls(calls: readonly LockCall[], history: readonly Entry[], setup: Setup): Generator<Finding> {
  const { leaseMs, latencyMs } = setup;
  const faultsOf = faultsIn(history, setup);
  const closing = new Set(
    entriesOf(history, 'fault').flatMap(({ victim, kind }) => (kind === 'kill' || kind === 'shutdown' ? victim : [])),
  );
  for (const { call, worker, at: askedAt, waitMs, keys, isNested, maxHoldMs, entered, ended } of calls) {
    const finding = (check: string, text: string) => ({ check, at: ended?.at ?? askedAt, text: `${call} ${text}` });
    if (!ended) {
      if (!closing.has(worker)) yield finding('errors', 'never ended');
      continue;
    }
    const { code } = ended;
    const faults = faultsOf(worker, askedAt, ended.at);
    // A nested call ends with the loss of the lock around it, which that lock's own call answers for.
    const wasStuck = entered && ended.at - entered.at >= (maxHoldMs ?? Infinity) / (1 + DRIFT) - 1;
    const isLost = code === 'LOCK_LOST' && !isNested && !wasStuck;
    const isExpected = code === 'DEADLOCK' ? waitMs === Infinity : EXPECTED_CODES.includes(code!);
    if (code && !isExpected) yield finding('errors', `failed with ${ended.message}`);
    else if (code && entered && code !== 'LOCK_LOST') yield finding('errors', `ran, and got ${code}`);
    else if (faults.length === 0 && (code === 'LOCK_BACKEND' || isLost)) {
      yield finding('verdicts', `got ${code} with no fault near it`);
    }
    const [only] = faults.length === 1 ? faults : [];
    if (isLost && only && OUTAGES.includes(only.kind) && only.ms < leaseMs / 3) {
      yield finding('blips', `lost its lock in an outage of ${Math.round(only.ms)} ms`);
    }
    const wasCutOff = faults.some(
      ({ kind, at, ms }) => OUTAGES.includes(kind) && at + leaseMs / 4 < askedAt && at + ms > ended.at,
    );
    if (code === 'LOCK_TIMEOUT' && wasCutOff && !faults.some(({ kind }) => kind === 'freeze' || kind === 'slow')) {
      yield finding('verdicts', 'was told that the key is busy, and never reached the store');
    }
    if (faults.some(({ kind }) => kind === 'freeze')) continue;
    // It had its lock, lost it before its first look, and has since waited for the release.
    if (code === 'LOCK_LOST' && !entered) continue;
    const waitedMs = (entered ?? ended).at - askedAt;
    // The grace covers a dozen answers, each perhaps behind another.
    // A link that was once slow counts as slow until it next answers.
    const answerMs = 4 * latencyMs;
    const graceMs = faultsOf(worker, 0, ended.at).length > 0 ? 1600 : Math.min(100 + 12 * answerMs, 1600);
    if (waitedMs > stretched(waitMs === 0 ? 2 * leaseMs * keys.length + 100 : waitMs + graceMs)) {
      yield finding('waits', `waited ${Math.round(waitedMs)} ms, with a wait of ${waitMs} ms`);
    }
  }
}

/** A turn starts at most 0.7 leases, by the holder's clock, after its last confirmed renewal was sent. */
const LEAST_SHARE_AT_ENTRY = 1 - 0.7 / (1 - DRIFT) - 0.001;

/** A holder gives up before the store does, and does not start on a claim that is about to expire. */
export function* checkDeadlines(
  calls: readonly LockCall[],
  history: readonly Entry[],
  setup: Setup,
): Generator<Finding> {
  const expiredAt = new Map(entriesOf(history, 'expired').map(({ token, at }) => [BigInt(token), at]));
  for (const { call, keys, isNested, entered, lastHeldAt } of calls) {
    if (!entered) continue;
    const at = lastHeldAt ?? entered.at;
    if (Object.values(entered.tokens).some((token) => at > (expiredAt.get(BigInt(token) / 64n) ?? Infinity))) {
      yield { check: 'deadlines', at, text: `${call} believed in a claim that had expired` };
    }
    // The work of these starts some time after their turn: a tick, say, is written down first.
    if (keys.length > 1 || isNested || keys.some(isRecipeKey)) continue;
    if ((entered.leftMs ?? Infinity) < setup.leaseMs * LEAST_SHARE_AT_ENTRY) {
      yield { check: 'deadlines', at: entered.at, text: `${call} entered with hardly any of its lease left` };
    }
  }
}

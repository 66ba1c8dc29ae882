import type { Fact as SuiteFact } from '../faults/history.js';

/** The calls of recipes. The first word names the check that judges each. */
export const RECIPE_NAMES = [
  ...['once', 'tick', 'interval', 'leader-tick', 'rate-limit', 'latch count', 'latch wait', 'barrier'],
  ...['reservation', 'reservation resume', 'reservation extend', 'reservation release'],
] as const;

export type RecipeName = (typeof RECIPE_NAMES)[number];

/** The fault suite's facts about lock calls, and those that only a simulation can know. */
export type Fact =
  | (Extract<SuiteFact, { type: 'asked' }> & { waitMs?: number; isNested?: boolean; maxHoldMs?: number })
  /** `leftMs`: how long the claim had left in the store. */
  | (Extract<SuiteFact, { type: 'entered' }> & { leftMs?: number })
  | Extract<SuiteFact, { type: 'held' | 'ended' | 'killed' | 'crashed' }>
  /** It lasts for `ms`. `victim` is a process, or `store` if it reaches all of them. */
  | { type: 'fault'; kind: string; victim: string; ms: number }
  /** The store took a granted claim away behind its holder's back. */
  | { type: 'taken'; key: string; token: string; why: 'evicted' | 'forgot' }
  | { type: 'expired'; key: string; token: string }
  /** `cost` is that of a rate-limited call, and `token` that of the reservation that a call is about. */
  | { type: 'began'; call: string; worker: string; recipe: RecipeName; key: string; cost?: number; token?: number }
  /** A recipe's work started. For a rate limit, `value` is the time of the grant on the store's clock. */
  | { type: 'worked'; call: string; value?: number }
  | { type: 'returned'; call: string; value?: string; code?: string; message?: string }
  | { type: 'leftover'; what: string };

export type Entry = Fact & { at: number };
export type EntryOf<Type extends Entry['type']> = Extract<Entry, { type: Type }>;

export function entriesOf<Type extends Entry['type']>(history: readonly Entry[], type: Type): EntryOf<Type>[] {
  return history.filter((entry): entry is EntryOf<Type> => entry.type === type);
}

/** Something that should not have happened. */
export interface Finding {
  check: string;
  at: number;
  text: string;
  excuse?: string;
}

/** What a seed has chosen for a whole run. */
export interface Setup {
  leaseMs: number;
  batchWindowMs: number;
  /** The longest time that a message takes on a healthy link. Some processes have a link that is ten times as fast. */
  latencyMs: number;
  maxInFlight: number;
}

export const PERMITS = 2;
export { LATCH_COUNT, PARTIES } from '../faults/checks/recipes/shared-rules.js';
export const RATE = { limit: 3, per: 2000 };
export const INTERVAL_MS = 3000;
export const RESERVED_MS = 2000;
export const EXTENDED_MS = 4000;

/** The result of a leader's tick that its process thinks an earlier release may have run. */
export const IN_DOUBT = 'in doubt';

export function format({ at, type, ...rest }: Entry): string {
  return `${at.toFixed(3).padStart(11)} ${type.padEnd(8)} ${JSON.stringify(rest)}`;
}

/** The calls that a finding names, with the faults around them. */
export function shorten(history: readonly Entry[], { at, text }: Finding, leaseMs: number): string[] {
  const words = new Set(text.split(/[\s,:()]+/));
  const workers = new Set([...words].map((word) => word.split('.')[0]));
  const isNamed = (entry: Entry) => 'call' in entry && words.has(entry.call);
  const from = Math.min(at, history.find(isNamed)?.at ?? at) - leaseMs;
  const isNear = (entry: Entry) =>
    entry.type === 'fault' && entry.at + entry.ms > from && (entry.victim === 'store' || workers.has(entry.victim));
  return history
    .filter((entry) => isNamed(entry) || (entry.at <= at && isNear(entry)))
    .slice(-40)
    .map(format);
}

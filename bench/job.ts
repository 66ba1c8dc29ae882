/** What runs under the lock. */
export type Section =
  /** Nothing. */
  | 'empty'
  /** A GET and a SET of a counter in Redis. */
  | 'get-set'
  /** The same, with a 2 ms sleep between them. */
  | 'slow'
  /** A read and a write of a counter in a file: a few microseconds, and Java can do it too. */
  | 'file'
  /** A GET alone, for holders that share. */
  | 'get';

/** The load of one run. */
export interface Load {
  readonly processes: number;
  readonly callers: number;
  readonly section: Section;
  /** Each caller has a key to itself. */
  readonly ownKeys?: boolean;
  /** Each caller's pause between its turns. */
  readonly pauseMs?: number;
  /** Each caller makes one call, this long after the one before, whether or not that has ended. */
  readonly oneCallEveryMs?: number;
  readonly keysPerCall?: number;
  /** The callers arrive over this time, and wait behind a holder that never lets go. */
  readonly idleArrivalMs?: number;
}

/** What one worker process is told. */
export interface Job extends Load {
  readonly index: number;
  readonly contender: string;
  /** The lock store's address. */
  readonly address: string;
  readonly key: string;
  readonly counterFile: string;
}

/** The measured time, on the monotonic clock that all processes of a machine share. */
export interface Window {
  readonly fromMs: number;
  readonly toMs: number;
}

/** What one worker process saw. */
export interface Tally {
  /** Warm-up included, for the check against the counter. */
  allSections: number;
  sections: number;
  holderChanges: number;
  /** Includes the callers still waiting at the end. */
  longestWaitMs: number;
  unserved: number;
}

/** The shared monotonic clock. */
export function sharedNowMs(): number {
  return Number(process.hrtime.bigint()) / 1e6;
}

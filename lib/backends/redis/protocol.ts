import { LockBackendError } from '../../common/errors.js';
import type { Claim, ClaimInfo, LockMode, LockState, Owner } from '../../store/contract.js';
import type { RecordContent } from '../../store/records.js';
import { permanentError } from './errors.js';

/** What the script answers to one operation. */
export type Result = string | number | string[];

/** What a call of the script answers: the news and then each result, or only the result of a shortcut. */
export type Reply = Result[] | string | number;

/** The script's news when it took only shortcuts. */
export const DID_NOT_LOOK = -1;

/** The news about the server, and then the result of each operation. */
export function resultsOf(reply: Reply): Result[] {
  return Array.isArray(reply) ? reply : [DID_NOT_LOOK, reply];
}

/** One operation of the script. If the link fails before the answer, `fail` is called in place of `done`. */
export interface Operation {
  readonly key: string;
  readonly text: string;
  done(result: Result, sentAtMonoMs: number): void;
  fail?(cause: Error): void;
}

const MODE_MARKS: Readonly<Record<LockMode, string>> = { exclusive: 'x', write: 'w', read: 'r', semaphore: 's' };
const MODES: Readonly<Record<string, LockMode>> = { x: 'exclusive', w: 'write', r: 'read', s: 'semaphore' };

/**
 * The operations of the script, as text. Each is safe to repeat or to arrive late, apart from `evict`. Several answer
 * with the milliseconds until the queue may move by itself, which are negative if only a quiet period holds it up.
 */
export const OPERATIONS = {
  /**
   * Answers with the token, with `q` and those milliseconds, or with `b` for a busy try. Unless the key was free, the
   * first two are followed by how many claims the owner has there. A waiter also gets the id of the claim directly ahead,
   * if that is the owner's.
   */
  enqueue: ({ id, mode, permits, tryOnly, label }: Claim): string =>
    `e${id} ${MODE_MARKS[mode]}${permits} ${tryOnly ? 't' : 'q'}${label === undefined ? '' : `\n${label}`}`,
  /** Answers 1, or 0 if the claim was not there. */
  release: (claimId: string): string => `d${claimId}`,
  /** Answers 1 if `claim` has the key to itself, and otherwise with those milliseconds and the owner's digest. */
  renew: (claim: Claim, sole: boolean): string => `r${claim.id}${sole ? ' sole' : ''}`,
  /**
   * Renews, and answers with those milliseconds and each of the owner's claims with its token, or 0. The queue is
   * searched only if it has claims of the owner besides the `known` ones.
   */
  audit: (owner: Owner, known: readonly Claim[]): string =>
    `a${owner.id} ${known.map(({ id }) => id.slice(owner.id.length)).join('')}`,
  /** Answers with the descriptions of the claims. */
  inspect: (owner: Owner, withWaiters: boolean, limit: number | undefined): string =>
    `${withWaiters ? 'i' : 'h'}${owner.id} ${limit ?? ''}`,
  /** Answers with the descriptions of the holders that it removed. */
  evict: (owner: Owner): string => `x${owner.id}`,
  /** Takes and frees a lock. Answers 0, or how long the quiet period still lasts. */
  ping: (owner: Owner): string => `p${owner.id}.0`,
  /** Answers with the time, 0, and the record's version, times and value if there is one. */
  readRecord: 'G-',
  /** Answers as `readRecord` if the version differs, and otherwise with 1 for the 0 and without the value. */
  writeRecord: (expectedVersion: bigint, { ttlMs, value }: RecordContent): string =>
    `W${expectedVersion} ${ttlMs} =${value}`,
  /** Answers with keys from the expiry index that are due. */
  listExpired: (limit: number): string => `S- ${limit}`,
  /** These two remove a key that is due, or else correct the index. */
  expireQueue: (owner: Owner): string => `t${owner.id}`,
  expireRecord: 'X-',
};

/** The part of a claim's description that says which process made the claim. JSON has no line break, so a label can follow one. */
export function describeProcess({ host, pid }: Owner): string {
  return JSON.stringify([host, pid]);
}

/** The counter in a claim's id. */
export function counterOf(claimId: string): number {
  return parseInt(claimId.slice(claimId.indexOf('.') + 1), 36);
}

/** The error that an operation raised inside the script, if it did. */
export function errorOf(result: Result, key: string): Error | undefined {
  if (typeof result !== 'string' || !result.startsWith('!')) return undefined;
  if (!isForeign(result)) return permanentError(result.slice(1));
  return new LockBackendError(
    `the Redis key ${JSON.stringify(key)} holds other data; delete it, or choose another prefix`,
  );
}

/** Whether an operation found something other than a queue at its key. */
export function isForeign(result: Result): boolean {
  return typeof result === 'string' && result.startsWith('!WRONGTYPE');
}

/** Reads the descriptions that `inspect` answers with. */
export function readState(descriptions: readonly string[]): LockState {
  const state: LockState = { holders: [], waiters: [] };
  for (const description of descriptions) {
    const [, mark = '', token, since, process = '', label] =
      /^(.)\d+ (\d+) (\d+) ([^\n]*)(?:\n(.*))?$/s.exec(description) ?? [];
    const [host, pid] = JSON.parse(process) as [string, number];
    const info: ClaimInfo = { mode: MODES[mark] ?? 'exclusive', host, pid, label, since: new Date(Number(since)) };
    (token === '0' ? state.waiters : state.holders).push(info);
  }
  return state;
}

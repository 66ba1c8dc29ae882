import type { Clock } from './clock.js';
import type { RecordStore } from './records.js';

/**
 * What a claim asks for. `exclusive` and `write` behave alike, and differ only in the Curator recipe that they meet on
 * ZooKeeper. `semaphore` claims have a queue of their own, unrelated to the lock with the same key.
 */
export type LockMode = 'exclusive' | 'write' | 'read' | 'semaphore';

/** Which of a key's two queues is meant. */
export type LockKind = 'lock' | 'semaphore';

/** Names one queue of claims. */
export interface LockTarget {
  /** Well-formed text of 1 to 512 bytes, which may hold any character, NUL included. */
  readonly key: string;
  readonly kind: LockKind;
}

/**
 * One place in a key's queue. The core makes it, and the store reports on it through its methods. They never throw,
 * may be called again or late, and may call back into the store before they return.
 */
export interface Claim extends LockTarget {
  /** Unique for all time: the store's `owner.id`, a dot and a counter. At most 40 characters of `[0-9a-z.]`. */
  readonly id: string;
  readonly mode: LockMode;
  /** A semaphore claim is admitted while there are fewer holders than this. It is 1 in the other modes. */
  readonly permits: number;
  /** Never queues: the store answers with `grant` or `refuse`. It must not overtake a waiter either. */
  readonly tryOnly: boolean;
  /** Well-formed text of at most 256 bytes, for `inspect`. */
  readonly label: string | undefined;

  /**
   * The store has the claim, waiting or granted, and keeps it for `leaseMs` from a request that was sent at
   * `sentAtMonoMs` (`performance.now()`, read before sending). Call it on the first reply and after every renewal.
   * A shorter `leaseMs` than before takes back what was confirmed earlier.
   */
  confirm(sentAtMonoMs: number, leaseMs: number): void;
  /**
   * The claim holds the lock. Tokens of successive exclusive grants of a key strictly rise, and stay below 2^57. The
   * caller enters only once a recent `confirm` covers the claim, so the two may come in either order.
   */
  grant(token: bigint): void;
  /**
   * The claim directly ahead of this waiting one is this store's own claim `id`. A store need not say so. If it does, the
   * core serves such neighbours without the round trip of a hand-off.
   */
  follows(id: string): void;
  /**
   * The claim waits for the store and not for a holder, as in a pause after a restart or while replicas must acknowledge
   * its grant. A wait that ends now blames the store, with this reason. `grant` or `undefined` ends that state.
   */
  holdBack(reason: string | undefined): void;
  /** A `tryOnly` claim found that somebody holds the key or is ahead in its queue. For any other delay, use `holdBack`. */
  refuse(): void;
  /** The store no longer has the claim. A holder is told, with this reason; a waiter queues again with a new claim. */
  drop(reason: string): void;
  /** The store cannot serve the claim, and waiting would not help. Its waiters get a `LockBackendError`. */
  fail(cause: Error): void;
}

/** A holder or a waiter. To a store, callers that share a batch are one. */
export interface ClaimInfo {
  readonly mode: LockMode;
  readonly host: string;
  /** Unknown for a claim that another library made. */
  readonly pid: number | undefined;
  readonly label: string | undefined;
  /** When it was granted or queued, by the store's clock. */
  readonly since: Date;
}

/** Who holds a key, and who waits for it, in order. */
export interface LockState {
  readonly holders: ClaimInfo[];
  readonly waiters: ClaimInfo[];
}

/** The application instance on whose behalf a store makes claims. */
export interface Owner {
  /** Random, and new for each opened store: 20 characters of `[0-9a-f]`. */
  readonly id: string;
  readonly host: string;
  readonly pid: number;
}

/** Keys that fail together, such as those on one server of a cluster. Pass the same function for the same part. */
export type StorePart = (target: LockTarget) => boolean;

/** What the core gives a back end. No error or message passed to it may hold a password. */
export interface StoreContext {
  readonly owner: Owner;
  /** How long a claim outlives its last renewal. */
  readonly leaseMs: number;
  /** How often to renew: a quarter of the lease. */
  readonly renewEveryMs: number;
  /** Set by a tool that makes no claims. Its `leaseMs` only bounds its requests, and must not delay anybody else. */
  readonly takesNoLocks?: boolean;
  /** Where to read time and randomness. Default: the real clock. */
  readonly clock?: Clock;
  /**
   * The store, or one part of it, is unreachable or silent. Logged once per outage, and the cause of the errors that
   * callers of its keys get. `isRefusal` says that it answers, and that only an operator can mend the cause.
   */
  reportOutage(cause: Error, part?: StorePart, isRefusal?: boolean): void;
  /** The store, or that part, answered. Cheap enough to call on every reply. */
  reportRecovery(part?: StorePart): void;
  /** Logs something that an operator must know, once per distinct message. */
  warn(message: string): void;
}

/**
 * One application's connection to a store, which keeps a first-in-first-out queue of claims per key.
 * Timeouts, reentrancy, batches, several keys and hold limits are the core's work.
 */
export interface LockStore {
  /** State that outlives a process. Without it, locks and elections work, and the other recipes are refused. */
  readonly records?: RecordStore;
  /**
   * Queues the claim, after earlier ones of this store for the same key, and renews it until `release`. While the
   * store is unreachable, it keeps the claim and sends it on reconnecting. Never throws.
   */
  enqueue(claim: Claim): void;
  /**
   * Removes the claim, in whatever state. The core calls it exactly once for each claim, even a refused, dropped or
   * failed one, unless it is left to expire at shutdown. A claim that was never sent is only forgotten.
   *
   * Resolves when the store has removed it or an attempt has failed, and never rejects. After a failure the store
   * keeps trying for as long as the claim could exist. If the very first attempt finds a granted claim gone, the store
   * calls `drop` before it resolves.
   */
  release(claim: Claim): Promise<void>;
  /**
   * Lists the live claims of a queue; `waiters` stays empty unless asked for. With a `limit`, the holders after that
   * many may be left out. Rejects if the store is unreachable.
   */
  inspect(target: LockTarget, withWaiters: boolean, limit?: number): Promise<LockState>;
  /**
   * Removes the holders, lets the next waiters in, and sees to it that each holder's store calls `drop`. It may give the
   * holders that it removed. Otherwise `forceRelease` names those that `inspect` showed just before.
   */
  evict(target: LockTarget): Promise<ClaimInfo[] | void>;
  /** The queues that have a live claim and whose key starts with `prefix`, in any order. */
  list(prefix: string): Promise<LockTarget[]>;
  /** For health checks. Asks the store, and rejects if a free key could not be locked now. */
  ping(): Promise<void>;
  /**
   * Gives outstanding releases about a second, then stops every timer and closes the connections that it opened, even
   * if the store is silent. Claims that were not released are left to expire. Never rejects.
   */
  close(): Promise<void>;
}

/** A store's settings, as `redisBackend()` and its siblings return them. Several applications may open the same one. */
export interface LockBackend {
  /** For messages and metrics, such as `'redis'`. */
  readonly type: string;
  /** Set if it has neither read locks nor semaphores. The core refuses those. */
  readonly exclusiveOnly?: boolean;
  /** Set if it never renews, so that each caller needs a claim, and a lease, of its own. */
  readonly fixedLease?: boolean;
  /** Called once per application, at boot. Starts to connect and returns at once, even if the store is down. */
  open(context: StoreContext): LockStore;
}

/** The reason for `drop` after `evict`. */
export const EVICTED = 'it was evicted by forceRelease';

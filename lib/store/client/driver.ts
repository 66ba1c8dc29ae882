import type { LockStore, StorePart } from '../contract.js';
import type { BackoffOptions } from './backoff.js';
import type { TrackedClaim } from './tracked-claim.js';

type Queries = Pick<LockStore, 'inspect' | 'evict' | 'list' | 'ping' | 'records'>;

/** The work of one round trip, to be done in this order. Any of the lists, or all, may be empty. */
export interface ClaimRequest<Data = unknown> {
  /** Remove each. Call `missingAtRelease` on one that was not there. */
  readonly releases: readonly TrackedClaim<Data>[];
  /** Extend the lease of each that is still there, and never store one again. Call `found` or `drop`. */
  readonly renewals: readonly TrackedClaim<Data>[];
  /** Queue each, or renew it if an earlier request has queued it. Call `found`, `refuse` or `fail`. */
  readonly enqueues: readonly TrackedClaim<Data>[];
  /** Read just before `send` was called. The store starts each lease later, so a holder always gives up first. */
  readonly sentAtMonoMs: number;
}

/**
 * - `broken`: worth another attempt at once, like a connection that was closed. Only a second one is an outage.
 * - `outage`: the store is known to be away, as after a time-out.
 * - `permanent`: waiting cannot cure it, like a wrong password. Waiters fail at once.
 */
export type FailureKind = 'broken' | 'outage' | 'permanent';

/** What a driver may ask of the `DriverStore` above it. */
export interface DriverHost<Data = unknown> {
  /** The claims that have not been released, by id and oldest first. Read it anew each time, as the map is replaced. */
  readonly claims: ReadonlyMap<string, TrackedClaim<Data>>;
  /**
   * Asks for a request, now or at that time, even if no claim needs one. The next request
   * or failure cancels it. Without a connection it does nothing, as the next `connect` is followed by a request.
   */
  wake(atMonoMs?: number): void;
  /** Reports a failure outside a request, such as a closed socket. Replies to earlier requests are then ignored. */
  fail(cause: Error, kind?: FailureKind): void;
  /** Connects now, if it is between two attempts. */
  reconnect(): void;
}

/**
 * What is particular to one store: how a request reaches it, and what its reply means. `DriverStore` does the rest.
 * Throw or reject when the store cannot be reached, with a `LockBackendError` if waiting cannot cure that.
 */
export interface StoreDriver<Reply = unknown, Data = unknown> extends Queries {
  /** Called at boot and after each failure. Nothing is sent until it has succeeded. */
  connect?(host: DriverHost<Data>): void | Promise<void>;
  /** Called on each failure. Drop the connection, so that no unanswered request runs after a later one. */
  disconnect?(cause: Error, kind: FailureKind): void;
  /** Sends one request. The first after `connect` is sent even if it is empty, and its reply ends an outage. */
  send(request: ClaimRequest<Data>): Reply | Promise<Reply>;
  /** Tells each claim of the request what the store answered. Not called for a request from before a failure. */
  receive?(reply: Reply, request: ClaimRequest<Data>): void;
  /** Closes the connections. It must free no lock, as a holder may still be at work. */
  close?(): void | Promise<void>;

  /** Set it to a request that may take several round trips. No other is sent while that one is in flight. */
  readonly sentAlone?: ClaimRequest<Data> | undefined;
  /** Replaces the rule that a `LockBackendError` is `permanent` and any other error is `broken`. */
  classify?(error: Error): FailureKind;
  /** For a driver that keeps claims by key. Each is called once per claim: when it comes, and when it ends. */
  added?(tracked: TrackedClaim<Data>): void;
  ended?(tracked: TrackedClaim<Data>): void;
  /** For a store that renews many claims at once. It is called whenever all claims are due, and requests list none. */
  renewAll?(reconnected: boolean): void;
}

/** How a `DriverStore` paces its driver. */
export interface DriverOptions {
  /**
   * What a request waits for, to gather work: this turn of the event loop (default), this tick, or nothing. `burst` is
   * `tick`, except that a process with one claim at a time does not wait.
   */
  readonly gather?: 'turn' | 'tick' | 'burst' | 'none';
  /** The most requests in flight. Above 1, the default, the store must run them in the order of sending. */
  readonly maxInFlight?: number;
  /** The most claims in one request. Releases come first, then renewals. Default: 500. */
  readonly maxPerRequest?: number;
  /** The most enqueues in one request. Default: 100. */
  readonly maxEnqueues?: number;
  /** The most claims at a time. Further callers get a `LockOverloadError`. Default: 100,000. */
  readonly maxClaims?: number;
  /** `Infinity` turns renewal off. Default: the context's. */
  readonly renewEveryMs?: number;
  /** How long `connect` or `send` may take. `Infinity` for a driver with limits of its own. Default: 0.25 leases. */
  readonly silenceMs?: number;
  /** The pauses between attempts to connect. With `false`, each failure is an outage until `reconnect`. */
  readonly backoff?: Partial<BackoffOptions> | false;
  /** The keys that this driver serves, if a store has several drivers that fail independently. */
  readonly part?: StorePart;
}

import { LockBackendError, toError } from '../../common/errors.js';
import { Backoff } from '../client/backoff.js';
import { CLOSE_WAIT_MS, OwedReleases } from '../client/owed-releases.js';
import { type Clock, clockOf, timeLimit, type Timer } from '../clock.js';
import type { StoreContext, StorePart } from '../contract.js';
import type { SimpleLock, SimpleMethods } from './simple-methods.js';

const RETRY_MS = 100;

/** With this many keys blocked, the whole store is taken to be down, and no key is tried. */
const MOST_BLOCKED_KEYS = 1000;

/** A key whose locks the store may still have. */
interface BlockedKey {
  /** Each is a new object, so that an unlock in flight does not settle one that was asked for after it. */
  readonly unlocks: OwedReleases<{ readonly lock: SimpleLock }>;
  readonly backoff: Backoff;
  timer?: Timer;
}

/** Calls a `SimpleLockBackend` with a time limit, and repeats failed unlocks. */
export class SimpleCalls {
  private readonly clock: Clock;
  /** Each key is retried by itself, since a store may fail or hang for some keys only. */
  private readonly blocked = new Map<string, BlockedKey>();
  private readonly unfinished = new Set<Promise<unknown>>();
  /** A store may fail for some keys only, so an outage is blamed for no others. */
  private readonly part: StorePart = ({ key }) => this.isBlocked(key);
  private lastFailure: Error | undefined;
  private refusal: { readonly cause: Error; readonly untilMonoMs: number } | undefined;
  private closed = false;

  constructor(
    private readonly backend: SimpleMethods,
    private readonly context: StoreContext,
    /** Called when `key`, or without one any key, may no longer be blocked. */
    private readonly onUnblocked: (key: string | undefined) => void,
  ) {
    this.clock = clockOf(context);
  }

  /** Whether an unlock of the key has not gone through. The key is not tried meanwhile, so an outage piles up no work. */
  isBlocked(key: string): boolean {
    return this.blocked.has(key) || this.blocked.size >= MOST_BLOCKED_KEYS;
  }

  /** Why some key cannot be locked even if it is free. */
  get trouble(): Error | undefined {
    if (this.refusal && this.clock.now() < this.refusal.untilMonoMs) return this.refusal.cause;
    return this.blocked.size > 0 ? this.lastFailure : undefined;
  }

  /** Whether the latest `tryLock` was refused for good. That counts for a lease, as an unhealthy process gets no calls. */
  noteRefusal(cause: Error | undefined): void {
    this.refusal = cause && { cause, untilMonoMs: this.clock.now() + this.context.leaseMs };
  }

  /** The result of `work`, or `undefined` if it failed or took longer than half a lease. */
  async call<T>(work: () => Promise<T>, isTryLock = false): Promise<[T] | undefined> {
    try {
      const answer = await this.inTime(work);
      this.answered();
      return answer;
    } catch (error) {
      this.lastFailure = toError(error);
      // Only from `tryLock` does a `LockBackendError` say that waiting cannot help.
      this.context.reportOutage(this.lastFailure, this.part, isTryLock && error instanceof LockBackendError);
      return undefined;
    }
  }

  /** Makes `close` wait for `work`, which may have a lock to free. */
  async beforeClose<T>(work: Promise<T>): Promise<T> {
    this.unfinished.add(work);
    try {
      return await work;
    } finally {
      this.unfinished.delete(work);
    }
  }

  /** Frees `lock`, later if not now. Gives `false` if the store said at once that it did not have it. */
  async unlock(lock: SimpleLock): Promise<boolean> {
    const answer = await this.beforeClose(this.call(() => this.backend.unlock(lock)));
    if (!answer) this.unlockLater(lock);
    // An untyped client may pass on a count of deleted rows.
    return !([false, 0] as unknown[]).includes(answer?.[0]);
  }

  /** One attempt, whose failure is not reported. Gives whether the store answered. */
  tryUnlock(lock: SimpleLock): Promise<boolean> {
    return this.inTime(() => this.backend.unlock(lock)).then(
      () => true,
      () => false,
    );
  }

  unlockLater(lock: SimpleLock): void {
    if (this.closed) return;
    const { key, leaseMs } = lock;
    const blocked: BlockedKey = this.blocked.get(key) ?? {
      unlocks: new OwedReleases(this.clock, this.backend.sessionLease ? Infinity : leaseMs),
      backoff: new Backoff(this.clock, { firstMs: RETRY_MS / 2, longestMs: RETRY_MS }),
    };
    this.blocked.set(key, blocked);
    void blocked.unlocks.add({ lock });
    if (!blocked.timer) this.retryLater(key, blocked);
  }

  async close(): Promise<void> {
    this.closed = true;
    for (const { unlocks, timer } of this.blocked.values()) {
      this.clock.clearTimeout(timer);
      unlocks.failed();
      for (const { lock } of unlocks.take()) void this.unlock(lock);
    }
    await timeLimit(this.clock, CLOSE_WAIT_MS, Promise.all(this.unfinished));
  }

  private answered(): void {
    if (this.blocked.size === 0) this.context.reportRecovery(this.part);
  }

  private async inTime<T>(work: () => Promise<T>): Promise<[T]> {
    const answer = await timeLimit(this.clock, 2 * this.context.renewEveryMs, Promise.all([work()]));
    if (!answer) throw new Error('it did not answer in time');
    return answer;
  }

  private retryLater(key: string, blocked: BlockedKey): void {
    // A millisecond more for each blocked key, so that together they send about 1,000 requests a second at most.
    const pauseMs = blocked.backoff.failed() + Math.min(this.blocked.size, MOST_BLOCKED_KEYS);
    blocked.timer = this.clock.setTimeout(() => void this.retry(key, blocked), pauseMs);
  }

  private async retry(key: string, blocked: BlockedKey): Promise<void> {
    const { unlocks } = blocked;
    let isAnswered = false;
    for (const unlock of unlocks.take()) {
      isAnswered = !this.closed && (await this.tryUnlock(unlock.lock));
      if (!isAnswered) break;
      unlocks.settle(unlock);
    }
    if (this.closed) return;
    unlocks.failed();
    if (unlocks.size > 0) return this.retryLater(key, blocked);
    const makesRoom = this.blocked.size === MOST_BLOCKED_KEYS;
    this.blocked.delete(key);
    if (isAnswered) this.answered();
    this.onUnblocked(makesRoom ? undefined : key);
  }
}

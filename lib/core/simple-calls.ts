import type { StoreContext } from './backend.js';
import { toError } from './errors.js';
import type { SimpleLock, SimpleLockBackend } from './simple-backend.js';
import { within } from './timing.js';

const RETRY_MS = 100;

/** Calls a `SimpleLockBackend` with a time limit, and sees failed unlocks through. */
export class SimpleCalls {
  /** Locks that the store may still have, and until when it is worth trying to free them. */
  private readonly backlog = new Map<SimpleLock, { readonly untilMonoMs: number }>();
  private readonly unfinished = new Set<Promise<unknown>>();
  private retry: NodeJS.Timeout | undefined;
  private closed = false;

  constructor(
    private readonly backend: SimpleLockBackend,
    private readonly context: StoreContext,
    private readonly onClear: () => void,
  ) {}

  /** While set, no new attempt is made, so that an outage does not pile up work. */
  get behind(): boolean {
    return this.backlog.size > 0 || this.retry !== undefined;
  }

  /** The result of `work`, or `undefined` if it failed or took longer than half a lease. */
  async call<T>(work: () => Promise<T>): Promise<{ result: T } | undefined> {
    try {
      const answer = await within(
        2 * this.context.renewEveryMs,
        Promise.resolve(work()).then((result) => ({ result })),
      );
      if (!answer) throw new Error('it did not answer in time');
      this.context.reportRecovery();
      return answer;
    } catch (error) {
      this.context.reportOutage(toError(error));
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
    return answer?.result !== false;
  }

  unlockLater(lock: SimpleLock): void {
    if (this.closed) return;
    // A lock that lasts as long as a session never expires while we live.
    this.backlog.set(lock, {
      untilMonoMs: this.backend.sessionLease ? Infinity : performance.now() + 2 * lock.leaseMs,
    });
    this.retry ??= setTimeout(() => void this.workOff(), RETRY_MS);
  }

  async close(): Promise<void> {
    this.closed = true;
    clearTimeout(this.retry);
    const last = [...this.backlog.keys()].map((lock) => this.unlock(lock));
    await within(1000, Promise.all([...this.unfinished, ...last]));
  }

  private async workOff(): Promise<void> {
    for (const [lock, entry] of this.backlog) {
      const expired = performance.now() > entry.untilMonoMs;
      if (this.closed || !(expired || (await this.call(() => this.backend.unlock(lock))))) break;
      // A grant that turned up meanwhile may have come after this unlock.
      if (this.backlog.get(lock) === entry) this.backlog.delete(lock);
    }
    this.retry = undefined;
    if (this.closed) return;
    if (this.backlog.size === 0) this.onClear();
    else this.retry = setTimeout(() => void this.workOff(), RETRY_MS);
  }
}

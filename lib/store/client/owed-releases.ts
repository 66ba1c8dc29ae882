import { type Clock, timeLimit } from '../clock.js';
import { BusyMap, DueSet } from './collections.js';

/** How long `close` waits for a store. */
export const CLOSE_WAIT_MS = 1000;

interface Release {
  readonly resolve: () => void;
  /** Set once an attempt has failed. */
  failedAtMonoMs: number | undefined;
}

/**
 * The releases that the store has not answered yet. It does no I/O, and holds the one rule for them: a release is
 * repeated until the store answers it or the claim cannot exist any more, and its caller waits for one attempt only.
 */
export class OwedReleases<T> {
  private readonly owed = new BusyMap<T, Release>();
  /** The owed releases that are not in flight. */
  private readonly due = new DueSet<T>();
  private onEmpty: (() => void) | undefined;

  constructor(
    private readonly clock: Clock,
    /** `Infinity` for claims that last as long as a session. Call `settleAll` when that ends. */
    private readonly leaseMs: number,
  ) {}

  get size(): number {
    return this.owed.current.size;
  }

  get dueCount(): number {
    return this.due.size;
  }

  /** Resolves on `settle` or `failed`, as `LockStore.release` must. */
  add(item: T): Promise<void> {
    this.owed.current.get(item)?.resolve();
    this.due.add(item);
    return new Promise((resolve) => this.owed.current.set(item, { resolve, failedAtMonoMs: undefined }));
  }

  /** The oldest releases to send. They count as in flight until `settle`, `repeat` or `failed`. */
  take(count = Infinity): T[] {
    return this.due.take(count);
  }

  /** The store has answered. */
  settle(item: T): void {
    this.owed.current.get(item)?.resolve();
    this.owed.delete(item);
    this.due.delete(item);
    if (this.owed.current.size === 0) this.onEmpty?.();
  }

  settleAll(): void {
    for (const item of this.owed.current.keys()) this.settle(item);
  }

  /** Makes a release due again, and keeps its caller waiting: for a failure that a reconnect usually mends at once. */
  repeat(item: T): void {
    if (this.owed.current.has(item)) this.due.add(item);
  }

  /** An attempt at these releases, by default at all, has failed. Their callers go on, and they are due again. */
  failed(items: Iterable<T> = this.owed.current.keys()): void {
    const nowMonoMs = this.clock.now();
    for (const item of items) {
      const release = this.owed.current.get(item);
      if (!release) continue;
      release.resolve();
      release.failedAtMonoMs ??= nowMonoMs;
      // One lease for a request that is still on its way to the store, and one for the claim that it renews.
      if (nowMonoMs - release.failedAtMonoMs > 2 * this.leaseMs) this.settle(item);
      else this.due.add(item);
    }
  }

  /** Resolves when nothing is owed, or after a second. */
  async drain(): Promise<void> {
    if (this.owed.current.size === 0) return;
    await timeLimit(this.clock, CLOSE_WAIT_MS, new Promise<void>((resolve) => (this.onEmpty = resolve)));
  }
}

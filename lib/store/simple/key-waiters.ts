import { describeValue, LockBackendError } from '../../common/errors.js';
import type { Throttle } from '../client/throttle.js';
import { clockOf } from '../clock.js';
import type { Claim, StoreContext } from '../contract.js';
import type { SimpleLock, SimpleMethods } from './simple-methods.js';
import type { SimpleCalls } from './simple-calls.js';
import type { SimpleHolds } from './simple-holds.js';

const BLOCKED = 'an unlock has not gone through';

/** The pause after `waitLock` has failed. It keeps a faulty one from spinning. */
const FAILED_WAIT_MS = 100;

/** What the waiters of all keys share. */
export interface SimpleClient {
  readonly backend: SimpleMethods;
  readonly context: StoreContext;
  readonly calls: SimpleCalls;
  readonly holds: SimpleHolds;
  /** For `tryLock` alone, so that no renewal or unlock waits behind new work. */
  readonly attempts: Throttle;
  /** A name for one attempt. */
  nextOwner(claim: Claim): string;
  /** The key has no waiter left. */
  forget(key: string): void;
}

/** This application's waiters for one key. Only the first asks the store. */
export class KeyWaiters {
  private readonly waiters = new Set<Claim>();
  /** The `tryOnly` claims among them. */
  private readonly tries = new Set<Claim>();
  /** Those that came after the last request was sent. */
  private readonly latecomers = new Set<Claim>();
  /** When the last request that the store answered was sent. */
  private heardAtMonoMs: number | undefined;
  private isRunning = false;
  /** Set from when the key is blocked until the store answers for it. */
  private isHeldBack = false;
  private wakeUp = new AbortController();

  constructor(
    private readonly key: string,
    private readonly client: SimpleClient,
  ) {}

  add(claim: Claim): void {
    this.waiters.add(claim);
    this.latecomers.add(claim);
    if (this.isHeldBack) claim.holdBack(BLOCKED);
    if (claim.tryOnly) {
      this.tries.add(claim);
      this.wake();
    }
    this.confirm([claim]);
    void this.run();
  }

  remove(claim: Claim): void {
    this.tries.delete(claim);
    this.latecomers.delete(claim);
    if (!this.waiters.delete(claim) || this.waiters.size > 0) return;
    this.client.forget(this.key);
    this.wake();
  }

  /** There is a reason to try again at once. */
  wake(): void {
    this.wakeUp.abort();
  }

  /** The store keeps no waiters, so its last answer stands in for their renewal. */
  confirm(claims: Iterable<Claim> = this.waiters): void {
    if (this.heardAtMonoMs === undefined) return;
    for (const claim of claims) claim.confirm(this.heardAtMonoMs, this.client.context.leaseMs);
  }

  /** Tries and waits in turn, until nobody is left or the key is blocked. */
  async run(): Promise<void> {
    if (this.isRunning) return;
    const { calls, attempts } = this.client;
    this.isRunning = true;
    while (this.waiters.size > 0 && !calls.isBlocked(this.key)) {
      if (await calls.beforeClose(attempts.run(() => this.attempt()))) await this.pause();
    }
    this.isRunning = false;
    if (this.waiters.size > 0) this.holdBack(true);
  }

  /** Other keys may end the outage, and a wait that ends meanwhile must still blame the store. */
  private holdBack(isHeldBack: boolean): void {
    if (this.isHeldBack === isHeldBack) return;
    this.isHeldBack = isHeldBack;
    for (const claim of this.waiters) claim.holdBack(isHeldBack ? BLOCKED : undefined);
  }

  /** Gives `true` if the key is taken now, by the first waiter or by somebody else, and no try needs an answer. */
  private async attempt(): Promise<boolean> {
    const { backend, context, calls, holds } = this.client;
    const [claim] = this.waiters;
    if (!claim || calls.isBlocked(this.key)) return false;
    if (this.wakeUp.signal.aborted) this.wakeUp = new AbortController();
    const sentAtMonoMs = clockOf(context).now();
    const isHeld = (): boolean => holds.held.get(claim)?.lock === lock;
    let isLost = false;
    const lock: SimpleLock = {
      key: this.key,
      owner: this.client.nextOwner(claim),
      process: context.owner,
      label: claim.label,
      leaseMs: context.leaseMs,
      lose: (reason) => {
        isLost = true;
        if (isHeld()) claim.drop(reason);
      },
      renewed: () => isHeld() && holds.confirm(claim, sentAtMonoMs),
    };
    // A try that comes after the request has left must not be refused on its answer.
    const tries = [...this.tries];
    this.latecomers.clear();
    const answer = await this.tryLock(lock, async () => (await backend.tryLock(lock)) ?? undefined);
    if (!answer) return false;
    const [token] = answer;
    const isFirstAnswer = this.heardAtMonoMs === undefined;
    this.heardAtMonoMs = sentAtMonoMs;
    this.holdBack(false);
    if (token === undefined) {
      for (const refused of tries) {
        this.remove(refused);
        refused.refuse();
      }
    } else if (this.waiters.has(claim) && !isLost) {
      this.grant(claim, lock, token, sentAtMonoMs);
    } else {
      await calls.unlock(lock);
      return false;
    }
    if (isFirstAnswer) this.confirm();
    return this.tries.size === 0;
  }

  /** Gives the store's answer. Without one the store may still have granted the lock, so that is freed. */
  private async tryLock<T>(lock: SimpleLock, send: () => Promise<T>): Promise<[T] | undefined> {
    const { calls } = this.client;
    let permanent: LockBackendError | undefined;
    const tried = send().catch((error: unknown) => {
      if (error instanceof LockBackendError) permanent = error;
      throw error;
    });
    const answer = await calls.call(() => tried, true);
    if (answer || permanent) calls.noteRefusal(permanent);
    if (permanent) {
      // A latecomer gets an attempt of its own, as the cause may have been mended since.
      for (const waiter of [...this.waiters].filter((each) => !this.latecomers.has(each))) {
        this.remove(waiter);
        waiter.fail(permanent);
      }
      // Only once, or the key would be blocked, and its next callers would not fail at once.
      await calls.tryUnlock(lock);
    } else if (!answer) {
      calls.unlockLater(lock);
      // The grant may come after we have given up on it, and a late error does not rule one out.
      const unlockAgain = (): void => calls.unlockLater(lock);
      tried.then((token) => token !== undefined && unlockAgain(), unlockAgain);
    }
    return answer;
  }

  private grant(claim: Claim, lock: SimpleLock, token: bigint, sentAtMonoMs: number): void {
    const { holds } = this.client;
    this.remove(claim);
    holds.held.set(claim, { lock, askedAtMonoMs: sentAtMonoMs });
    if (typeof token !== 'bigint') {
      return claim.fail(
        new Error(`tryLock() must give a bigint token, or undefined, and gave ${describeValue(token)}`),
      );
    }
    // A shorter lease takes back what the claim was told as a waiter. A session may have less left than that.
    claim.confirm(-Infinity, 0);
    holds.confirm(claim, sentAtMonoMs);
    claim.grant(token);
  }

  private async pause(): Promise<void> {
    const { backend, context } = this.client;
    const [clock, { signal }] = [clockOf(context), this.wakeUp];
    if (signal.aborted) return;
    // A missed wake-up then costs a quarter of a lease at most.
    let timer = clock.setTimeout(() => this.wake(), context.renewEveryMs);
    try {
      await backend.waitLock(this.key, signal);
    } catch {
      // Nothing watches the key now, and only the next attempt can find it free or report a store that is down.
      clock.clearTimeout(timer);
      timer = clock.setTimeout(() => this.wake(), Math.min(FAILED_WAIT_MS, context.renewEveryMs));
      if (!signal.aborted) await new Promise((resolve) => signal.addEventListener('abort', resolve));
    }
    clock.clearTimeout(timer);
  }
}

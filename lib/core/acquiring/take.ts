import { LockBackendError, LockOverloadError, LockTimeoutError, quote } from '../../common/errors.js';
import type { Call, Keys } from '../application/call.js';
import { closedError } from '../application/shutdown.js';
import { currentLock, currentScope, isNested, type Scope } from '../context/scope.js';
import { HeldLock } from '../holding/held-lock.js';
import type { ReentryFrame } from '../holding/reentry-frame.js';
import { FreeKeys } from './free-keys.js';
import { queueInStore } from './key-state.js';
import { NestedCall } from './nested-call.js';
import { Waiter } from './waiter.js';

function checkAdmission({ call, key, fromHolder }: Waiter): void {
  const { closing, closed, waiters, settings } = call.connection.runtime;
  call.signal?.throwIfAborted();
  // A holder is let through both checks, since it is what the others are waiting for.
  if (closed || (closing.signal.aborted && !fromHolder)) throw closedError(key);
  if (waiters.size >= settings.maxWaiters && !fromHolder) {
    throw new LockOverloadError(
      `Cannot lock ${quote(key)}: ${waiters.size} callers are already waiting in this process. ` +
        'Shed load, lower "wait" or raise "maxWaiters".',
      { key },
    );
  }
}

function reportFailure({ call, key, askedAtMonoMs }: Waiter, error: unknown): void {
  const { runtime } = call.connection;
  const waitMs = runtime.clock.now() - askedAtMonoMs;
  if (error instanceof LockTimeoutError) {
    runtime.emit(call, key, { type: 'timeout', id: runtime.nextId(), waitMs, error });
  } else if (error instanceof LockBackendError || error instanceof LockOverloadError) {
    runtime.emit(call, key, { type: 'failed', id: runtime.nextId(), waitMs, error });
  }
}

const isLost = ({ hold }: ReentryFrame): boolean => hold.check() !== undefined;

/**
 * The taking of a call's keys: in order and under one deadline, all or none. `take` shows how to drive it. It is not an
 * async function itself, since each of those between a grant and the holder's work delays every later caller too.
 *
 * A free key goes like this. `queueInStore` makes a `Batch`, which hands its claim to the store. The store confirms and
 * grants that, and the batch starts a turn: a `Hold`, whose first frame wakes the waiter.
 */
export class Taking {
  readonly scope: Scope = currentScope();
  /** Set once it is done, unless an optional call has found a key busy. */
  lock: HeldLock | undefined;
  private readonly frames: ReentryFrame[] = [];
  private readonly waiter: Waiter;
  private readonly nested: NestedCall | undefined;

  constructor(
    call: Call,
    private readonly keys: Keys,
  ) {
    const { scope } = this;
    this.waiter = new Waiter(call, keys.stored[0] as string, scope !== undefined && currentLock() !== undefined);
    const simple = keys.stored.length === 1 && call.transactions.length === 0 && !isNested(scope);
    this.nested = simple ? undefined : new NestedCall(this.waiter, scope, this.frames);
  }

  /** Await the result even if the key was free at once, so that a signal which aborts in this tick cancels the call. */
  wait(): Promise<void> | undefined {
    const { waiter, nested } = this;
    if (!waiter.opened) {
      checkAdmission(waiter);
      waiter.open();
    }
    if (nested) return this.waitForEach(nested);
    return waiter.queueWith(queueInStore) ? waiter.nextChange() : undefined;
  }

  /** After `wait`: whether it has ended, or must wait again. Throws if the wait has failed. */
  isDone(): boolean {
    const { waiter, frames } = this;
    this.keepFrame();
    // A key that was lost while we waited for a later one must be taken again, and order forbids keeping the later.
    if (frames.some(isLost)) this.giveBack();
    // A cancellation may have come since the grant, even from a listener to that loss.
    if (waiter.gaveUp()) this.giveBack();
    else if (frames.length < this.keys.stored.length) return false;
    else this.startHolding();
    waiter.close();
    return true;
  }

  /** Reports `error`, and gives back the keys that it has so far. */
  fail(error: unknown): void {
    reportFailure(this.waiter, error);
    this.giveBack();
    this.waiter.close();
  }

  private async waitForEach(nested: NestedCall): Promise<void> {
    const { waiter, frames } = this;
    const keys = this.keys.stored;
    const freeKeys = FreeKeys.for(waiter, keys.length);
    if (nested.needsFirstLook(keys)) await nested.takeFirstLook(keys);
    do {
      await nested.waitFor(keys[frames.length] as string);
      this.keepFrame();
      if (freeKeys) await freeKeys.take(keys, frames, nested.mayReenter);
    } while (frames.length < keys.length && !waiter.gaveUp());
  }

  private keepFrame(): void {
    const frame = this.waiter.takeFrame();
    if (frame) this.frames.push(frame);
  }

  private startHolding(): void {
    const { frames } = this;
    this.nested?.keepInTransactions();
    this.lock = new HeldLock(this.waiter.call, this.keys.given, frames);
    for (const { hold } of frames) hold.start();
  }

  private giveBack(): void {
    for (const frame of this.frames.splice(0)) void frame.close();
  }
}

/** Takes all of `keys`, or none. Gives `undefined` if an optional call finds one busy. */
export async function take(call: Call, keys: Keys): Promise<HeldLock | undefined> {
  const taking = new Taking(call, keys);
  try {
    do await taking.wait();
    while (!taking.isDone());
  } catch (error) {
    taking.fail(error);
    throw error;
  }
  return taking.lock;
}

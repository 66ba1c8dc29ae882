import { LockBackendError, LockOverloadError, LockTimeoutError, quote } from '../../common/errors.js';
import type { Call, Keys } from '../application/call.js';
import { closedError } from '../application/shutdown.js';
import { currentLock, currentScope, isNested } from '../context/scope.js';
import { HeldLock } from '../holding/held-lock.js';
import type { ReentryFrame } from '../holding/reentry-frame.js';
import { FreeKeys } from './free-keys.js';
import { queueInStore } from './key-state.js';
import { NestedCall } from './nested-call.js';
import { Waiter } from './waiter.js';

function checkAdmission(call: Call, key: string, fromHolder: boolean): void {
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

function giveBack(frames: ReentryFrame[]): void {
  for (const frame of frames.splice(0)) void frame.close();
}

/**
 * Takes all of `keys`, in order and under one deadline, or none. Gives `undefined` if an optional call finds one busy.
 *
 * A free key goes like this. `queueInStore` makes a `Batch`, which hands its claim to the store. The store
 * confirms and grants that, and the batch starts a turn: a `Hold`, whose first frame wakes the waiter here.
 */
export async function take(call: Call, { given, stored: keys }: Keys): Promise<HeldLock | undefined> {
  const scope = currentScope();
  const frames: ReentryFrame[] = [];
  const waiter = new Waiter(call, keys[0] as string, scope !== undefined && currentLock() !== undefined);
  const simple = keys.length === 1 && call.transactions.length === 0 && !isNested(scope);
  const nested = simple ? undefined : new NestedCall(waiter, scope, frames);
  const freeKeys = FreeKeys.for(waiter, keys.length);
  let lock: HeldLock | undefined;
  try {
    checkAdmission(call, waiter.key, waiter.fromHolder);
    waiter.open();
    if (nested?.needsFirstLook(keys)) await nested.takeFirstLook(keys);
    for (let key; (key = keys[frames.length]) !== undefined;) {
      if (nested) await nested.waitFor(key);
      // It yields even if the key was free at once, so that a signal which aborts in this tick cancels the call.
      else await (waiter.queueWith(queueInStore) ? waiter.nextChange() : undefined);
      const frame = waiter.takeFrame();
      if (frame) frames.push(frame);
      if (freeKeys && nested) await freeKeys.take(keys, frames, nested.mayReenter);
      // A key that was lost while we waited for a later one must be taken again, and order forbids keeping the later.
      if (frames.length === keys.length && frames.some(({ hold }) => hold.check())) giveBack(frames);
      // A cancellation may have come since the grant, even from a listener to that loss.
      if (waiter.gaveUp()) return undefined;
    }
    nested?.keepInTransactions();
    lock = new HeldLock(call, given, frames);
    for (const { hold } of frames) hold.start();
    return lock;
  } catch (error) {
    reportFailure(waiter, error);
    throw error;
  } finally {
    if (!lock) giveBack(frames);
    waiter.close();
  }
}

import type { Call } from './call.js';
import type { Entry } from './entry.js';
import { LockBackendError, LockOverloadError, LockTimeoutError, quote } from './errors.js';
import { HeldLock } from './held-lock.js';
import { currentScope, holdsAny, locksIn, type Scope } from './scope.js';
import { Waiter } from './waiter.js';

/** The error of a caller that shutdown turns away. */
export function shutdownError(key: string): LockBackendError {
  return new LockBackendError(
    `Cannot lock ${quote(key)}: the application is shutting down. Try again on another instance.`,
    { key },
  );
}

/** The innermost entry that the chain still has in `key`. */
function heldEntry(scope: Scope, call: Call, key: string): Entry | undefined {
  if (!scope) return undefined;
  let found: Entry | undefined;
  for (const lock of locksIn(scope)) {
    const entry = lock.entryFor(call, key);
    // `run` can put an outer handle innermost. Entering from there, the call would wait for the branch that it is in.
    if (entry && (!found || (entry.hold === found.hold && entry.depth > found.depth))) found = entry;
  }
  return found;
}

function checkAdmission(call: Call, scope: Scope, keys: readonly [string, ...string[]]): void {
  const { phase, waiters, settings } = call.connection.runtime;
  const [key] = keys;
  call.signal?.throwIfAborted();
  // Checked for every key before any wait, so that a call that cannot work fails at once.
  if (scope) for (const each of keys) heldEntry(scope, call, each)?.checkReentry(call);
  if (phase === 'closed' || (phase === 'draining' && !holdsAny(scope))) throw shutdownError(key);
  // A holder is let through, since it is what the others are waiting for.
  if (waiters.size >= settings.maxWaiters && !holdsAny(scope)) {
    throw new LockOverloadError(
      `Cannot lock ${quote(key)}: ${waiters.size} callers are already waiting in this process. ` +
        'Shed load, lower "wait" or raise "maxWaiters".',
      { key },
    );
  }
}

function report(call: Call, key: string, waitMs: number, error: unknown): void {
  const { runtime } = call.connection;
  if (error instanceof LockTimeoutError) {
    runtime.emit(call, key, { type: 'timeout', id: runtime.nextId(), waitMs, error });
  } else if (error instanceof LockBackendError || error instanceof LockOverloadError) {
    runtime.emit(call, key, { type: 'failed', id: runtime.nextId(), waitMs, error });
  }
}

function giveBack(entries: Entry[]): void {
  for (const entry of entries.splice(0)) void entry.close();
}

/** Takes all of `keys`, in order and under one deadline, or none. Gives `undefined` if an optional call finds one busy. */
export async function take(call: Call, keys: readonly [string, ...string[]]): Promise<HeldLock | undefined> {
  const scope = currentScope();
  const entries: Entry[] = [];
  let waiter: Waiter | undefined;
  try {
    checkAdmission(call, scope, keys);
    waiter = new Waiter(call, scope);
    for (let key: string | undefined = keys[0]; key !== undefined; key = keys[entries.length]) {
      const parent = heldEntry(scope, call, key);
      parent?.checkReentry(call);
      const entry = await waiter.waitFor(key, parent ?? call.connection.laneOf(call.kind, key));
      if (entry) entries.push(entry);
      // A key that was lost while we waited for a later one must be taken again, and order forbids keeping the later.
      if (entries.length === keys.length && entries.some((each) => each.hold.check())) giveBack(entries);
      // A cancellation may have come since the grant, even from a listener to that loss.
      if (waiter.gaveUp()) return undefined;
    }
    const held = entries.splice(0);
    const lock = new HeldLock(call, keys, held);
    for (const entry of held) entry.hold.start(waiter.askedAtMonoMs);
    return lock;
  } catch (error) {
    report(call, waiter?.key ?? keys[0], waiter ? performance.now() - waiter.askedAtMonoMs : 0, error);
    throw error;
  } finally {
    giveBack(entries);
    waiter?.close();
  }
}

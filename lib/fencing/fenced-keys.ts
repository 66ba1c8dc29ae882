import { describeValue, LockLostError, LockUsageError, quote } from '../common/errors.js';
import { findAwaiting } from '../core/context/awaiting.js';
import { trustedEnclosures } from '../core/context/inherit.js';
import type { Scope } from '../core/context/scope.js';
import { type HeldLock, locksIn } from '../core/holding/held-lock.js';
import { lossOf, type Lock } from '../core/types/lock.js';

/**
 * How a key is fenced.
 * - `exclusive`: its row is raised, and stays locked until the transaction ends.
 * - `shared`: a lock further out. Its row is locked for sharing, so that the calls under it, such as a leader's jobs, neither
 *   queue nor deadlock on it.
 * - `doubtful`: the lock is in the context, but was not seen to await this call, which may be a mere listener. Its row
 *   is only read before the commit, and its release is no failure.
 */
export type KeyRole = 'exclusive' | 'shared' | 'doubtful';

/** One key of one lock that a transaction is fenced with. */
export interface FencedKey {
  /** As the store knows it. */
  readonly key: string;
  readonly token: bigint;
  readonly role: KeyRole;
  readonly lock: Lock;
  /** The same object for all calls that re-enter one hold. */
  readonly hold: object;
  /** Why the key is no longer held, if it is not. */
  readonly loss: () => Error | undefined;
}

const isExclusive = ({ mode }: Lock): boolean => mode !== 'read' && mode !== 'semaphore';

const releasedEarly = (key: string): Error =>
  new LockLostError(`The lock ${quote(key)} was released. Finish the work before the release.`, { key });

/** The handle behind a lock, unless that is a reservation's or an application's own stand-in. */
export function asHeldLock(lock: Lock): HeldLock | undefined {
  return (lock as Partial<HeldLock>).kind === 'lock' ? (lock as HeldLock) : undefined;
}

/** Calls `listener` when `lock` is lost, until the result is called. An `AbortSignal` is slow to make, so ours need none. */
export function watchLoss(lock: Lock, listener: () => void): () => void {
  const listeners = asHeldLock(lock)?.lossListeners;
  if (listeners) return (listeners.add(listener), () => void listeners.delete(listener));
  const { signal } = lock;
  signal.addEventListener('abort', listener);
  return () => signal.removeEventListener('abort', listener);
}

/** Returns `lock` if a transaction can be fenced with it, and throws a `LockUsageError` otherwise. */
export function checkLock(lock: Lock | undefined): Lock {
  if (lock === undefined) {
    throw new LockUsageError('fencedTransaction() was called with no lock. Call it inside @Locked or withLock().');
  }
  if (typeof (lock as Partial<Lock> | null)?.tokenFor !== 'function') {
    throw new LockUsageError(`fencedTransaction() was given ${describeValue(lock)}. Expected a Lock.`);
  }
  if (isExclusive(lock)) return lock;
  throw new LockUsageError(
    `Cannot fence with the ${lock.mode === 'read' ? 'read lock' : 'semaphore'} ${quote(lock.key)}: ` +
      'its holders run side by side, so none of them is the latest. Take an exclusive or write lock.',
    { key: lock.key },
  );
}

/** The innermost exclusive lock of a scope, or else its innermost lock, for the error to name. */
export function innermostLock(scope: Scope): Lock | undefined {
  const locks = locksIn(scope);
  return locks.find(isExclusive) ?? locks[0];
}

/** The keys of one lock. */
export function keysOf(lock: Lock, role: KeyRole = 'exclusive'): FencedKey[] {
  const held = asHeldLock(lock);
  return lock.keys.map((key, index) => {
    // The hold counts, and not the handle: a nested call's handle is released when it returns, and the key stays held.
    const hold = held?.holds[index];
    const loss = (): Error | undefined => {
      if (!held || !hold) return lossOf(lock);
      if (role === 'doubtful') return held.open ? hold.check() : undefined;
      return hold.check() ?? (hold.ended ? releasedEarly(key) : undefined);
    };
    return { key: hold?.key ?? key, token: lock.tokenFor(key), role, lock, hold: hold ?? lock, loss };
  });
}

/** The keys of every exclusive lock that the running call is inside. Where a key repeats, the innermost lock counts. */
export async function keysAround(scope: Scope, innermost: Lock): Promise<FencedKey[]> {
  const outer = locksIn(scope).filter((lock) => lock !== innermost && isExclusive(lock));
  const inside = new Set(trustedEnclosures(scope));
  const unsure = outer.filter((lock) => !inside.has(lock));
  // A holder may have begun to await this call only after the inner lock was taken.
  if (unsure.length > 0) for (const enclosure of await findAwaiting(unsure)) inside.add(enclosure);
  const roleOf = (lock: HeldLock): KeyRole => (lock.call.leadership || inside.has(lock) ? 'shared' : 'doubtful');
  const all = [...keysOf(innermost), ...outer.flatMap((lock) => keysOf(lock, roleOf(lock)))];
  return [...new Map(all.reverse().map((each) => [each.key, each])).values()];
}

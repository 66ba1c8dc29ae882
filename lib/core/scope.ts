import { AsyncLocalStorage } from 'node:async_hooks';
import type { HeldLock } from './held-lock.js';
import type { Lock } from './lock.js';

/** The locks that a call chain has entered, outermost first. Some may have been released since. */
export type Scope = readonly HeldLock[];

const NOTHING: Scope = [];
const storage = new AsyncLocalStorage<Scope>();

const isOpen = (lock: HeldLock): boolean => lock.open;

/** The scope of the running call. */
export function currentScope(): Scope {
  return storage.getStore() ?? NOTHING;
}

/** Whether the chain is still inside any lock. */
export function holdsAny(scope: Scope): boolean {
  return scope.some(isOpen);
}

/** Runs `fn` with `lock` as the chain's innermost lock. */
export function runInside<T>(lock: HeldLock, fn: (lock: Lock) => T): T {
  // Released locks are left out, or a locked method that schedules its own next run would grow the scope for good.
  return storage.run([...currentScope().filter(isOpen), lock], fn, lock);
}

/** The innermost lock of the running call, or `undefined` if it holds none. */
export function currentLock(): Lock | undefined {
  return currentScope().findLast(isOpen);
}

/** Runs `fn` as a caller that holds nothing, so that it queues for locks like anybody else. */
export function detach<T>(fn: () => T): T {
  return storage.getStore() === undefined ? fn() : storage.run(NOTHING, fn);
}

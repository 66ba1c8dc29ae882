// The work with locks that both versions of the library can do.
import type { LockMode } from 'nestjs-distributed-lock';
import type { Locker } from '../../../lib/core/locker.js';
import { COUNTERS, type Point } from '../workload.js';
import type { WorkKind } from '../work-kinds.js';
import { dwell, take } from './holder.js';
import { repeat } from './pace.js';
import { nextCall, random, together, toldToRest } from './process.js';

/** Starts calls together, so that they may share a claim. */
const all = async (callers: number, call: () => Promise<boolean>) => (await together(callers, call)).every(Boolean);

/** Updates the counters through `count`, and takes each other kind of lock, until the process is told to rest. */
export function useLocks(locks: Locker, count: (keys: string[]) => Promise<boolean>): Promise<unknown> {
  const stay = (keys: string[], mode: LockMode, point: Point, mostMs: number, kind?: WorkKind) =>
    take(locks, { keys, mode, kind }, (withLock) => withLock((hold) => dwell(hold, point, random.between(20, mostMs))));
  const read = (kind?: WorkKind) => stay(['catalog'], 'read', 'under the read lock', 120, kind);
  const borrow = (kind?: WorkKind) => stay(['pool'], 'semaphore', 'with a permit', 400, kind);
  // Keys that are used only once show whether the store lets go of them.
  const write = () =>
    stay(random.pick([['catalog'], ['catalog', `page:${nextCall()}`]]), 'write', 'under the write lock', 50);

  const exclusive = (key: string, call: () => Promise<boolean>) =>
    repeat(key, () => all(random.pick([1, 1, 1, 2]), call));
  const shared = async (key: string, call: typeof read, kind: WorkKind) => {
    const some = (callers: number) => all(callers, () => call(callers > 1 ? kind : undefined));
    await Promise.all([repeat(key, () => some(random.pick([1, 1, 1, 1, 2, 4]))), toldToRest.then(() => some(2))]);
  };
  return Promise.all([
    exclusive(COUNTERS[0], () => count([COUNTERS[0]])),
    exclusive(COUNTERS[1], () => count(random.pick([[COUNTERS[1]], [COUNTERS[1]], [...COUNTERS]]))),
    exclusive('catalog', write),
    shared('catalog', read, 'read locks, several at once'),
    shared('pool', borrow, 'permits, several at once'),
  ]);
}

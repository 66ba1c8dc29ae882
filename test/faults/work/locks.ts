// The work with locks that both versions of the library can do.
import type { LockMode } from 'nestjs-distributed-lock';
import type { Locker } from '../../../lib/core/locker.js';
import { COUNTERS, type Point } from '../workload.js';
import type { WorkKind } from '../work-kinds.js';
import { dwell, take } from './holder.js';
import { isWorking, leases, nextCall, pause, random, together, toldToRest } from './process.js';

/** Paced, so that many workers fit on a small machine. */
async function repeat(step: () => Promise<unknown>, pauseLeases = 0.1): Promise<void> {
  while (isWorking()) {
    await step();
    await pause(leases(random.between(pauseLeases, 2 * pauseLeases)));
  }
}

/** Updates the counters through `count`, and takes each other kind of lock, until the process is told to rest. */
export function useLocks(locks: Locker, count: (keys: string[]) => Promise<void>): Promise<unknown> {
  const stay = (keys: string[], mode: LockMode, point: Point, mostMs: number, kind?: WorkKind) =>
    take(locks, { keys, mode, kind }, (withLock) => withLock((hold) => dwell(hold, point, random.between(20, mostMs))));
  const read = (kind?: WorkKind) => stay(['catalog'], 'read', 'under the read lock', 120, kind);
  const borrow = (kind?: WorkKind) => stay(['pool'], 'semaphore', 'with a permit', 400, kind);
  // Keys that are used only once show whether the store lets go of them.
  const write = () =>
    stay(random.pick([['catalog'], ['catalog', `page:${nextCall()}`]]), 'write', 'under the write lock', 50);

  // Calls that start together may share a claim.
  const exclusive = (call: () => Promise<void>) => repeat(() => together(random.pick([1, 1, 1, 2]), call));
  const shared = async (call: typeof read, kind: WorkKind) => {
    const some = (callers: number) => together(callers, () => call(callers > 1 ? kind : undefined));
    await Promise.all([repeat(() => some(random.pick([1, 1, 1, 1, 2, 4])), 0.13), toldToRest.then(() => some(2))]);
  };
  return Promise.all([
    exclusive(() => count([COUNTERS[0]])),
    exclusive(() => count(random.pick([[COUNTERS[1]], [COUNTERS[1]], [...COUNTERS]]))),
    exclusive(write),
    shared(read, 'read locks, several at once'),
    shared(borrow, 'permits, several at once'),
  ]);
}

import type { Lock } from '../../../lib/core/types/lock.js';
import type { LockMode } from '../../../lib/store/contract.js';
import { PERMITS } from '../history.js';
import type { Worker } from '../worker.js';
import { burst, failureOf, lead, someStay, someWait, type Workloads } from './steps.js';

const CANCELLED = Object.assign(new Error('cancelled'), { code: 'CANCELLED' });

interface Extras {
  /** What the holder does at the end of its stay. */
  inner?: () => Promise<unknown>;
  isNested?: boolean;
  wait?: number;
  stayMs?: number;
}

async function take(worker: Worker, keys: string[], mode: LockMode, extras: Extras = {}): Promise<void> {
  const { inner, isNested, wait = someWait(worker), stayMs = someStay(worker) } = extras;
  const { world, locks, name } = worker;
  const call = worker.nextCall();
  const permits = mode === 'semaphore' ? PERMITS : undefined;
  const cancel = worker.random() < 0.1 ? new AbortController() : undefined;
  if (cancel) world.after(someWait(worker) * worker.random(), () => cancel.abort(CANCELLED), worker);
  const body = (lock: Lock) => worker.stay(call, lock, stayMs, inner);
  const maxHold = worker.random() < 0.1 ? 20 + Math.round(someStay(worker)) : undefined;
  const options = { wait, maxHold, minHold: worker.random() < 0.1 ? 20 : 0, signal: cancel?.signal };
  world.record({ type: 'asked', call, worker: name, keys, mode, permits, waitMs: wait, isNested, maxHoldMs: maxHold });
  try {
    const method = ({ exclusive: 'withLock', read: 'withReadLock', write: 'withWriteLock' } as const)[mode as 'read'];
    await (permits ? locks.withSemaphore(keys, permits, body, options) : locks[method](keys, body, options));
    world.record({ type: 'ended', call });
  } catch (error) {
    world.record({ type: 'ended', call, ...failureOf(error) });
  }
}

/**
 * Several quick callers in each process, all from the same moment on, who ask again and again. The store's queue then has
 * claims of one process both side by side and with those of others between them.
 */
async function crowd(worker: Worker, key: string, modeOf: () => LockMode): Promise<void> {
  const { world, stage } = worker;
  const { leaseMs, latencyMs, batchWindowMs } = stage.setup;
  const someMs = () => worker.random() * world.random.pick([0, 1, batchWindowMs, 4 * latencyMs, 20 * latencyMs]);
  const caller = async () => {
    for (let left = world.random.pick([1, 2, 3]); left > 0; left--) {
      await worker.sleep(someMs());
      await take(worker, [key], modeOf(), { stayMs: someMs(), wait: worker.random() < 0.8 ? leaseMs : undefined });
    }
  };
  await worker.sleep(2 * leaseMs - (world.now % (2 * leaseMs)));
  await Promise.all(Array.from({ length: world.random.pick([1, 3, 8]) }, caller));
}

export const LOCK_WORKLOADS: Workloads = {
  exclusive: (worker) => burst(worker, () => take(worker, ['a'], 'exclusive')),
  'several-keys': (worker) => take(worker, worker.random() < 0.5 ? ['a', 'b'] : ['b', 'a'], 'exclusive'),
  // Always in one order, so that a LockDeadlockError is a false one.
  nested: (worker) =>
    take(worker, ['a'], 'exclusive', { inner: () => take(worker, ['b'], 'exclusive', { isNested: true }) }),
  'read-write': (worker) => burst(worker, () => take(worker, ['c'], worker.random() < 0.7 ? 'read' : 'write')),
  semaphore: (worker) => burst(worker, () => take(worker, ['pool'], 'semaphore')),
  'exclusive-crowd': (worker) => crowd(worker, 'a', () => 'exclusive'),
  'read-write-crowd': (worker) => crowd(worker, 'c', () => (worker.random() < 0.8 ? 'read' : 'write')),
  'semaphore-crowd': (worker) => crowd(worker, 'pool', () => 'semaphore'),

  // Calls that the holder awaits enter its lock, one at a time.
  're-entry'(worker) {
    const { world, locks, name } = worker;
    let branches = 0;
    const branch = async (lock: Lock) => {
      if (branches++ > 0 && !lock.signal.aborted)
        world.record({ type: 'crashed', worker: name, output: 'two branches were inside at once' });
      await worker.sleep(someStay(worker));
      branches--;
    };
    const enter = async () => await locks.withLock('a', branch, { wait: Infinity });
    return take(worker, ['a'], 'exclusive', { inner: () => Promise.all([enter(), enter()]) });
  },

  // Only the detection of the cycle ends these waits.
  deadlock(worker) {
    const [outer, wanted] = worker.random() < 0.5 ? ['x', 'y'] : ['y', 'x'];
    const inner = () => take(worker, [wanted], 'exclusive', { isNested: true, wait: Infinity });
    return take(worker, [outer], 'exclusive', { inner });
  },

  // A call that the holder starts and does not await must queue like any other.
  async stranger(worker) {
    let stranger: Promise<void> | undefined;
    const inner = async () => {
      stranger = take(worker, ['a'], 'exclusive', { isNested: true });
      await worker.sleep(someStay(worker));
    };
    await take(worker, ['a'], 'exclusive', { inner });
    await stranger;
  },

  async election(worker) {
    const leadership = worker.locks.elect('leader', (lock) => lead(worker, lock));
    await worker.sleep(worker.random() * 3 * worker.stage.setup.leaseMs);
    await leadership.close();
  },
};

import type { Lock } from '../../lib/core/types/lock.js';
import { LockDeadlockError } from '../../lib/recipes/errors.js';
import { targetOf } from '../../lib/recipes/shared/target.js';
import type { LockMode } from '../../lib/store/contract.js';
import { LATCH_COUNT, PARTIES, PERMITS, RATE, type RecipeName } from './history.js';
import type { Worker } from './worker.js';
import { EPOCH_MS } from './world.js';

const CANCELLED = Object.assign(new Error('cancelled'), { code: 'CANCELLED' });

const failureOf = (error: any) => ({
  code: error instanceof LockDeadlockError ? 'DEADLOCK' : String(error?.code),
  message: String(error?.message),
});

/** Some waits end just as the grant is on its way, some in the middle of a fault, and some outlast it. */
function someWait({ world, stage }: Worker): number {
  const { leaseMs } = stage.setup;
  return Math.round(world.random.pick([0, world.random.between(1, 60), leaseMs / 2, 2 * leaseMs, 3 * leaseMs]));
}

/** Most holders are quick. Some need renewals. */
function someStay(worker: Worker): number {
  return worker.random() * worker.stage.setup.leaseMs * worker.world.random.pick([0.001, 0.01, 0.01, 0.05, 0.2, 1.5]);
}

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

/** Callers that start together, or nearly, share a batch. */
function burst(worker: Worker, one: () => Promise<void>): Promise<unknown> {
  const length = worker.world.random.pick([1, 1, 2, 4]);
  const pauseMs = () => worker.random() * worker.world.random.pick([0, 15, 300]);
  return Promise.all(Array.from({ length }, () => worker.sleep(pauseMs()).then(one)));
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

/** Records a hold that a recipe has taken, so that the checks of locks judge it too. */
async function lead(worker: Worker, lock: Lock): Promise<void> {
  const call = worker.nextCall();
  worker.world.record({ type: 'asked', call, worker: worker.name, keys: [lock.key], mode: 'exclusive' });
  try {
    await worker.stay(call, lock, someStay(worker));
  } finally {
    worker.world.record({ type: 'ended', call });
  }
}

async function use(worker: Worker, recipe: RecipeName, key: string, run: (call: string) => Promise<string | void>) {
  const { world } = worker;
  const call = worker.nextCall();
  world.record({ type: 'began', call, worker: worker.name, recipe, key });
  try {
    world.record({ type: 'returned', call, value: (await run(call)) ?? undefined });
  } catch (error) {
    world.record({ type: 'returned', call, ...failureOf(error) });
  }
}

/** Rises every two leases, so that processes meet on one key and then move on. */
const roundOf = ({ world, stage }: Worker) => Math.floor(world.now / (2 * stage.setup.leaseMs));

/** One step of each kind of work. A run picks a few kinds, and each of its processes repeats them. */
export const WORKLOADS: Record<string, (worker: Worker) => Promise<unknown>> = {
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

  once(worker) {
    const key = `job${roundOf(worker)}`;
    return use(worker, 'once', key, (call) => {
      const work = async (lock: Lock) => {
        worker.world.record({ type: 'worked', call });
        await lead(worker, lock);
        return call;
      };
      return worker.locks.once(key, work, { wait: someWait(worker) });
    });
  },

  tick(worker) {
    const { leaseMs } = worker.stage.setup;
    // A process whose clock is behind comes to a tick late.
    const number = Math.floor(worker.world.now / leaseMs - worker.random());
    const tick = { atMs: EPOCH_MS + number * leaseMs, nextAtMs: EPOCH_MS + (number + 1) * leaseMs };
    return use(worker, 'tick', `tick${number}`, async (call) => {
      await worker.locks.tick('job', tick, 2 * leaseMs, (lock) => {
        worker.world.record({ type: 'worked', call });
        return lead(worker, lock);
      });
    });
  },

  'rate-limit': (worker) =>
    burst(worker, () =>
      use(worker, 'rate-limit', 'api', (call) =>
        worker.locks.withRateLimit('api', { ...RATE, wait: someWait(worker) }, () => {
          const value = worker.driver.writtenAtMs.get(targetOf('rate-limit', 'api', RATE.per).name);
          worker.world.record({ type: 'worked', call, value });
        }),
      ),
    ),

  reservation: (worker) =>
    use(worker, 'reservation', 'seat', async (call) => {
      const { world, locks, stage } = worker;
      const seat = await locks.reserve('seat', stage.setup.leaseMs / 2, { wait: someWait(worker) });
      if (!seat) return;
      world.record({ type: 'worked', call, value: Number(seat.token) });
      await worker.sleep(someStay(worker));
      if (worker.random() < 0.3) await seat.extend(stage.setup.leaseMs);
      const releases = worker.random() < 0.7;
      const heldUntil = Math.min(seat.expiresAt.getTime() - EPOCH_MS, releases ? world.now : Infinity);
      if (releases) await seat.release();
      return String(heldUntil);
    }),

  async latch(worker) {
    const key = `latch${roundOf(worker)}`;
    const latch = worker.locks.latch(key, LATCH_COUNT, { wait: someWait(worker) });
    await use(worker, 'latch count', key, async () => String(await latch.countDown(worker.name)));
    await use(worker, 'latch wait', key, () => latch.wait());
  },

  barrier(worker) {
    const key = `barrier${roundOf(worker)}`;
    return use(worker, 'barrier', key, () => worker.locks.barrier(key, PARTIES, { wait: someWait(worker) }));
  },
};

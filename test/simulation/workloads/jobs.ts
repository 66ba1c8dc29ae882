import 'reflect-metadata';
import type { Lock } from '../../../lib/core/types/lock.js';
import { LeaderJob } from '../../../lib/nest/recipes/leader-job.js';
import { IN_DOUBT, INTERVAL_MS } from '../history.js';
import type { Worker } from '../worker.js';
import { EPOCH_MS } from '../world.js';
import { lead, someStay, use, type Workloads } from './steps.js';

const tickOf = (number: number, periodMs: number) => ({
  atMs: EPOCH_MS + number * periodMs,
  nextAtMs: EPOCH_MS + (number + 1) * periodMs,
});

const runOf = (worker: Worker, call: string) => (lock: Lock) => {
  worker.world.record({ type: 'worked', call });
  return lead(worker, lock);
};

/** A class with a `@Cron` method. The workload plays the scheduler. */
const billing = { constructor: { name: 'Billing' }, close() {} };
Reflect.defineMetadata('SCHEDULE_CRON_OPTIONS', { cronTime: '' }, billing.close);

/** The last tick of the leader's job comes when all processes are still at work. */
const LEADER_TICKS = 18;

const candidates = new WeakSet<Worker>();

export const JOB_WORKLOADS: Workloads = {
  tick(worker) {
    const { leaseMs } = worker.stage.setup;
    // A process whose clock is behind comes to a tick late.
    const number = Math.floor(worker.world.now / leaseMs - worker.random());
    return use(worker, 'tick', `tick${number}`, async (call) => {
      await worker.locks.tick('job', tickOf(number, leaseMs), 2 * leaseMs, runOf(worker, call));
    });
  },

  interval: (worker) =>
    use(worker, 'interval', 'interval', async (call) => {
      await worker.locks.tick('interval', INTERVAL_MS, 2 * worker.stage.setup.leaseMs, runOf(worker, call));
    }),

  // One step lasts as long as the process, since a scheduler calls for every tick, and does not wait for the one before.
  async 'leader-only'(worker) {
    if (candidates.has(worker)) return;
    candidates.add(worker);
    const { world, locks, stage } = worker;
    const job = new LeaderJob(locks, 'billing', {}, billing, 'close');
    const periodMs = stage.setup.leaseMs / 2;
    const behindMs = worker.random() * world.random.pick([10, periodMs]);
    const calls: Promise<void>[] = [];
    for (let number = Math.ceil(world.now / periodMs); number <= LEADER_TICKS; number++) {
      await worker.sleep(Math.max(0, number * periodMs + behindMs - world.now));
      if (!worker.isWorking) break;
      const run = async (call: string) => {
        const body = () => (world.record({ type: 'worked', call }), worker.sleep(someStay(worker) / 4));
        const tick = tickOf(number, periodMs);
        await job.run(body, Promise.resolve(tick));
        return job['candidacy']['predecessors'].get(job['title'])?.mayHaveRun(tick.atMs) ? IN_DOUBT : undefined;
      };
      calls.push(use(worker, 'leader-tick', `billing${number}`, run));
    }
    await Promise.all(calls);
    // A candidate stands until its application closes, and the store is searched for leftover claims before that.
    while (worker.isWorking) await worker.sleep(periodMs);
    await job['candidacy']['leadership']?.close();
  },
};

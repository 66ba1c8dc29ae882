// One instance of an application, of either version: it starts, obeys the runner and ends. Its work is under work/.
// It never calls process.exit, since ending by itself is one of the checks.
import { once } from 'node:events';
import type { DataSource } from 'typeorm';
import type { Locker } from '../../lib/core/locker.js';
import { buildBackend } from '../conformance/backend-spec.js';
import { openDataSource } from '../conformance/drivers/typeorm.js';
import { takeAim } from './work/holder.js';
import { hurry } from './work/pace.js';
import { job, journal, leases, stopWorking } from './work/process.js';
import type { Aim } from './work/types.js';

export type { Aim, Job } from './work/types.js';

export type Order = 'start' | 'rest' | 'exit' | { hurry: string[] | 'all' } | { aim: Aim } | { clockOffsetMs: number };

/** What a process does with its version of the library. */
export interface Application<Locks extends Locker> {
  Locks: new (...args: ConstructorParameters<typeof Locker>) => Locks;
  /** Resolves when the process has been told to rest, and all of its calls have ended. */
  work(locks: Locks, data: DataSource): Promise<unknown>;
}

let clockOffsetMs = 0;

const realNow = Date.now;
Date.now = () => realNow() + clockOffsetMs;
globalThis.Date = new Proxy(Date, {
  construct: (target, args, newTarget) => Reflect.construct(target, args.length ? args : [Date.now()], newTarget),
});

function obey(order: Order): void {
  if (order === 'rest') {
    stopWorking();
    hurry('all');
  }
  if (typeof order === 'string') return;
  if ('clockOffsetMs' in order) clockOffsetMs = order.clockOffsetMs;
  else if ('hurry' in order) hurry(order.hurry, leases(0.06));
  else takeAim(order.aim);
}

async function reportAndWait(state: string): Promise<void> {
  process.send!(state);
  await once(process, 'message');
}

export async function serve<Locks extends Locker>(application: Application<Locks>): Promise<void> {
  const log = (message: string) => void journal.record({ type: 'log', worker: job.name, message });
  const [built, data] = await Promise.all([buildBackend(job.spec), openDataSource(job.dataUrl, { poolSize: 4 })]);
  await reportAndWait('ready');
  process.on('message', obey);
  const locks = new application.Locks({ backend: built.backend, lease: job.leaseMs }, { log, warn: log });
  await application.work(locks, data);
  // Still running, so that it would go on renewing a claim that it had failed to release.
  await reportAndWait('resting');
  process.off('message', obey);
  await locks.close();
  await Promise.all([built.close?.(), data.destroy()]);
}

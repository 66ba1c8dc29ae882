// One instance of an application. It works as a careless user would: it notes what assertHeld() says, and goes on
// whatever the answer. It never calls process.exit, since ending by itself is one of the checks.
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';
import type { Lock, LockMode } from 'nestjs-distributed-lock';
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import type { DataSource, EntityManager } from 'typeorm';
import { Locker } from '../../lib/core/locker.js';
import { type BackendSpec, buildBackend } from '../conformance/backend-spec.js';
import { openDataSource } from '../conformance/drivers/typeorm.js';
import { readHead, writeHead } from './counters.js';
import { Journal, monoMs } from './history.js';
import { Random } from './random.js';
import { COUNTERS, PERMITS, type Point } from './workload.js';

export interface Job {
  name: string;
  seed: string;
  spec: BackendSpec;
  dataUrl: string;
  historyDir: string;
  leaseMs: number;
  fenced: boolean;
}

/** Makes the next holder at `point` stay there while the file `gate` exists, so that a fault finds it there. */
export interface Aim {
  point: Point | 'anywhere';
  gate: string;
  /** `block` stops the event loop. `linger` goes on calling `assertHeld()`, and leaves once that throws. */
  how: 'block' | 'linger';
}

export type Order = 'start' | 'rest' | 'exit' | { aim: Aim } | { clockOffsetMs: number };

interface Hold {
  call: string;
  lock: Lock;
}

const job: Job = JSON.parse(process.argv[2]!);
const journal = new Journal(job.historyDir, job.name);
const random = new Random(`${job.seed}/${job.name}`);
const log = (message: string) => void journal.record({ type: 'log', worker: job.name, message });
let aim: Aim | undefined;
let [calls, clockOffsetMs, working] = [0, 0, true];

const realNow = Date.now;
Date.now = () => realNow() + clockOffsetMs;
globalThis.Date = new Proxy(Date, {
  construct: (target, args, newTarget) => Reflect.construct(target, args.length ? args : [Date.now()], newTarget),
});

function believes({ call, lock }: Hold): boolean {
  const before = monoMs();
  try {
    lock.assertHeld();
  } catch {
    return false;
  }
  journal.record({ type: 'held', call, before });
  return true;
}

function block(gate: string): void {
  const cell = new Int32Array(new SharedArrayBuffer(4));
  while (existsSync(gate)) Atomics.wait(cell, 0, 0, 20);
}

/** Works at `point` for a while, and for longer if a fault is aimed there. */
async function dwell(hold: Hold, point: Point | undefined, ms: number): Promise<void> {
  await sleep(ms);
  if (!believes(hold) || !aim || aim.point !== point) return;
  const { gate, how } = aim;
  aim = undefined;
  journal.record({ type: 'aimed', worker: job.name, point, call: hold.call });
  if (how === 'block') block(gate);
  while (believes(hold) && existsSync(gate)) await sleep(20);
}

async function increment(data: DataSource, hold: Hold): Promise<void> {
  const { call, lock } = hold;
  const at = (point: Point) => (lock.key === COUNTERS[0] ? point : undefined);
  const work = async (manager: EntityManager) => {
    const heads = [];
    for (const key of lock.keys) heads.push({ key, head: await readHead(manager, key) });
    await dwell(hold, at('between read and write'), random.between(10, 40));
    for (const { key, head } of heads) await writeHead(manager, key, call, head, lock.tokenFor(key));
  };
  await dwell(hold, at('before the transaction'), random.between(0, 20));
  try {
    await (job.fenced ? fencedTransaction(data, work) : data.transaction('READ COMMITTED', work));
  } catch (error: any) {
    if (error.code === 'LOCK_LOST')
      journal.record({ type: 'refused', call, byToken: /has written/.test(error.message) });
    throw error;
  }
  journal.record({ type: 'acknowledged', call });
}

async function take(locks: Locker, keys: string[], mode: LockMode, work: (hold: Hold) => Promise<void>): Promise<void> {
  const call = `${job.name}.${++calls}`;
  const permits = mode === 'semaphore' ? PERMITS : undefined;
  // Some waits end just as the grant is on its way, some in the middle of a fault, and most outlast it.
  const wait = Math.round(random.pick([0, random.between(1, 60), job.leaseMs / 2, ...Array(7).fill(3 * job.leaseMs)]));
  const body = async (lock: Lock) => {
    const tokens = Object.fromEntries(keys.map((key) => [key, String(lock.tokenFor(key))]));
    const before = monoMs();
    lock.assertHeld();
    journal.record({ type: 'entered', call, before, tokens });
    await work({ call, lock }).finally(() => believes({ call, lock }));
  };
  journal.record({ type: 'asked', call, worker: job.name, keys, mode, permits });
  try {
    const method = ({ exclusive: 'withLock', read: 'withReadLock', write: 'withWriteLock' } as const)[mode as 'read'];
    await (permits ? locks.withSemaphore(keys, permits, body, { wait }) : locks[method](keys, body, { wait }));
    journal.record({ type: 'ended', call });
  } catch (error: any) {
    const message = String(error.code).startsWith('LOCK_') ? error.message : inspect(error);
    journal.record({ type: 'ended', call, code: String(error.code), message });
  }
}

/** Paced, so that many workers fit on a small machine. Calls that start together share a batch. */
async function repeat(call: () => Promise<void>): Promise<void> {
  while (working) {
    await Promise.all(Array.from({ length: random.pick([1, 1, 1, 2]) }, call));
    await sleep(random.between(0.1, 0.2) * job.leaseMs);
  }
}

function work(locks: Locker, data: DataSource): Promise<unknown> {
  const count = (keys: string[]) => take(locks, keys, 'exclusive', (hold) => increment(data, hold));
  const stay = (keys: string[], mode: LockMode, point: Point, mostMs: number) =>
    take(locks, keys, mode, (hold) => dwell(hold, point, random.between(20, mostMs)));
  return Promise.all([
    repeat(() => count([COUNTERS[0]])),
    repeat(() => count(random.pick([[COUNTERS[1]], [COUNTERS[1]], [...COUNTERS]]))),
    repeat(() => stay(['catalog'], 'read', 'under the read lock', 120)),
    // Keys that are used only once show whether the store lets go of them.
    repeat(() =>
      stay(random.pick([['catalog'], ['catalog', `page:${job.name}.${calls}`]]), 'write', 'under the write lock', 50),
    ),
    repeat(() => stay(['pool'], 'semaphore', 'with a permit', 400)),
  ]);
}

function obey(order: Order): void {
  if (order === 'rest') working = false;
  if (typeof order === 'string') return;
  if ('clockOffsetMs' in order) clockOffsetMs = order.clockOffsetMs;
  else if (order.aim.point !== 'anywhere') aim = order.aim;
  else {
    journal.record({ type: 'aimed', worker: job.name, point: 'anywhere' });
    block(order.aim.gate);
  }
}

async function reportAndWait(state: string): Promise<void> {
  process.send!(state);
  await once(process, 'message');
}

async function main(): Promise<void> {
  const [built, data] = await Promise.all([buildBackend(job.spec), openDataSource(job.dataUrl, { poolSize: 4 })]);
  await reportAndWait('ready');
  process.on('message', obey);
  const locks = new Locker({ backend: built.backend, lease: job.leaseMs }, { log, warn: log });
  await work(locks, data);
  // Still running, so that it would go on renewing a claim that it had failed to release.
  await reportAndWait('resting');
  process.off('message', obey);
  await locks.close();
  await Promise.all([built.close?.(), data.destroy()]);
}

void main();

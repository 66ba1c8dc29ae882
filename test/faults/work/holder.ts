// A holder works as a careless user would: it notes what assertHeld() says, and goes on whatever the answer.
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Lock, LockMode } from 'nestjs-distributed-lock';
import type { Locker } from '../../../lib/core/locker.js';
import { monoMs } from '../history.js';
import { PERMITS, type Point, POINTS } from '../workload.js';
import type { WorkKind } from '../work-kinds.js';
import { hurry } from './pace.js';
import { failureOf, job, journal, nextCall, someWait } from './process.js';
import type { Aim } from './types.js';

export interface Hold {
  call: string;
  lock: Lock;
}

export interface Request {
  keys: string[];
  mode: LockMode;
  /** What the call counts as in the report. */
  kind?: WorkKind;
}

export type WithLock = (work: (hold: Hold) => Promise<void>) => Promise<void>;

let aim: Aim | undefined;

export function believes({ call, lock }: Hold): boolean {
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

export function takeAim(given: Aim): void {
  if (given.point !== 'anywhere') {
    aim = given;
    return hurry([POINTS[given.point]]);
  }
  journal.record({ type: 'aimed', worker: job.name, point: 'anywhere' });
  block(given.gate);
}

/** Works at `point` for a while, and for longer if a fault is aimed there. */
export async function dwell(hold: Hold, point: Point | undefined, ms: number): Promise<void> {
  await sleep(ms);
  if (!believes(hold) || !aim || aim.point !== point) return;
  const { gate, how } = aim;
  aim = undefined;
  journal.record({ type: 'aimed', worker: job.name, point, call: hold.call });
  if (how === 'block') block(gate);
  while (believes(hold) && existsSync(gate)) await sleep(20);
}

/** Records what a holder believes at the start and at the end of `work`. */
export async function whileHolding(hold: Hold, work: (hold: Hold) => Promise<void>): Promise<void> {
  const { call, lock } = hold;
  const tokens = Object.fromEntries(lock.keys.map((key) => [key, String(lock.tokenFor(key))]));
  const before = monoMs();
  lock.assertHeld();
  journal.record({ type: 'entered', call, before, tokens });
  await work(hold).finally(() => believes(hold));
}

/** Records the start of a call, and gives its name. */
export function ask(request: Request): string {
  const call = nextCall();
  const permits = request.mode === 'semaphore' ? PERMITS : undefined;
  journal.record({ type: 'asked', call, worker: job.name, ...request, permits });
  return call;
}

/** Makes one call, and tells whether it succeeded. `run` takes the lock through `withLock`, and may do more around that. */
export async function take(
  locks: Locker,
  request: Request,
  run: (withLock: WithLock, call: string) => Promise<void>,
): Promise<boolean> {
  const { keys, mode } = request;
  const call = ask(request);
  const withLock: WithLock = async (work) => {
    const [body, options] = [(lock: Lock) => whileHolding({ call, lock }, work), { wait: someWait() }];
    if (mode === 'semaphore') return await locks.withSemaphore(keys, PERMITS, body, options);
    const method = ({ exclusive: 'withLock', read: 'withReadLock', write: 'withWriteLock' } as const)[mode];
    await locks[method](keys, body, options);
  };
  try {
    await run(withLock, call);
    journal.record({ type: 'ended', call });
    return true;
  } catch (error) {
    journal.record({ type: 'ended', call, ...failureOf(error) });
    return false;
  }
}

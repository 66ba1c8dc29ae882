// What all parts of one worker process share.
import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';
import { Journal } from '../history.js';
import { Random } from '../random.js';
import type { Job } from './types.js';

export const job: Job = JSON.parse(process.argv[2]!);
export const journal = new Journal(job.historyDir, job.name);
export const random = new Random(`${job.seed}/${job.name}`);

const resting = new AbortController();
setMaxListeners(0, resting.signal);
const unawaited = new Set<Promise<unknown>>();
let calls = 0;

export const nextCall = () => `${job.name}.${++calls}`;
export const isWorking = () => !resting.signal.aborted;
export const stopWorking = () => resting.abort();
export const leases = (count: number) => Math.round(count * job.leaseMs);
export const chance = (share: number) => random.between(0, 1) < share;
export const together = <T>(length: number, call: () => Promise<T>) => Promise.all(Array.from({ length }, call));

/** Resolves when the process is told to rest. */
export const toldToRest = new Promise((resolve) => resting.signal.addEventListener('abort', resolve));

/** A sleep that ends early when the process is told to rest. */
export function pause(ms: number): Promise<void> {
  return sleep(ms, undefined, { signal: resting.signal }).catch(() => {});
}

/** Some waits end just as the grant is on its way, some in the middle of a fault, and most outlast it. */
export function someWait(): number {
  return isWorking()
    ? random.pick([0, Math.round(random.between(1, 60)), leases(0.5), ...Array(7).fill(leases(3))])
    : leases(3);
}

export function failureOf(error: any): { code: string; message: string } {
  return { code: String(error.code), message: String(error.code).startsWith('LOCK_') ? error.message : inspect(error) };
}

/** Lets `work` go on by itself. If it rejects, the process crashes, which the checker finds. */
export function inBackground(work: Promise<unknown>): void {
  unawaited.add(work);
  void work.then(() => unawaited.delete(work));
}

export async function backgroundEnded(): Promise<void> {
  while (unawaited.size > 0) await Promise.all(unawaited);
}

// Measures how costs grow on Redis, in a process started with --expose-gc, and sends the rows.
import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import type { LockService } from 'nestjs-distributed-lock';
import { openService } from './contenders.js';

/** One figure at a small and at a large size. */
export type GrowthRow = [what: string, small: number, large: number];

const address = process.argv[2] ?? '';
const SIZES = [1000, 10_000] as const;
const nothing = (): void => undefined;

function heapBytes(): number {
  if (!global.gc) throw new Error('Start this with --expose-gc.');
  global.gc();
  return process.memoryUsage().heapUsed;
}

async function handOff(locks: LockService, count: number): Promise<{ micros: number; bytes: number }> {
  const lock = await locks.acquire('hand-off');
  const heapBefore = heapBytes();
  const calls = Array.from({ length: count }, () => locks.withLock('hand-off', nothing));
  // It travels behind the claims, so they are all queued once it is answered.
  await locks.ping();
  const bytes = (heapBytes() - heapBefore) / count;
  // Only the first hand-offs count, while the queue is still about as long as its size says.
  const timed = 500;
  const startedAtMs = performance.now();
  await lock.release();
  await calls[timed - 1];
  const micros = ((performance.now() - startedAtMs) * 1000) / timed;
  await Promise.all(calls);
  return { micros, bytes };
}

async function batchedBytes(count: number): Promise<number> {
  const locks = await openService(address);
  const { bytes } = await handOff(locks, count);
  await locks.close();
  return bytes;
}

async function cancellationMicros(locks: LockService, count: number): Promise<number> {
  const held = await locks.acquire('cancel');
  const cancels = Array.from({ length: count }, () => new AbortController());
  const calls = cancels.map(({ signal }) => locks.withLock('cancel', nothing, { signal }).catch(nothing));
  await locks.ping();
  const middle = cancels.slice(count / 2 - 250, count / 2 + 250);
  const startedAtMs = performance.now();
  for (const cancel of middle) cancel.abort('cancelled');
  // It travels behind the releases.
  await locks.ping();
  const micros = ((performance.now() - startedAtMs) * 1000) / middle.length;
  for (const cancel of cancels) cancel.abort('cancelled');
  await Promise.all([...calls, held.release()]);
  return micros;
}

/** The CPU time of this process and of Redis, per key and renewal. */
async function renewalMicros(redis: Redis, count: number): Promise<number> {
  const [renewEveryMs, renewals] = [1000, 3];
  const locks = await openService(address, { lease: 4 * renewEveryMs });
  const cpuMicros = async (): Promise<number> => {
    const server = [...(await redis.info('cpu')).matchAll(/^used_cpu_(?:sys|user):(\S+)/gm)];
    const { user, system } = process.cpuUsage();
    return user + system + server.reduce((sum, [, seconds]) => sum + Number(seconds) * 1e6, 0);
  };
  const held = await Promise.all(Array.from({ length: count }, (_, index) => locks.acquire(`renew:${index}`)));
  await sleep(renewEveryMs * 1.3);
  const before = await cpuMicros();
  await sleep(renewEveryMs * renewals);
  const micros = ((await cpuMicros()) - before) / count / renewals;
  for (const lock of held) lock.assertHeld();
  await Promise.all(held.map((lock) => lock.release()));
  await locks.close();
  return micros;
}

async function heapMegabytesAfter(locks: LockService, from: number, to: number): Promise<number> {
  let next = from;
  const caller = async (): Promise<void> => {
    while (next < to) await locks.withLock(`distinct:${next++}`, nothing);
  };
  await Promise.all(Array.from({ length: 200 }, caller));
  return heapBytes() / 2 ** 20;
}

async function main(): Promise<void> {
  const [small, large] = SIZES;
  const redis = new Redis(address);
  // Without batches each waiter has a claim of its own, which is the worst case.
  const locks = await openService(address, { batchWindow: 0 });
  await handOff(locks, large);
  await cancellationMicros(locks, large);
  const [few, many] = [await handOff(locks, small), await handOff(locks, large)];
  const rows: GrowthRow[] = [
    ['Hand-off, µs, with 1,000 and 10,000 waiters', few.micros, many.micros],
    ['Cancellation, µs, the same', await cancellationMicros(locks, small), await cancellationMicros(locks, large)],
    ['Heap per waiter, bytes, the same', few.bytes, many.bytes],
    ['Heap per waiter in a batch, bytes, the same', await batchedBytes(small), await batchedBytes(large)],
    [
      'Renewal, µs of CPU per key, with 1,000 and 10,000 held',
      await renewalMicros(redis, small),
      await renewalMicros(redis, large),
    ],
    [
      'Heap, MB, after 100,000 and 1,000,000 distinct keys',
      await heapMegabytesAfter(locks, 0, 100_000),
      await heapMegabytesAfter(locks, 100_000, 1_000_000),
    ],
  ];
  process.send?.(rows);
}

void main();

import { Injectable } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import type { Redis } from 'ioredis';
import { currentLock, DistributedLockModule, Locked } from 'nestjs-distributed-lock';
import { redisBackend, redisSimpleBackend } from 'nestjs-distributed-lock/redis';
import { Mutex } from 'redis-semaphore';
// @ts-expect-error Its package exports no types.
import Redlock from 'redlock';
import { describe, expect, it } from 'vitest';
import { lacks, sharedServer, uniqueName, until } from '../support/index.js';
import { assertRising, clientOf, connected, Gauge, LEASE_MS, Pending, sleep, times } from './helpers.js';

/** Takes the key, and gives the way to free it. Gives `undefined` if `patient` is unset and the key is busy. */
type Take = (client: Redis, key: string, patient: boolean) => Promise<(() => Promise<unknown>) | undefined>;

const LIBRARIES: { name: string; prefix: string; take: Take }[] = [
  {
    name: 'redlock',
    prefix: '',
    async take(client, key, patient) {
      const redlock = new Redlock([client], { retryCount: patient ? -1 : 0, retryDelay: 20, retryJitter: 10 });
      const lock = await redlock.acquire([key], 60_000).catch((error: Error) => {
        expect(error.message).toContain('unable to achieve a quorum');
      });
      return lock && (() => lock.release());
    },
  },
  {
    name: 'redis-semaphore',
    prefix: 'mutex:',
    async take(client, key, patient) {
      const limits = { acquireTimeout: 60_000, acquireAttemptsLimit: patient ? Infinity : 1 };
      const mutex = new Mutex(client, key, { lockTimeout: 60_000, ...limits });
      return (await mutex.tryAcquire()) ? () => mutex.release() : undefined;
    },
  },
];

/** One release of an application. It runs `work` under its lock or locks, with the token that it would fence with. */
type Release = ((work: (token?: bigint) => Promise<void>) => Promise<void>) & AsyncDisposable;

/** The releases of docs/migrating.md, by the back ends of their decorators. */
async function deploy(url: string, key: string, prefix: string, uses: ('simple' | 'fair')[]): Promise<Release> {
  const lockedBy = (backend: 'simple' | 'fair'): any => (uses.includes(backend) ? Locked(key, { backend }) : () => {});
  @Injectable()
  class Service {
    @lockedBy('simple')
    @lockedBy('fair')
    async run(work: (token: bigint) => Promise<void>) {
      await work(currentLock()!.token);
    }
  }
  const backends = { simple: redisSimpleBackend(url, { prefix }), fair: redisBackend(url, { prefix: `${key}:` }) };
  const imports = [DistributedLockModule.forRoot({ backends, defaultBackend: 'fair' })];
  const app = await (await Test.createTestingModule({ imports, providers: [Service] }).compile()).init();
  const run = (work: (token: bigint) => Promise<void>) => app.get(Service).run(work);
  return Object.assign(run, { [Symbol.asyncDispose]: () => app.close() });
}

describe.skipIf(lacks('redis')).concurrent.each(LIBRARIES)('The simple lock beside $name', ({ prefix, take }) => {
  it('keeps their callers out for as long as it renews', async () => {
    const [url, key] = [await sharedServer('redis'), uniqueName()];
    using client = clientOf(url);
    await using app = await connected(redisSimpleBackend(url, { prefix }));
    const lock = await app.acquire(key);
    expect(await take(client, key, false)).toBeUndefined();
    const theirs = new Pending(take(client, key, true));

    await sleep(LEASE_MS * 1.2);

    expect(theirs.settled).toBe(false);
    await lock.release();
    await (await theirs.outcome())!();
  });

  it('waits for their holder', async () => {
    const [url, key] = [await sharedServer('redis'), uniqueName()];
    using client = clientOf(url);
    await using app = await connected(redisSimpleBackend(url, { prefix }));
    const release = await take(client, key, false);
    await expect(app.acquire(key, { wait: 1_000 })).rejects.toThrow('another library');
    const ours = await app.queue(key);
    await ours.assertStillWaiting();
    await release!();
    await (await ours.outcome()).release();
  });

  it('neither renews nor frees a lock that has passed to them', async () => {
    const [url, renewed, released] = [await sharedServer('redis'), uniqueName(), uniqueName()];
    using client = clientOf(url);
    await using app = await connected(redisSimpleBackend(url, { prefix }));
    const [first, second] = [await app.acquire(renewed), await app.acquire(released)];
    await client.del(prefix + renewed, prefix + released);
    const theirs = [await take(client, renewed, false), await take(client, released, false)];

    await second.release();
    await until(() => first.signal.aborted);

    for (const key of [renewed, released]) expect(await client.pttl(prefix + key)).toBeGreaterThan(LEASE_MS);
    for (const release of theirs) await release!();
  });

  it('loses no update, and keeps tokens rising, through each step of the move to the fair back end', async () => {
    const [url, key] = [await sharedServer('redis'), uniqueName()];
    using client = clientOf(url);
    const old = async (work: () => Promise<void>) => {
      const release = await take(client, key, true);
      await work().finally(release);
    };
    await using simple = await deploy(url, key, prefix, ['simple']);
    await using both = await deploy(url, key, prefix, ['simple', 'fair']);
    await using fair = await deploy(url, key, prefix, ['fair']);
    const tokens: bigint[] = [];
    const contend = async (...releases: ((work: (token?: bigint) => Promise<void>) => Promise<void>)[]) => {
      const gauge = new Gauge();
      await client.set(`${key}-count`, 0);
      const increment = async (token?: bigint) => {
        if (token !== undefined) tokens.push(token);
        const count = Number(await client.get(`${key}-count`));
        await gauge.visit();
        await client.set(`${key}-count`, count + 1);
      };
      const callers = times(8, async (caller) => {
        for (let round = 0; round < 10; round++) await releases[(caller + round) % 2]!(increment);
      });
      await Promise.all(callers);
      return { most: gauge.most, count: Number(await client.getdel(`${key}-count`)) };
    };

    expect(await contend(old, simple)).toEqual({ most: 1, count: 80 });
    expect(await contend(simple, both)).toEqual({ most: 1, count: 80 });
    expect(await contend(both, fair)).toEqual({ most: 1, count: 80 });

    assertRising(tokens);
    // The step with both locks cannot be skipped.
    expect((await contend(simple, fair)).count).toBeLessThan(80);
  });
});

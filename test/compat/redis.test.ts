import { Logger } from '@nestjs/common';
import { redisBackend } from 'nestjs-distributed-lock/redis';
import { describe, expect, it } from 'vitest';
import { Locker } from '../../lib/core/locker.js';
import { systemClock } from '../../lib/store/clock.js';
import { assertRising, clientOf, command, redisKey } from '../redis/helpers.js';
import { lacks, loadReleased, startRedis, until } from '../support/index.js';

// Closing a service that still holds a lock is a warning.
Logger.overrideLogger(['error']);

const SETTINGS = { lease: '5m', wait: '20s', shutdownTimeout: 0 } as const;

/** One instance of each version. Time stands still for the current one, so it takes every path that is for recent claims. */
async function startBoth() {
  const server = await startRedis();
  const released: any = await loadReleased('redis');
  const quiet = { log() {}, warn() {} };
  const old: Locker = new released.LockService({ backend: released.redisBackend(server.url), ...SETTINGS });
  const current = new Locker({ backend: redisBackend(server.url), ...SETTINGS }, quiet, {
    ...systemClock,
    now: () => 1,
  });
  await Promise.all([old.ping(), current.ping()]);
  await current.ping();
  const client = clientOf(server.url);
  return {
    server,
    old,
    current,
    untilWaiting: (count: number) => until(async () => (await old.inspect('k')).waiters.length === count),
    /** How many commands the server runs for `work`, with those inside scripts. */
    async commandsOf(work: () => Promise<unknown>) {
      await client.config('RESETSTAT');
      await work();
      const counts = [...(await client.info('commandstats')).matchAll(/cmdstat_(\w+):calls=(\d+)/g)];
      return Object.fromEntries(counts.map(([, name, calls]) => [name, Number(calls)]));
    },
    async [Symbol.asyncDispose]() {
      await Promise.all([old.close(), current.close()]);
      client.disconnect();
      await server.stop();
    },
  };
}

describe.skipIf(lacks('git', 'redis-server')).concurrent("Redis's shortcuts beside the released version", () => {
  it('take and free a key with one script and one HDEL, between its tokens', async () => {
    await using both = await startBoth();
    const tokens: bigint[] = [];
    const take = (locks: Locker) => locks.withLock('k', ({ token }) => tokens.push(token));
    await take(both.old);

    const commands = await both.commandsOf(() => take(both.current));

    expect(commands).toEqual({ evalsha: 1, hmget: 1, time: 1, exists: 1, hset: 2, pexpire: 1, hdel: 1 });
    await take(both.old);
    assertRising(tokens);
  });

  it('wake its waiter when the plain HDEL finds a queue, and report no loss', async () => {
    await using both = await startBoth();
    const held = await both.current.acquire('k');
    const waiting = both.old.acquire('k');
    await both.untilWaiting(1);

    const commands = await both.commandsOf(() => held.release());

    // The plain one, the script's own try, and the one that removes the claim.
    expect(commands).toMatchObject({ hdel: 3, evalsha: 1, publish: 1 });
    expect((await waiting).token).toBeGreaterThan(held.token);
    expect(held.signal.aborted).toBe(false);
  });

  it('let no later request overtake a release whose plain HDEL finds a queue', async () => {
    await using both = await startBoth();
    const held = await both.current.acquire('k');
    await expect(both.old.acquire('k', { wait: 300 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
    await both.untilWaiting(0);
    expect(await command(both.server, 'HEXISTS', redisKey('k'), '#')).toBe(1);

    void held.release();

    expect(await both.current.tryAcquire('k')).toBeDefined();
  });

  it('tell a holder at its plain release that the claim was gone', async () => {
    await using both = await startBoth();
    const work = both.current.withLock('k', () => command(both.server, 'DEL', redisKey('k')));
    await expect(work).rejects.toMatchObject({ code: 'LOCK_LOST' });
  });

  it('queue behind its holder and hand the lock back, in order', async () => {
    await using both = await startBoth();
    const tokens: bigint[] = [];
    let held = await both.old.acquire('k');
    for (const next of [both.current, both.old, both.current, both.old, both.current, both.old]) {
      const waiting = next.acquire('k');
      await both.untilWaiting(1);
      await held.release();
      held = await waiting;
      tokens.push(held.token);
    }
    assertRising(tokens);
  });
});

import { redisBackend } from 'nestjs-distributed-lock/redis';
import { describe, expect, it } from 'vitest';
import { scriptFor } from '../../lib/backends/redis/script.js';
import { Locker } from '../../lib/core/locker.js';
import { systemClock } from '../../lib/store/clock.js';
import { Random } from '../faults/random.js';
import { lacks, startRedis } from '../support/index.js';
import { clientOf, command, fair, redisKey, sleep, times } from './helpers.js';
import { startMock } from './mock-service.js';

const META = 'nestjs-lock:{0}meta';

describe.skipIf(lacks('redis-server')).concurrent("The script's shortcuts", () => {
  it('store, answer and push exactly what the general code does', async () => {
    await using server = await startRedis();
    using client = clientOf(server.url);
    // The test gives the time, and reads the pushes from a list.
    const source = scriptFor(0, '')
      .source.replaceAll("call('TIME')", "call('HMGET', 'clock', 's', 'us')")
      .replaceAll("call('PTTL', key)", '1000')
      .replaceAll("call('PEXPIRE', key, leaseText)", "call('EXISTS', key)")
      .replaceAll("'PUBLISH', ", "'RPUSH', meta .. ':pushes', ");
    const sha = (await client.script('LOAD', source)) as string;
    const random = new Random('shortcuts');
    const owners = ['a', 'b', 'c'].map((digit, index) => ({ id: digit.repeat(20), leaseMs: 1000 * (1 + index) }));
    let claims: string[] = [];
    const born = '4000000000000000';
    let micros = Number(born);
    const shortcuts = { e: 0, d: 0 };

    async function run(mode: 'e' | 's', owner: (typeof owners)[0], operations: string[]) {
      const header = `${mode} ${born} 3000 ${owner.leaseMs} ? @${owner.id}:${owner.leaseMs} ["host",1]\nnews:`;
      const keys = [`${mode}:meta`, ...operations.map(() => `${mode}:key`)];
      const [reply, queue, expiry, token, pushes] = await Promise.all([
        client.evalsha(sha, keys.length, ...keys, header, ...operations),
        client.hgetall(keys[1]),
        client.pexpiretime(keys[1]),
        client.hget(keys[0], 'token'),
        client.lpop(`${keys[0]}:pushes`, 100),
      ]);
      const [news, ...results] = Array.isArray(reply) ? reply : [-1, reply];
      return { news, outcome: { results, queue, expiry, token, pushes } };
    }

    for (const mode of ['e', 's']) {
      await client.hset(`${mode}:meta`, { born, token: born, longest: 3000, horizon: 5e12 });
    }
    for (let step = 1; step <= 800; step++) {
      micros += random.pick([...Array(60).fill(7_001), 1, -3, 900_000]);
      await client.hset('clock', { s: Math.floor(micros / 1e6), us: micros % 1e6 });
      const holders = owners.filter(({ id }) => claims[0]?.startsWith(id));
      const owner = random.pick([...owners, ...holders, ...holders]);
      const own = claims.filter((id) => id.startsWith(owner.id));
      const operations = times(random.pick([1, 1, 1, 2, 3]), (index) => {
        if (own.length > 0 && random.between(0, 6) < claims.length) return `d${random.pick([own[0], ...own])}`;
        const id = (random.between(0, 10) < 1 && own[0]) || `${owner.id}.${(step * 3 + index).toString(36)}`;
        return `e${id} ${random.pick(['x1', 'x1', 'x1', 'w1', 'r1'])} ${random.pick(['q', 'q', 'q', 'q\na 0 b', 't'])}`;
      }).sort();

      const [general, short] = [await run('e', owner, operations), await run('s', owner, operations)];

      expect(short.outcome, `step ${step}: ${operations.join()}`).toEqual(general.outcome);
      const { queue } = general.outcome;
      if (short.news === -1 && queue['#']) shortcuts[operations[0][0]]++;
      claims = Object.keys(queue).flatMap((field) => (field.startsWith('=') ? [field.slice(1)] : []));
      for (let id = queue['>-']; id && id !== '-'; id = queue[`>${id}`]) claims.push(id);
    }
    expect(Math.min(shortcuts.e, shortcuts.d)).toBeGreaterThan(50);
  });

  it.each([
    ['a quiet period that another process began', ['HSET', META, 'quiet', '4000000000000']],
    ['a flush', ['FLUSHDB']],
  ])('grant nothing after %s', async (_name, [name, ...args]) => {
    await using server = await startRedis();
    await using app = await fair(server.url, { lease: '5m' });
    await command(server, name, ...args);
    await expect(app.acquire('k', { wait: 300 })).rejects.toThrow('leases from before');
  });

  it("keep a busy process's lease listed for longer than it trusts its last grant", async () => {
    await using server = await startRedis();
    using client = clientOf(server.url);
    await using app = await fair(server.url, { lease: 1_000 });
    for (const endMs = Date.now() + 2_500; Date.now() < endMs;) {
      const askedAtMs = Date.now();
      await app.withLock('k', () => {});
      const meta = await client.hgetall(META);
      const own = Object.keys(meta).find((field) => field.startsWith('@'))!;
      expect(Math.min(Number(meta[own]), Number(meta.horizon))).toBeGreaterThanOrEqual(askedAtMs + 1_000);
      await sleep(20);
    }
  });

  it('push no grant that the server then refuses to store', async () => {
    await using server = await startRedis();
    await using holder = await fair(server.url, { lease: '5m' });
    await using other = await fair(server.url, { lease: '5m' });
    const held = await holder.acquire('k');
    const waiter = await other.queue('k');
    await command(server, 'CONFIG', 'SET', 'min-replicas-to-write', 1);
    await held.release();
    await waiter.assertStillWaiting();
    await command(server, 'CONFIG', 'SET', 'min-replicas-to-write', 0);
    expect((await waiter.outcome()).token).toBeGreaterThan(held.token);
  });
});

describe.skipIf(lacks('redis-server')).concurrent('A release by a plain HDEL', () => {
  /** Time stands still for it, so every hold is short. */
  function stillLocker(url: string) {
    const options = { backend: redisBackend(url), lease: '5m', shutdownTimeout: 0 } as const;
    const locks = new Locker(options, { log() {}, warn() {} }, { ...systemClock, now: () => 1 });
    return Object.assign(locks, { [Symbol.asyncDispose]: () => locks.close() });
  }

  it.each(['upstream failure', 'ERR Connection reset'])(
    'reports no loss if it ran, and a proxy said %s',
    async (text) => {
      await using server = await startRedis();
      const runThenFail = `redis.call('HDEL', KEYS[1], ARGV[1]) return { err = '${text}' }`;
      let errorsLeft = 1;
      await using mock = await startMock(server, (name, args) =>
        name === 'hdel' && errorsLeft-- > 0 ? ['EVAL', runThenFail, '1', ...args] : undefined,
      );
      await using locks = stillLocker(mock.url);

      expect(await locks.withLock('k', () => 'done')).toBe('done');

      expect(errorsLeft).toBeLessThan(1);
      expect(await command(server, 'EXISTS', redisKey('k'))).toBe(0);
    },
  );

  it('reports a loss if other data has taken the key, and leaves that alone', async () => {
    await using server = await startRedis();
    await using locks = stillLocker(server.url);

    const work = locks.withLock('k', () => command(server, 'SET', redisKey('k'), 'other'));

    await expect(work).rejects.toMatchObject({ code: 'LOCK_LOST' });
    expect(await command(server, 'GET', redisKey('k'))).toBe('other');
  });
});

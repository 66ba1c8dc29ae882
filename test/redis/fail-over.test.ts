import { Cluster } from 'ioredis';
import type { DistributedLockOptions, Lock } from 'nestjs-distributed-lock';
import { redisBackend, redisSimpleBackend } from 'nestjs-distributed-lock/redis';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { slotOf } from '../../lib/backends/redis/cluster-slots.js';
import { bucketOf } from '../../lib/backends/redis/layout.js';
import { buildBackend } from '../conformance/backend-spec.js';
import type { RunningStore } from '../conformance/store.js';
import { lacks, uniqueName, until } from '../support/index.js';
import { type RedisCluster, startRedisCluster } from '../../scripts/servers/redis-cluster.js';
import { startRedisSentinel } from '../../scripts/servers/redis-sentinel.js';
import { addDocumentedUser, App, assertRising, command, connected, fair, Gauge } from './helpers.js';
import { LEASE_MS, Pending, redisKey, sleep, stopwatch, times } from './helpers.js';
import { runningCluster, runningSentinel } from './stores.js';

/** Long enough for a holder to sit out a fail-over on a busy machine. */
const LONG_LEASE_MS = 15_000;

async function appOn(store: RunningStore, prefix: string, options?: DistributedLockOptions): Promise<App> {
  return await connected((await buildBackend(store.spec(prefix))).backend, options);
}

/** A holder and two waiters live through `disturb`. Nobody new enters for a lease, and then they go in order. */
async function expectQueueToSurvive(store: RunningStore, prefix: string, disturb: () => Promise<unknown>) {
  await using a = await appOn(store, prefix, { lease: LONG_LEASE_MS });
  await using b = await appOn(store, prefix, { lease: LONG_LEASE_MS });
  const held = await a.acquire('k');
  const [second, third] = [await b.queue('k', { wait: '2m' }), await a.queue('k', { wait: '2m' })];
  // A grant that a replica has acknowledged shows that it has the waiters too.
  await (await b.acquire('k', { permits: 1 })).release();
  const { record } = await a.storeOf().records!.write('k', undefined, { value: 'before', ttlMs: 300_000 });
  const seen: (string | undefined)[] = [];
  const read = () => b.storeOf().records!.read('k');
  b.storeOf().records!.watch('k', () => void read().then((now) => seen.push(now.record?.value), String));
  const elapsedMs = stopwatch();

  await disturb();

  await until(async () => (await b.inspect('k')).waiters.length === 2);
  held.assertHeld();
  await held.release();
  const next = await second.outcome(40_000);
  expect(elapsedMs()).toBeGreaterThan(LONG_LEASE_MS);
  await third.assertStillWaiting();
  await next.release();
  const last = await third.outcome();
  assertRising([held.token, next.token, last.token]);
  expect((await a.storeOf().records!.write('k', record, { value: 'after', ttlMs: 300_000 })).written).toBe(true);
  await until(() => seen.includes('after'));
  expect([held.signal.aborted, next.signal.aborted]).toEqual([false, false]);
}

const CASES = [
  { how: 'kill', ioredis5: false },
  { how: 'manual', ioredis5: false },
  { how: 'kill', ioredis5: true },
] as const;

describe.skipIf(lacks('redis-server')).concurrent('A fail-over', { timeout: 120_000 }, () => {
  it.each(CASES)('under Sentinel keeps holders and waiters ($how, ioredis 5: $ioredis5)', async ({ how, ioredis5 }) => {
    await using group = await startRedisSentinel({ downAfterMs: how === 'kill' ? 2_000 : 60_000 });
    await expectQueueToSurvive(runningSentinel(group, { ioredis5 }), 'p:', () => group.failOver(how));
  });

  it.each(CASES)('in a Cluster keeps holders and waiters ($how, ioredis 5: $ioredis5)', async ({ how, ioredis5 }) => {
    await using group = await startRedisCluster({ downAfterMs: how === 'kill' ? 2_000 : 60_000 });
    const primary = await group.primaryOf(redisKey('k', 'p:'));
    await expectQueueToSurvive(runningCluster(group, { ioredis5 }), 'p:', () => group.failOver(how, primary));
  });

  it.each(['a planned fail-over', 'FLUSHALL'])(
    'in a Cluster has one quiet period after %s, and no later one for a key that was not in use',
    async (event) => {
      await using group = await startRedisCluster({ downAfterMs: 60_000 });
      await using app = await appOn(runningCluster(group), 'p:');
      const keys = times(30, (index) => `${index}k`);
      const nodes = await Promise.all(keys.map((key) => group.primaryOf(redisKey(key, 'p:'))));
      const used = keys[0];
      const unused = keys.find((key, index) => nodes[index] === nodes[0] && bucketOf(key) !== bucketOf(used))!;

      await (event === 'FLUSHALL' ? command(nodes[0], event) : group.failOver('manual', nodes[0]));
      const elapsedMs = stopwatch();
      const first = await app.acquire(used);
      expect(elapsedMs()).toBeGreaterThan(LEASE_MS - 10);
      const second = await app.acquire(unused);

      // A token is the server's time at the grant.
      expect(Number((second.token - first.token) / 64_000n)).toBeLessThan(LEASE_MS);
    },
  );

  it('can be followed over a link that needs more than a second to ask for the primary', async () => {
    await using group = await startRedisSentinel({ downAfterMs: 60_000 });
    const store = runningSentinel(group);
    const { spec, proxies } = await store.route!(store.spec('p:'));
    for (const proxy of proxies.slice(0, group.sentinels.length)) proxy.delay(600);
    await using app = new App((await buildBackend(spec)).backend, { lease: 20_000, wait: '1m' });
    const outcome = await app.withLock('k', () => 'ran').catch(String);
    await Promise.all(proxies.map((proxy) => proxy.stop()));
    expect(outcome).toBe('ran');
  });

  it('there and back, with a silent sentinel, never lets two in under contention', async () => {
    await using group = await startRedisSentinel({ downAfterMs: 2_000 });
    await using a = await fair(group.options, { wait: '2m' });
    await using b = await fair(group.options, { wait: '2m' });
    const tokens: bigint[] = [];
    const inside = new Set<AbortSignal>();
    let [overlaps, done] = [0, false];
    const callers = times(6, async (caller) => {
      while (!done) {
        const section = (caller % 2 ? a : b).withLock('k', async ({ token, signal }) => {
          if ([...inside].some((other) => !other.aborted)) overlaps++;
          tokens.push(token);
          inside.add(signal);
          await sleep(20);
          inside.delete(signal);
        });
        await section.catch((error) => expect(error.code).toBe('LOCK_LOST'));
      }
    });
    const progress = (count = tokens.length) => until(() => tokens.length > count + 20, { timeoutMs: 40_000 });

    await progress();
    await group.failOver('kill');
    await progress();
    await group.heal();
    await group.failOver('manual');
    await progress();
    group.sentinels[0]!.pause();
    await using late = await fair(group.options);
    await late.withLock('k', ({ token }) => tokens.push(token));
    done = true;

    await Promise.all(callers);
    expect(overlaps).toBe(0);
    assertRising(tokens);
  });
});

describe.skipIf(lacks('redis-server'))('Redis Cluster', () => {
  let group: RedisCluster;
  beforeAll(async () => void (group = await startRedisCluster({ downAfterMs: 60_000 })));
  afterAll(() => group?.stop());
  const client = (options = {}) => new Cluster(group.startupNodes, { lazyConnect: true, ...options });

  it('keeps a holder and its waiter while their slot moves', async () => {
    await using a = await fair(client(), { lease: 6_000 });
    await using b = await fair(client(), { lease: 6_000 });
    const held = await a.acquire('k');
    const waiter = await b.queue('k');
    const from = await group.primaryOf(redisKey('k'));
    let meanwhile: Pending<unknown> | undefined;

    await group.moveSlot(redisKey('k'), async () => {
      if (meanwhile) return;
      meanwhile = new Pending(b.acquire('k', { permits: 1 }));
      await meanwhile.assertStillWaiting();
    });

    expect(await group.primaryOf(redisKey('k'))).not.toBe(from);
    await meanwhile!.outcome(20_000);
    expect((await a.list('')).map(({ kind }) => kind).sort()).toEqual(['lock', 'semaphore']);
    held.assertHeld();
    await held.release();
    expect((await waiter.outcome(20_000)).token).toBeGreaterThan(held.token);
  });

  it('serves a caller who asks for a key just as it is freed in a slot that is moving', async () => {
    await using app = await fair(client());
    const first = await app.acquire('moving');
    let second: Pending<Lock> | undefined;

    await group.moveSlot(redisKey('moving'), async () => {
      if (second) return;
      // One script call then deletes the key and makes it again, which the old node may no longer do.
      void first.release();
      second = new Pending(app.acquire('moving'));
      await second.assertStillWaiting();
    });

    expect((await second!.outcome(20_000)).token).toBeGreaterThan(first.token);
  });

  it('finishes calls that name keys on different nodes in opposite orders, and a timeout leaves none held', async () => {
    const prefix = uniqueName();
    const nodes = await Promise.all(times(12, (index) => group.primaryOf(redisKey(`${index}k`, prefix))));
    const keys = ['0k', `${nodes.findIndex((node) => node !== nodes[0])}k`];
    expect(keys[1]).not.toBe('-1k');
    await using a = await fair(client(), {}, { prefix });
    await using b = await fair(client(), {}, { prefix });
    const gauge = new Gauge();

    await Promise.all([
      ...times(20, () => a.withLock(keys, () => gauge.visit())),
      ...times(20, () => b.withLock([...keys].reverse(), () => gauge.visit())),
    ]);

    expect([gauge.most, gauge.visits]).toEqual([1, 40]);
    await a.acquire(keys[1]!);
    await expect(b.acquire(keys, { wait: 1_500 })).rejects.toMatchObject({ code: 'LOCK_TIMEOUT' });
    await until(() => a.canTake(keys[0]!));
  });

  it('keeps every kind of lock under the keyPrefix, for a user who may touch nothing else', async () => {
    const rules = ['resetkeys', 'resetchannels', '~app:*', '&app:*', '+cluster|slots', '+get', '+set'];
    await Promise.all(group.nodes.map((node) => addDocumentedUser(node, ...rules)));
    const own = client({ redisOptions: { keyPrefix: 'app:', username: 'locks', password: 'secret' } });
    const backends = { fair: redisBackend(own), simple: redisSimpleBackend(own) };
    await using app = new App(undefined, { backends, defaultBackend: 'fair' });

    await app.acquire('a');
    await app.acquire('b', { mode: 'read' });
    await app.acquire('c', { mode: 'write' });
    await app.acquire('d', { permits: 2 });
    const simple = await app.acquire('e', { backend: 'simple' });

    expect((await app.list('')).map(({ key }) => key).sort()).toEqual(['a', 'b', 'c', 'd']);
    expect(await app.list('', { backend: 'simple' })).toMatchObject([{ key: 'e' }]);
    expect(await app.canTake('e', { backend: 'simple' })).toBe(false);
    await simple.release();
    assertRising([simple.token, (await app.acquire('e', { backend: 'simple' })).token]);
  });

  it('logs in to every node as its startup URL says', async () => {
    await Promise.all(
      group.nodes.map((node) => command(node, 'ACL', 'SETUSER', 'url', 'on', '>p@ss', '~*', '&*', '+@all')),
    );
    const url = group.nodes[0].url.replace('//', '//url:p%40ss@');
    await using app = await fair(new Cluster([url], { lazyConnect: true }), {}, { prefix: uniqueName() });
    expect(await app.canTake('k')).toBe(true);
    for (const node of await group.primaries())
      expect(await command(node, 'CLIENT', 'LIST')).toMatch(/ sub=1 .*user=url/);
  });

  it('calls a busy key busy while another primary cannot be reached', async () => {
    const [prefix, store] = [uniqueName(), runningCluster(group)];
    const { spec, proxies } = await store.route!(store.spec(prefix));
    await using _proxies = {
      [Symbol.asyncDispose]: async () => void (await Promise.all(proxies.map((one) => one.stop()))),
    };
    await using holder = await appOn(store, prefix);
    await using app = await connected((await buildBackend(spec)).backend);
    await holder.acquire('k');
    const own = await group.primaryOf(redisKey('k', prefix));
    proxies[group.nodes.indexOf((await group.primaries()).find((node) => node !== own)!)].cut();

    await expect(app.ping()).rejects.toMatchObject({ code: 'LOCK_BACKEND' });
    await until(() => app.warnings.length > 0);
    expect(await app.tryAcquire('k', { wait: 1_500 })).toBeUndefined();
  });

  it('fails at once on a wrong password', async () => {
    await using app = new App(redisBackend(client({ redisOptions: { username: 'nobody', password: 'hunter2' } })));
    await expect(app.acquire('k', { wait: Infinity })).rejects.toThrow('WRONGPASS');
  });

  it('asks for a Cluster client when it is given the URL of one node', async () => {
    await using app = new App(redisBackend(group.nodes[0]!.url));
    await expect(app.acquire('k', { wait: Infinity })).rejects.toThrow('needs an ioredis Cluster');
  });

  it('computes slots as the server does', async () => {
    for (const key of ['a', '{a}b', '{}a', 'a{', '{{a}}', 'a{b}{c}', 'ключ{é}', '🔒', Buffer.from([97, 255])]) {
      expect(slotOf(key)).toBe(await command(group.nodes[0]!, 'CLUSTER', 'KEYSLOT', key as string));
    }
  });
});

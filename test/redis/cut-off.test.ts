import { describe, expect, it } from 'vitest';
import { type RedisCluster, startRedisCluster } from '../../scripts/servers/redis-cluster.js';
import { type RedisSentinel, startRedisSentinel, startSentinel } from '../../scripts/servers/redis-sentinel.js';
import { buildBackend } from '../conformance/backend-spec.js';
import type { RunningStore } from '../conformance/store.js';
import { addressOf, lacks, LOOPBACK, type ManagedServer, until } from '../support/index.js';
import { command, connected, fair, LEASE_MS, redisKey, sleep } from './helpers.js';
import { runningCluster, runningSentinel } from './stores.js';

interface SetUp extends AsyncDisposable {
  group: RedisSentinel | RedisCluster;
  store: RunningStore;
  primary: ManagedServer;
  replica: ManagedServer;
}

async function startSetUp(name: string): Promise<SetUp> {
  if (name === 'Sentinel') {
    const group = await startRedisSentinel({ canCutOff: true });
    const [primary, replica] = [await group.primary(), await group.replica()];
    return { group, store: runningSentinel(group), primary, replica, [Symbol.asyncDispose]: () => group.stop() };
  }
  const group = await startRedisCluster({ canCutOff: true });
  const primary = await group.primaryOf(redisKey('k', 'p:'));
  // It then goes on serving when it is cut off, as one in a large Cluster does for some seconds.
  await command(primary, 'CONFIG', 'SET', 'cluster-node-timeout', 60_000);
  const replica = await group.replicaOf(primary);
  return { group, store: runningCluster(group), primary, replica, [Symbol.asyncDispose]: () => group.stop() };
}

describe.skipIf(lacks('redis-server')).concurrent('A primary', { timeout: 90_000 }, () => {
  it.for(['Sentinel', 'Cluster'])('renews without its replica, but not once it is cut off (%s)', async (name, test) => {
    await using setUp = await startSetUp(name);
    const { group, store, primary, replica } = setUp;
    const { spec, proxies } = await store.route!(store.spec('p:'));
    test.onTestFinished(async () => void (await Promise.all(proxies.map((proxy) => proxy.stop()))));
    await using holder = await connected((await buildBackend(spec)).backend);
    const held = await holder.acquire('k');

    replica.pause();
    await sleep(1.2 * LEASE_MS);
    held.assertHeld();
    await group.heal();

    for (const proxy of proxies) if (addressOf(proxy.target).port !== primary.port) proxy.silence();
    held.assertHeld();
    await group.cutOff(primary);
    await using rival = await connected((await buildBackend(store.spec('p:'))).backend);
    await rival.acquire('k', { wait: 4 * LEASE_MS });
    expect(() => held.assertHeld()).toThrow('Lost the lock');
  });

  it('that was replaced is not used on the word of one sentinel', async () => {
    await using group = await startRedisSentinel({ canCutOff: true });
    const old = await group.primary();
    await group.cutOff(old);
    await using stale = await startSentinel(group.name, old);
    const sentinels = [{ host: LOOPBACK, port: stale.port }, ...group.options.sentinels.slice(1)];
    await using app = await fair({ name: group.name, sentinels });

    await app.acquire('k', { wait: 4 * LEASE_MS });

    expect(await command(old, 'EXISTS', redisKey('k'))).toBe(0);
    await until(async () => await command(await group.primary(), 'EXISTS', redisKey('k')));
  });
});

import { redisBackend } from 'nestjs-distributed-lock/redis';
import { describe, expect, it } from 'vitest';
import { type RedisCluster, startRedisCluster } from '../../scripts/servers/redis-cluster.js';
import {
  shutPeersOut,
  admitPeers,
  type RedisSentinel,
  startRedisSentinel,
  startSentinel,
} from '../../scripts/servers/redis-sentinel.js';
import { buildBackend } from '../conformance/backend-spec.js';
import type { RunningStore } from '../conformance/store.js';
import { addressOf, lacks, LOOPBACK, type ManagedServer, until } from '../support/index.js';
import { App, command, connected, fair, LEASE_MS, redisKey, sleep } from './helpers.js';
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

  const REFUSED = { code: 'LOCK_BACKEND', message: expect.stringContaining('may have been replaced') };

  it('that the sentinels miss is not used, long before they call it down', async () => {
    await using group = await startRedisSentinel({ canCutOff: true, downAfterMs: 120_000 });
    const primary = await group.primary();
    await using app = await fair(group.options);
    await app.acquire('warm');
    await shutPeersOut(primary);

    // The wait outlasts the pause for a replica that has left.
    await expect(app.acquire('k', { wait: 3 * LEASE_MS })).rejects.toMatchObject({ code: 'LOCK_BACKEND' });
    await admitPeers(primary);
    await app.acquire('k', { wait: 30_000 });
  });

  it('that has no replica and answers is not used while one sentinel is replacing it', async () => {
    await using group = await startRedisSentinel({ canCutOff: true, downAfterMs: 120_000 });
    const [primary, replica, leader] = [await group.primary(), await group.replica(), group.sentinels[2]!];
    // The replica cannot come back, and cannot be promoted, so the fail-over stays under way.
    await command(replica, 'CONFIG', 'SET', 'masteruser', 'nobody');
    await command(replica, 'ACL', 'SETUSER', 'peer', '-replicaof', '-slaveof');
    await command(primary, 'CLIENT', 'KILL', 'TYPE', 'replica');
    await command(leader, 'SENTINEL', 'set', group.name, 'failover-timeout', 120_000);
    await until(() => command(leader, 'SENTINEL', 'failover', group.name));
    for (const sentinel of group.sentinels)
      await command(sentinel, 'ACL', 'SETUSER', 'app', 'on', '>pw', '&*', '+@all');
    // Alone in the list, or on a busy machine it might answer too long after the others.
    const sentinels = group.options.sentinels.slice(2);
    const login = { sentinelUsername: 'app', sentinelPassword: 'pw', db: 1, replyMapping: 'resp3' } as const;
    await using app = new App(redisBackend({ name: group.name, sentinels, ...login }));

    await expect(app.acquire('k', { wait: LEASE_MS })).rejects.toMatchObject(REFUSED);
    await command(leader, 'SENTINEL', 'reset', group.name);
    await app.acquire('k', { wait: 30_000 });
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

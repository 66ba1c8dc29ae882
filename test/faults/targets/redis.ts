import { Layout } from '../../../lib/backends/redis/layout.js';
import type { RunningStore } from '../../conformance/store.js';
import { runningCluster, runningSentinel } from '../../redis/stores.js';
import { addressOf, type ManagedServer, startRedis } from '../../support/index.js';
import { type RedisCluster, startRedisCluster } from '../../../scripts/servers/redis-cluster.js';
import { command, type RedisSentinel, startRedisSentinel } from '../../../scripts/servers/redis-sentinel.js';
import {
  type Blow,
  freeze,
  NAMESPACE,
  restart,
  type RunningTarget,
  singleServer,
  slowDown,
  type Target,
} from './target.js';

/** Every key but the meta hashes, of which there is a fixed number, and the records, which last until they expire. */
async function keysOn(servers: ManagedServer[]): Promise<string[]> {
  const keys: string[] = (await Promise.all(servers.map((server) => command(server, 'KEYS', '*')))).flat();
  return keys.filter((key) => !/\{\d+\}(meta$|expiry$|r:)/.test(key));
}

export const redis: Target = {
  title: 'Redis',
  needs: ['redis-server'],
  data: 'postgres',
  async start() {
    const server = await startRedis();
    const target = singleServer(server, { driver: 'redis', address: server.url, namespace: NAMESPACE }, () =>
      keysOn([server]),
    );
    const restartEmpty = (blow: Blow) => restart(server, blow, { forgets: true });
    return { ...target, faults: { ...target.faults, restart: restartEmpty, 'unseen restart': restartEmpty } };
  },
};

function replicated(
  group: RedisSentinel | RedisCluster,
  store: RunningStore,
  serversOf: (key: string) => Promise<{ primary: ManagedServer; replica: ManagedServer }>,
): RunningTarget {
  const spec = store.spec(NAMESPACE);
  const failOver = (how: 'kill' | 'manual') => async (blow: Blow) =>
    void (await group.failOver(how, (await serversOf(blow.key)).primary));
  const hit = (role: 'primary' | 'replica', fault: typeof restart) => async (blow: Blow) => {
    // Only a primary's loss of data is an excuse.
    await fault((await serversOf(blow.key))[role], blow, { forgets: role === 'primary' });
    await group.heal();
  };
  return {
    spec,
    route: () => store.route!(spec),
    faults: {
      'fail-over': failOver('kill'),
      'planned fail-over': failOver('manual'),
      restart: hit('primary', restart),
      'store freeze': hit('primary', freeze),
      'slow store': slowDown,
      'replica down': hit('replica', restart),
      async 'cut-off primary'({ key, proxies }) {
        const { primary } = await serversOf(key);
        for (const proxy of proxies) if (addressOf(proxy.target).port !== primary.port) proxy.silence();
        await group.cutOff(primary);
      },
    },
    mend: () => group.heal(),
    entries: () => keysOn(group.nodes),
    [Symbol.asyncDispose]: () => group.stop(),
  };
}

export const sentinel: Target = {
  title: 'Redis Sentinel',
  needs: ['redis-server'],
  data: 'postgres',
  notForReleased: ['cut-off primary'],
  async start() {
    const group = await startRedisSentinel({ canCutOff: true });
    return replicated(group, runningSentinel(group), async () => ({
      primary: await group.primary(),
      replica: await group.replica(),
    }));
  },
};

export const cluster: Target = {
  title: 'Redis Cluster',
  needs: ['redis-server'],
  data: 'mysql',
  notForReleased: ['cut-off primary'],
  async start() {
    const group = await startRedisCluster({ canCutOff: true });
    return replicated(group, runningCluster(group), async (key) => {
      const primary = await group.primaryOf(new Layout(NAMESPACE).queueKey({ kind: 'lock', key }));
      return { primary, replica: await group.replicaOf(primary) };
    });
  },
};

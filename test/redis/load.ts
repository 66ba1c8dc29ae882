// What large cases cost a Redis: node --import tsx test/redis/load.ts [scale] [--released]
// Scale 1 is 100 instances with 200 waiters each. load.test.ts runs a small version.
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Logger } from '@nestjs/common';
import { Redis } from 'ioredis';
import * as main from 'nestjs-distributed-lock';
import * as redis from 'nestjs-distributed-lock/redis';
import { startProxy, startRedis, tempDir, until } from '../support/index.js';
import { buildReleased } from '../support/released.js';

const current = { ...main, ...redis };
const LEASE_MS = 10_000;
const times = <T>(count: number, make: (index: number) => T) =>
  Array.from({ length: count }, (_, index) => make(index));

/** A server, with ways to start instances on it and to measure what it does. */
export async function startRig(library = current) {
  Logger.overrideLogger(false);
  const server = await startRedis();
  const admin = new Redis(server.url).on('error', () => {});
  const services: main.LockService[] = [];
  const stop = new AbortController();
  return {
    server,
    admin,
    start(url = server.url, lease = LEASE_MS) {
      const options = { lease, wait: Infinity, shutdownTimeout: 0, longHold: Infinity, batchWindow: 0 };
      const locks = new library.LockService({ backend: library.redisBackend(url), ...options });
      services.push(locks);
      return locks;
    },
    /** Has `count` callers of each instance wait for the one permit of `crowded`, which somebody else holds. */
    async crowd(instances: main.LockService[], count: number) {
      const key = (await admin.keys('*s:crowded'))[0];
      for (const locks of instances) {
        const before = await admin.hlen(key);
        void times(count, () => locks.acquire('crowded', { permits: 1, signal: stop.signal }).catch(() => {}));
        await until(async () => (await admin.hlen(key)) >= before + 3 * count, { intervalMs: 2 });
      }
      return key;
    },
    /** `commands` counts those inside scripts too. */
    async measure(work: () => Promise<unknown>) {
      await admin.config('RESETSTAT');
      await admin.slowlog('RESET');
      await work();
      const info = await admin.info('all');
      const read = (pattern: string) => Number(new RegExp(`^${pattern}(\\d+)`, 'm').exec(info)?.[1] ?? 0);
      const slowest = ((await admin.slowlog('GET', 128)) as number[][]).map((entry) => entry[2]);
      return {
        scripts: read('cmdstat_eval:calls=') + read('cmdstat_evalsha:calls='),
        commands: read('total_commands_processed:'),
        bytes: read('total_net_input_bytes:') + read('total_net_output_bytes:'),
        connections: read('total_connections_received:'),
        scriptMs: Math.round((read('cmdstat_eval:.*?usec=') + read('cmdstat_evalsha:.*?usec=')) / 1000),
        longestMs: Math.round(Math.max(0, ...slowest) / 1000),
      };
    },
    async [Symbol.asyncDispose]() {
      // First, so that nobody has to leave the queue one by one.
      admin.disconnect();
      await server.stop();
      stop.abort();
      await Promise.all(services.map((locks) => locks.close()));
    },
  };
}

type Rig = Awaited<ReturnType<typeof startRig>>;

/** Every connection is dropped once, while each instance has an unrelated lock and its waiters. */
export async function dropConnections(rig: Rig, instanceCount: number, waiters: number, watchMs: number) {
  const instances = times(instanceCount, () => rig.start());
  const unrelated = await Promise.all(instances.map((locks, index) => locks.acquire(`unrelated:${index}`)));
  await instances[0].acquire('crowded', { permits: 1 });
  await rig.crowd(instances, waiters);
  const cost = await rig.measure(async () => {
    await Promise.all(['normal', 'pubsub'].map((type) => rig.admin.call('CLIENT', 'KILL', 'TYPE', type)));
    await Promise.all([sleep(watchMs), ...instances.map((locks) => locks.inspect('other').catch(() => {}))]);
  });
  return { ...cost, lost: unrelated.filter(({ signal }) => signal.aborted).length };
}

/** One more instance queues in the middle of a crowd, and dies. */
export async function loseInstance(rig: Rig, instanceCount: number, waiters: number, lease = LEASE_MS) {
  await using proxy = await startProxy(rig.server.url);
  const instances = times(instanceCount, () => rig.start());
  await instances[0].acquire('crowded', { permits: 1 });
  const key = await rig.crowd(instances.toSpliced(instanceCount / 2, 0, rig.start(proxy.url, lease)), waiters);
  const before = await rig.admin.hlen(key);
  proxy.cut();
  // Each claim has three fields, and its owner one.
  const isClean = async () => (await rig.admin.hlen(key)) === before - 3 * waiters - 1;
  return await rig.measure(() => until(isClean, { timeoutMs: 60_000 }));
}

/** One instance with an unrelated lock takes many at once, and holds them for a while. */
export async function takeMany(rig: Rig, count: number, holdMs: number, permits?: number) {
  const locks = rig.start();
  const unrelated = await locks.acquire('unrelated');
  const cost = await rig.measure(async () => {
    await Promise.all(times(count, (index) => locks.acquire(permits ? 'pool' : `k${index}`, { permits })));
    await sleep(holdMs);
  });
  return { ...cost, lost: Number(unrelated.signal.aborted) };
}

/** What one more caller of a full semaphore costs, from its call to its timeout. */
export async function takeOneMore(rig: Rig, permits: number) {
  const [holder, locks] = [rig.start(undefined, 300_000), rig.start()];
  await Promise.all([locks.ping(), ...times(permits, () => holder.acquire('pool', { permits }))]);
  return await rig.measure(() => locks.acquire('pool', { permits, wait: 500 }).catch(() => {}));
}

async function run(scale: number, library: typeof current) {
  const cases: Record<string, (rig: Rig) => Promise<object>> = {
    [`100 instances with ${200 * scale} waiters each reconnect`]: (rig) =>
      dropConnections(rig, 100, 200 * scale, LEASE_MS),
    [`one of them dies`]: (rig) => loseInstance(rig, 100, 200 * scale),
    [`${9_900 * scale} free keys at once`]: (rig) => takeMany(rig, 9_900 * scale, LEASE_MS),
    [`${2_000 * scale} permits at once`]: (rig) => takeMany(rig, 2_000 * scale, LEASE_MS, 2_000 * scale),
    [`one more caller behind ${9_900 * scale} permits`]: (rig) => takeOneMore(rig, 9_900 * scale),
  };
  for (const [name, play] of Object.entries(cases)) {
    await using rig = await startRig(library);
    console.log(`${name}: ${JSON.stringify(await play(rig))}`);
  }
}

async function loadLibrary(): Promise<typeof current> {
  if (!process.argv.includes('--released')) return current;
  const { path } = tempDir('released');
  await buildReleased(path);
  const load = createRequire(join(path, 'package.json'));
  return { ...load('./dist/cjs/index.js'), ...load('./dist/cjs/redis.js') };
}

if (process.argv[1]?.endsWith('load.ts'))
  void loadLibrary().then((library) => run(Number(process.argv[2]) || 1, library));

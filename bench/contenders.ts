import { randomUUID } from 'node:crypto';
import { Redis } from 'ioredis';
import type * as Core from 'nestjs-distributed-lock';
import type * as RedisEntry from 'nestjs-distributed-lock/redis';
import type * as SqlEntry from 'nestjs-distributed-lock/typeorm';
import type * as ZooKeeperEntry from 'nestjs-distributed-lock/zookeeper';
import type * as TypeOrm from 'typeorm';

type Work = () => Promise<void>;

/** Runs `work` under the lock of `key`. It may give up by throwing, and the caller then asks again. */
export type WithLock = (key: string, work: Work) => Promise<unknown>;

type Factory = (address: string) => Promise<WithLock>;

/** The peers are installed only when the benchmark runs, so the little that we use of them is typed here. */
export async function load<Module>(name: string): Promise<Module> {
  const module = (await import(name)) as Module & { default?: { __esModule?: boolean } };
  return module.default?.__esModule ? (module.default as Module) : module;
}

/** The built package, as users get it, and not the sources through a transpiler. */
export const built = <Module>(entry: string): Promise<Module> => load<Module>(`../dist/cjs/${entry}.js`);

/** Our `LockService`, with default settings unless given others. */
export async function openService(address: string, options: object = {}): Promise<Core.LockService> {
  const { LockService } = await built<typeof Core>('index');
  let backend: Core.LockBackend;
  if (address.startsWith('redis:')) {
    backend = (await built<typeof RedisEntry>('redis')).redisBackend(address);
  } else if (address.startsWith('postgres:')) {
    const { DataSource } = await load<typeof TypeOrm>('typeorm');
    backend = (await built<typeof SqlEntry>('typeorm')).typeormBackend(
      new DataSource({ type: 'postgres', url: address }),
    );
  } else {
    backend = (await built<typeof ZooKeeperEntry>('zookeeper')).zookeeperBackend(address);
  }
  const locks = new LockService({ backend, ...options });
  await locks.ping();
  return locks;
}

function ours(use: (locks: Core.LockService) => WithLock, options?: object): Factory {
  return async (address) => use(await openService(address, options));
}

function redlock(settings?: object): Factory {
  return async (address) => {
    type Redlock = new (
      clients: Redis[],
      settings?: object,
    ) => { using(keys: string[], ms: number, work: Work): Promise<void> };
    const { default: Redlock } = await load<{ default: Redlock }>('redlock');
    const lock = new Redlock([new Redis(address)], settings);
    return (key, work) => lock.using([key], 10_000, work);
  };
}

function redisSemaphore(options?: object, permits?: number): Factory {
  return async (address) => {
    type Lock = new (client: Redis, key: string, ...settings: unknown[]) => { acquire: Work; release: Work };
    const { Mutex, Semaphore } = await load<{ Mutex: Lock; Semaphore: Lock }>('redis-semaphore');
    const client = new Redis(address);
    return async (key, work) => {
      const lock = permits ? new Semaphore(client, key, permits, options) : new Mutex(client, key, options);
      await lock.acquire();
      await work();
      await lock.release();
    };
  };
}

function redlockUniversal(options?: object): Factory {
  return async (address) => {
    const { createLock, IoredisAdapter } = await load<{
      createLock: (config: object) => { using(work: Work): Promise<void> };
      IoredisAdapter: new (client: Redis) => object;
    }>('redlock-universal');
    const adapter = new IoredisAdapter(new Redis(address));
    return (key, work) => createLock({ adapter, key, ...options }).using(work);
  };
}

function verrou(options?: object): Factory {
  return async (address) => {
    type LockFactory = new (
      store: object,
      options?: object,
    ) => { createLock(key: string): { run(work: Work): Promise<unknown> } };
    const { LockFactory } = await load<{ LockFactory: LockFactory }>('@verrou/core');
    const { RedisStore } = await load<{ RedisStore: new (options: object) => object }>('@verrou/core/drivers/redis');
    const factory = new LockFactory(new RedisStore({ connection: new Redis(address) }), options);
    return (key, work) => factory.createLock(key).run(work);
  };
}

/** The least that a Redis lock can do: no waiting, no renewal, no token. */
const floor =
  (enableAutoPipelining: boolean): Factory =>
  async (address) => {
    const client = new Redis(address, { enableAutoPipelining });
    const lua = "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";
    const sha = (await client.script('LOAD', lua)) as string;
    return async (key, work) => {
      const owner = randomUUID();
      if ((await client.set(key, owner, 'PX', 10_000, 'NX')) === null) throw new Error('busy');
      await work();
      await client.evalsha(sha, 1, key, owner);
    };
  };

/** The least that a fair lock can do: one token in a list, with no lease. It blocks its connection, so it has one caller. */
const fairFloor: Factory = async (address) => {
  const client = new Redis(address);
  let made: Promise<unknown> | undefined;
  const lua = "if redis.call('SET', KEYS[2], 1, 'NX') then redis.call('RPUSH', KEYS[1], 1) end";
  return async (key, work) => {
    await (made ??= client.eval(lua, 2, key, `${key}:made`));
    await client.blpop(key, 0);
    await work();
    await client.rpush(key, 1);
  };
};

const PATIENT = 1_000_000;

/** The peers that renew their lease, at their defaults and with a 1 ms retry. */
export const RENEWING_PEERS: Readonly<Record<string, Factory>> = {
  redlock: redlock(),
  'redlock, 1 ms': redlock({ retryCount: -1, retryDelay: 1, retryJitter: 0 }),
  'redis-semaphore': redisSemaphore(),
  'redis-semaphore, 1 ms': redisSemaphore({ retryInterval: 1 }),
  'redlock-universal': redlockUniversal(),
  'redlock-universal, 1 ms': redlockUniversal({ retryAttempts: PATIENT, retryDelay: 1 }),
};

export const PEERS: Readonly<Record<string, Factory>> = {
  ...RENEWING_PEERS,
  verrou: verrou(),
  'verrou, 1 ms': verrou({ retry: { delay: 1 } }),
};

export const PEER_PERMITS: Readonly<Record<string, Factory>> = {
  'redis-semaphore, 3 permits': redisSemaphore(undefined, 3),
  'redis-semaphore, 3 permits, 1 ms': redisSemaphore({ retryInterval: 1 }, 3),
};

export const OURS = 'ours';
export const OUR_PERMITS = 'ours, 3 permits';
export const OUR_READERS = 'ours, read lock';
export const FLOOR = 'bare SET NX and delete';
export const PIPELINED_FLOOR = 'the same, auto-pipelined';
export const FAIR_FLOOR = 'bare BLPOP and RPUSH';
export const UNBATCHED = 'ours, batchWindow 0';
export const NO_LOCK = 'one caller, no lock';
export const CURATOR = 'Curator';

const exclusive = (locks: Core.LockService): WithLock => locks.withLock.bind(locks);

/** Everything that a Node worker can run. */
export const CONTENDERS: Readonly<Record<string, Factory>> = {
  [OURS]: ours(exclusive),
  [UNBATCHED]: ours(exclusive, { batchWindow: 0 }),
  [OUR_READERS]: ours((locks) => locks.withReadLock.bind(locks)),
  [OUR_PERMITS]: ours((locks) => (key, work) => locks.withSemaphore(key, 3, work)),
  [FLOOR]: floor(false),
  [PIPELINED_FLOOR]: floor(true),
  [FAIR_FLOOR]: fairFloor,
  [NO_LOCK]: async () => (_key, work) => work(),
  ...PEERS,
  ...PEER_PERMITS,
};

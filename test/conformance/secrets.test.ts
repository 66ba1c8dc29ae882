import { inspect } from 'node:util';
import { Redis } from 'ioredis';
import { Redis as Redis5 } from 'ioredis5';
import { type LockBackend, LockBackendError, LockUsageError } from 'nestjs-distributed-lock';
import { redisBackend } from 'nestjs-distributed-lock/redis';
import { typeormBackend } from 'nestjs-distributed-lock/typeorm';
import { zookeeperBackend } from 'nestjs-distributed-lock/zookeeper';
import { DataSource } from 'typeorm';
import { describe, expect, it } from 'vitest';
import { Locker } from '../../lib/core/locker.js';
import { addressOf, freePort, lacks, LOOPBACK, type Need, sharedServer, uniqueName } from '../support/index.js';

const PASSWORD = 'correct-horse-battery';
const auth = { username: 'nobody', password: PASSWORD };

const nowhere = async () => `${LOOPBACK}:${await freePort()}`;
const sql = (type: 'postgres' | 'mysql', url: string) => typeormBackend(new DataSource({ type, url }));

async function withLogin(name: 'redis' | 'postgres' | 'mysql'): Promise<string> {
  return Object.assign(new URL(await sharedServer(name)), auth).href;
}

function assertHidden(...things: unknown[]): void {
  for (const thing of things) {
    expect(inspect(thing, { depth: Infinity, showHidden: true, maxStringLength: null })).not.toContain(PASSWORD);
  }
}

function thrownBy(act: () => unknown): unknown {
  try {
    act();
  } catch (error) {
    return error;
  }
  return undefined;
}

function open(backend: LockBackend) {
  const logged: string[] = [];
  const log = (message: string) => void logged.push(message);
  const locks = new Locker({ backend, wait: '1s', lease: '4s' }, { log, warn: log });
  const events: unknown[] = [];
  locks.events$.subscribe((event) => events.push(event));
  return { locks, logged, events, [Symbol.asyncDispose]: () => locks.close() };
}

const failing: [string, Need[], () => Promise<LockBackend>][] = [
  ['Redis is down', [], async () => redisBackend(`redis://:${PASSWORD}@${await nowhere()}`)],
  ['Redis refuses the URL', ['redis'], async () => redisBackend(await withLogin('redis'))],
  [
    'Redis refuses the options',
    ['redis'],
    async () => redisBackend({ ...addressOf(await sharedServer('redis')), ...auth }),
  ],
  [
    'Redis refuses ioredis 6',
    ['redis'],
    async () => redisBackend(new Redis(await withLogin('redis'), { lazyConnect: true })),
  ],
  [
    'Redis refuses ioredis 5',
    ['redis'],
    async () => redisBackend(new Redis5(await withLogin('redis'), { lazyConnect: true })),
  ],
  ['ZooKeeper is down', [], async () => zookeeperBackend(await nowhere(), { auth })],
  ['PostgreSQL is down', [], async () => sql('postgres', `postgres://me:${PASSWORD}@${await nowhere()}/db`)],
  ['PostgreSQL refuses the user', ['postgres'], async () => sql('postgres', await withLogin('postgres'))],
  ['MariaDB is down', [], async () => sql('mysql', `mysql://me:${PASSWORD}@${await nowhere()}/db`)],
  ['MariaDB refuses the user', ['mysql'], async () => sql('mysql', await withLogin('mysql'))],
];

describe.concurrent('a password shows in no error, event, log or dump', () => {
  for (const [name, needs, makeBackend] of failing) {
    it.skipIf(lacks(...needs))(`when ${name}`, async () => {
      const backend = await makeBackend();
      await using app = open(backend);
      const { locks } = app;
      const calls = [locks.acquire('k'), locks.tryAcquire('k'), locks.inspect('k'), locks.list(), locks.ping()];
      const errors = await Promise.all([...calls, locks.forceRelease('k')].map((call) => call.catch((error) => error)));

      for (const error of errors) expect(error).toBeInstanceOf(LockBackendError);
      expect(app.logged).not.toEqual([]);
      assertHidden(errors, app, backend);
    });
  }

  it.skipIf(lacks('zookeeper'))('of a held lock, or of what inspect returns', async () => {
    const backend = zookeeperBackend(await sharedServer('zookeeper'), { auth, root: `/${uniqueName()}` });
    await using app = open(backend);
    await using lock = await app.locks.acquire('k', { wait: '20s' });
    assertHidden(lock, await app.locks.inspect('k'), app, backend);
  });
});

const redisUrl = `redis://me:${PASSWORD}@${LOOPBACK}:1`;
const postgresUrl = `postgres://me:${PASSWORD}@${LOOPBACK}:1/db`;
const ioredis = new Redis(redisUrl, { lazyConnect: true });
const dataSource = new DataSource({ type: 'postgres', url: postgresUrl });
const boot = (options: unknown) => new Locker(options as never, console);

describe('a wrong setting fails the boot, says what is expected, and shows no password', () => {
  it.each<[string, () => unknown]>([
    ['a DataSource for Redis', () => redisBackend(dataSource as never)],
    ['a database URL for Redis', () => redisBackend(postgresUrl)],
    ['a broken URL for Redis', () => redisBackend(`redis://me:${PASSWORD}@[`)],
    ['nothing for Redis', () => redisBackend(undefined as never)],
    ["a URL as Redis's options", () => redisBackend(redisUrl, redisUrl as never)],
    ['an ioredis client for ZooKeeper', () => zookeeperBackend(ioredis as never)],
    ['a Redis URL for ZooKeeper', () => zookeeperBackend(redisUrl)],
    ["a login among ZooKeeper's servers", () => zookeeperBackend(`me:${PASSWORD}@${LOOPBACK}:1`)],
    ['an ioredis client for SQL', () => typeormBackend(ioredis as never)],
    ['a URL for SQL', () => typeormBackend(postgresUrl as never)],
    ['a database that is not supported', () => typeormBackend({ type: 'mongodb', password: PASSWORD } as never)],
    ['a client as the back end', () => boot({ backend: ioredis })],
    ['a URL as the back end', () => boot({ backend: redisUrl })],
    ['a URL among the back ends', () => boot({ backends: { redis: redisUrl } })],
    ['a URL as the options', () => boot(redisUrl)],
  ])('%s', (_, act) => {
    const error = thrownBy(act);
    expect(error).toBeInstanceOf(LockUsageError);
    expect(String(error)).toMatch(/Expected/);
    assertHidden(error);
  });

  it.each(['wait', 'lease', 'maxHold', 'minHold', 'batchWindow', 'shutdownTimeout'])(
    'a bad duration for %s',
    (name) => {
      for (const value of ['soon', -1, NaN]) {
        const error = thrownBy(() => boot({ backend: redisBackend(redisUrl), [name]: value }));
        expect(error).toBeInstanceOf(LockUsageError);
        expect(String(error)).toMatch(new RegExp(`"${name}".*Expected.*'30s'`));
      }
    },
  );
});

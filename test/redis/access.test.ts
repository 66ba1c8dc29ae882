import { inspect } from 'node:util';
import { createClient } from '@redis/client';
import { Redis } from 'ioredis';
import RedisMock from 'ioredis-mock';
import { Redis as Redis5 } from 'ioredis5';
import { LockBackendError, LockUsageError } from 'nestjs-distributed-lock';
import { redisBackend, redisSimpleBackend } from 'nestjs-distributed-lock/redis';
import { describe, expect, it } from 'vitest';
import { lacks, LOOPBACK, startRedis, until } from '../support/index.js';
import { startRedisSentinel } from '../../scripts/servers/redis-sentinel.js';
import { addDocumentedUser, App, command, connected, fair, LEASE_MS, sleep } from './helpers.js';

const BACKENDS = [
  { name: 'fair', make: redisBackend },
  { name: 'simple', make: redisSimpleBackend },
];

const everythingIn = (value: unknown) => inspect(value, { depth: Infinity, showHidden: true });

describe.each(BACKENDS)('The $name Redis back end at boot', ({ make }) => {
  it.each([
    [undefined, 'undefined'],
    ['', '""'],
    [6379, '6379'],
    ['localhost:6379', 'not a Redis URL'],
    ['postgres://user:hunter2@127.0.0.1/db', 'not a Redis URL'],
    ['redis://:hunter2#@127.0.0.1', 'not a Redis URL'],
    ['redis://:hunter2@127.0.0.1/first', 'a database'],
    [{ url: 'redis://:hunter2@127.0.0.1' }, 'an object'],
    [{ type: 'postgres', host: LOOPBACK, password: 'hunter2' }, 'an object'],
    [{ host: LOOPBACK, port: 'soon', password: 'hunter2' }, 'a port'],
    [{ host: LOOPBACK, port: NaN }, 'a port'],
    [{ sentinels: [], name: 'a' }, 'at least one sentinel'],
    [{ sentinels: [{ host: LOOPBACK, port: 1 }] }, 'name of master'],
    [{ host: undefined, port: 6379, password: 'hunter2' }, '"host" that is undefined'],
    [{ host: ' ', port: 6379 }, '"host" that is " "'],
    [{ host: 'redis://:hunter2@127.0.0.1' }, 'a scheme or a port'],
    [{ host: '127.0.0.1:6379' }, 'a scheme or a port'],
    [{ host: LOOPBACK, port: 1, prefix: 'shop:' }, 'second argument'],
    ['redis://127.0.0.1:1?replicaAcks=0', 'second argument'],
    [{ host: LOOPBACK, port: 1, database: 2 }, 'Use "db"'],
    [{ sentinels: '127.0.0.1:1, 127.0.0.1:2', name: 'a' }, 'not a list'],
    [Promise.resolve(), 'an instance of Promise'],
    [
      new (class RedisClient {
        duplicate() {}
      })(),
      'an instance of RedisClient',
    ],
  ])('refuses the source %j', (source, named) => {
    let error: any;
    try {
      make(source as never);
    } catch (thrown) {
      error = thrown;
    }
    expect(error).toBeInstanceOf(LockUsageError);
    expect(error.message).toContain(named);
    expect(everythingIn(error)).not.toContain('hunter2');
  });

  it('says what to pass in place of a node-redis client or ioredis-mock', () => {
    expect(() => make(createClient() as never)).toThrow("a node-redis client. Pass that client's URL");
    expect(() => make(new RedisMock())).toThrow('use memoryBackend()');
  });

  it.each([
    [{ prefx: 'a' }, 'no option "prefx"'],
    [{ prefix: 7 }, 'is not a string'],
    [{ prefix: 'a'.repeat(257) }, 'longer than 256'],
    [{ replicaAcks: -1 }, '"replicaAcks"'],
    [{ replicaAcks: 'all' }, '"replicaAcks"'],
    ['locks:', 'Expected an object'],
  ])('refuses the options %j', (options, named) => {
    expect(() => make('redis://127.0.0.1:1', options as never)).toThrow(named);
  });
});

it('refuses a prefix with an empty hash tag', () => {
  expect(() => redisBackend('redis://127.0.0.1:1', { prefix: 'a{}' })).toThrow('empty hash tag');
});

describe.skipIf(lacks('redis-server')).concurrent.each(BACKENDS)('Access by the $name Redis back end', ({ make }) => {
  it('takes settings as the environment gives them', async () => {
    await using server = await startRedis();
    await using a = await connected(make({ host: ` ${LOOPBACK} `, port: ` ${server.port}`, db: '3' } as never));
    await using b = await connected(make(` ${server.url}/3\n`));
    await using elsewhere = await connected(make(server.url));
    await a.acquire('k');
    expect([await b.canTake('k'), await elsewhere.canTake('k')]).toEqual([false, true]);
  });

  it("copies a client's odd settings safely, and leaves the client alone", async () => {
    await using server = await startRedis();
    const odd = { stringNumbers: true, enableAutoPipelining: true, commandTimeout: 1, replyMapping: 'resp3' } as const;
    const client = new Redis(server.url, { ...odd, lazyConnect: true });
    await using app = await connected(make(client));
    const lock = await app.acquire('k');
    await sleep(LEASE_MS);
    lock.assertHeld();
    await app.close();
    expect(client.status).toBe('wait');
    await until(async () => /connected_clients:1\b/.test(await command(server, 'INFO', 'clients')));
  });

  it('logs in with a password that needs escaping, and never shows it', async () => {
    await using server = await startRedis({ args: ['--requirepass', 'hunter2@/#'] });
    await using app = await connected(make(server.url.replace('//', '//:hunter2%40%2F%23@')));
    const lock = await app.acquire('k');
    expect(everythingIn([app, lock, await app.inspect('k')])).not.toContain('hunter2');
  });

  it.each([
    { login: ':hunter2@', Client: Redis, answer: 'WRONGPASS' },
    { login: 'nobody:hunter2@', Client: Redis, answer: 'WRONGPASS' },
    { login: ':hunter2@', Client: Redis5, answer: 'WRONGPASS' },
    { login: '', Client: Redis, answer: 'NOAUTH' },
    { login: '', Client: Redis5, answer: 'NOAUTH' },
  ])(
    'fails at once with the login "$login", logs a refusal, and never shows it (%#)',
    async ({ login, Client, answer }) => {
      await using server = await startRedis({ args: ['--requirepass', 'right'] });
      const client = new (Client as typeof Redis)(server.url.replace('//', `//${login}`), { lazyConnect: true });
      await using app = new App(make(client), { wait: Infinity });
      for (const call of [() => app.acquire('k'), () => app.acquire('k'), () => app.inspect('k'), () => app.list('')]) {
        const error = await call().catch((thrown) => thrown);
        expect(error).toBeInstanceOf(LockBackendError);
        expect(error.message).toContain(answer);
        expect(everythingIn([error, app.warnings])).not.toContain('hunter2');
      }
      expect(app.warnings).toEqual([expect.stringMatching(`refuses requests \\(.*${answer}`)]);
    },
  );

  it.each(['+info', '-info'])('does everything as the user that the manual lists (%s)', async (info) => {
    // As on Redis 6.2, where a new user has every channel.
    await using server = await startRedis({ args: ['--acl-pubsub-default', 'allchannels'] });
    const url = await addDocumentedUser(server, info, ...(make === redisBackend ? [] : ['+get', '+set']));
    await using a = await connected(make(url));
    await using b = await connected(make(url));
    const [alone, contended] = [await a.acquire('alone'), await a.acquire('k')];
    const waiter = await b.queue('k');
    await sleep(LEASE_MS);
    expect(await b.list('')).toHaveLength(2);
    await b.forceRelease('k');
    await (await waiter.outcome()).release();
    await until(() => contended.signal.aborted);
    alone.assertHeld();
    const { records } = a.storeOf();
    const stopWatching = records?.watch('r', () => {});
    await records?.write('r', undefined, { value: 'v', ttlMs: 1 });
    stopWatching?.();
    await until(async () => (await a.list('')) && (await command(server, 'KEYS', '*r:r')).length === 0);
    expect(await command(server, 'PUBSUB', 'CHANNELS', '*r:r')).toEqual([]);

    const denied = (await command(server, 'ACL', 'LOG')).map((entry: string[]) => entry[entry.indexOf('object') + 1]);
    // ioredis names itself with CLIENT SETINFO, and ignores a refusal.
    expect(denied.filter((name: string) => !name.startsWith('client'))).toEqual(info === '-info' ? ['info'] : []);
  });

  it.each([['-time'], ['-eval'], ['resetkeys'], ['-hset']])('fails at once for a user with %s', async (rule) => {
    await using server = await startRedis();
    await using app = new App(make(await addDocumentedUser(server, '+get', '+set', rule)));
    await expect(app.acquire('k', { wait: Infinity })).rejects.toThrow(LockBackendError);
    await expect(app.ping()).rejects.toThrow(LockBackendError);
  });
});

describe.skipIf(lacks('redis-server')).concurrent('The fair Redis back end', () => {
  it('says what to do for a user who may run neither INFO nor WAIT', async () => {
    await using server = await startRedis();
    const url = await addDocumentedUser(server, '-info', '-wait');
    await using app = new App(redisBackend(url));
    await expect(app.acquire('k', { wait: Infinity })).rejects.toThrow('set replicaAcks: 0');
    await using advised = await fair(url, {}, { replicaAcks: 0 });
    expect(await advised.canTake('k')).toBe(true);
  });

  it('fails at once for a user who may not publish, and so could not hand a lock on', async () => {
    await using server = await startRedis();
    await using app = new App(redisBackend(await addDocumentedUser(server, '-publish')));
    await expect(app.acquire('k', { wait: Infinity })).rejects.toThrow('Allow +publish');
    await addDocumentedUser(server);
    await app.untilConnected();
    await addDocumentedUser(server, '-publish');
    await expect(app.ping()).rejects.toThrow('Allow +publish');
  });

  it('logs in to sentinels, and fails at once on a wrong password for them', async () => {
    await using group = await startRedisSentinel({ downAfterMs: 60_000 });
    await Promise.all(
      group.sentinels.map((one) => command(one, 'ACL', 'SETUSER', 'app', 'on', '>right', '+@all', '&*')),
    );
    const options = { ...group.options, sentinelUsername: 'app' };
    await using right = await fair({ ...options, sentinelPassword: 'right' });
    await using wrong = new App(redisBackend({ ...options, sentinelPassword: 'hunter2' }));

    const error = await wrong.acquire('k', { wait: Infinity }).catch((thrown) => thrown);

    expect(error.message).toContain('WRONGPASS');
    expect(everythingIn([error, wrong])).not.toContain('hunter2');
    expect(await right.canTake('k')).toBe(true);
  });
});

import { existsSync } from 'node:fs';
import { Redis } from 'ioredis';
import zookeeper from 'node-zookeeper-client';
import { DataSource } from 'typeorm';
import { describe, expect, it } from 'vitest';
import { freshDatabase, isListening, lacks, sharedServer, startServer } from './index.js';
import { startMariaDb, startPostgres, startRedis, startZooKeeper } from './index.js';

async function query(type: 'postgres' | 'mysql', url: string, statement: string) {
  const source = await new DataSource({ type, url }).initialize();
  return await source.query<unknown>(statement).finally(() => source.destroy());
}

async function onRedis<T>(url: string, work: (client: Redis) => Promise<T>) {
  const client = new Redis(url);
  return await work(client).finally(() => client.disconnect());
}

function onZooKeeper(url: string, work: (client: zookeeper.Client, done: (result: boolean) => void) => void) {
  const client = zookeeper.createClient(url);
  client.connect();
  return new Promise<boolean>((resolve) => work(client, resolve)).finally(() => client.close());
}

const sql = (type: 'postgres' | 'mysql') => ({
  write: (url: string) => query(type, url, 'CREATE TABLE mark (id int)'),
  isWritten: async (url: string) =>
    ((await query(type, url, "SELECT 1 FROM information_schema.tables WHERE table_name = 'mark'")) as []).length > 0,
});

const kinds = [
  {
    need: 'redis-server',
    start: () => startRedis({ args: ['--appendonly', 'yes'] }),
    write: (url: string) => onRedis(url, (client) => client.set('mark', 1)),
    isWritten: (url: string) => onRedis(url, async (client) => (await client.exists('mark')) === 1),
  },
  {
    need: 'zookeeper-server',
    start: startZooKeeper,
    write: (url: string) => onZooKeeper(url, (client, done) => client.create('/mark', (error) => done(!error))),
    isWritten: (url: string) => onZooKeeper(url, (client, done) => client.exists('/mark', (_, stat) => done(!!stat))),
  },
  { need: 'postgres-server', start: startPostgres, ...sql('postgres') },
  { need: 'mariadb-server', start: startMariaDb, ...sql('mysql') },
] as const;

describe.concurrent('test servers', () => {
  for (const { need, start, write, isWritten } of kinds) {
    it.skipIf(lacks(need))(`${need} comes back from kill -9 with or without its data`, async () => {
      await using server = await start();
      await write(server.url);

      await server.restart();
      expect(await isWritten(server.url)).toBe(true);
      await server.restart({ keepData: false });
      expect(await isWritten(server.url)).toBe(false);

      server.pause();
      await server.stop();
      expect(await isListening(server.port)).toBe(false);
      expect(existsSync(server.dir)).toBe(false);
    });
  }

  it('shows the log of a server that does not start', async () => {
    const starting = startServer({ name: 'broken', url: () => '', command: () => ['sh', '-c', 'echo bad setting'] });
    await expect(starting).rejects.toThrow(/broken did not start.*bad setting/s);
  });

  it.skipIf(lacks('postgres'))('shares one server, with a database for each who asks', async () => {
    const [first, second] = await Promise.all([freshDatabase('postgres'), freshDatabase('postgres')]);
    await sql('postgres').write(first);

    expect(await sql('postgres').isWritten(second)).toBe(false);
    expect(new URL(first).host).toBe(new URL(await sharedServer('postgres')).host);
  });
});

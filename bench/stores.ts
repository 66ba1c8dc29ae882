import { Redis } from 'ioredis';
import { DataSource } from 'typeorm';
import { ask, startPostgres, startProxy, startRedis, startZooKeeper } from '../test/support/index.js';

/** A server that the benchmark started. */
export interface Store {
  readonly address: string;
  readonly version: string;
  /** Commands run so far, those inside scripts and functions too. */
  commands(): Promise<number>;
  /** The counter that the sections of a run kept in the store. */
  counter?(key: string): Promise<number>;
  stop(): Promise<void>;
}

async function redis(): Promise<Store> {
  const server = await startRedis();
  const client = new Redis(server.url);
  return {
    address: server.url,
    version: `Redis ${/redis_version:(\S+)/.exec(await client.info('server'))?.[1]}`,
    commands: async () => Number(/total_commands_processed:(\d+)/.exec(await client.info('stats'))?.[1]),
    counter: async (key) => parseInt((await client.get(`counter:${key}`)) ?? '0'),
    async stop() {
      client.disconnect();
      await server.stop();
    },
  };
}

async function zookeeper(): Promise<Store> {
  // The tests' server skips the optimising compiler to start quickly.
  const server = await startZooKeeper({ jvmArgs: ['-XX:TieredStopAtLevel=4'] });
  const stat = async (pattern: RegExp): Promise<string | undefined> =>
    pattern.exec(await ask(server.port, 'srvr'))?.[1];
  return {
    address: server.url,
    version: `ZooKeeper ${await stat(/version: ([\d.]+)/)}`,
    commands: async () => Number(await stat(/Received: (\d+)/)),
    stop: () => server.stop(),
  };
}

async function postgres(): Promise<Store> {
  const settings = { shared_preload_libraries: 'pg_stat_statements', 'pg_stat_statements.track': 'all' };
  const server = await startPostgres({ settings });
  const database = await new DataSource({ type: 'postgres', url: server.url }).initialize();
  const value = async (sql: string): Promise<string> =>
    Object.values((await database.query<object[]>(sql))[0] ?? {}).join();
  await database.query('CREATE EXTENSION pg_stat_statements');
  return {
    address: server.url,
    version: `PostgreSQL ${parseFloat(await value('SHOW server_version'))}`,
    commands: async () => Number(await value('SELECT sum(calls) FROM pg_stat_statements')),
    async stop() {
      await database.destroy();
      await server.stop();
    },
  };
}

/** The same store, behind a proxy that holds everything up. */
const delayed = (start: () => Promise<Store>, oneWayMs: number) => async (): Promise<Store> => {
  const store = await start();
  const proxy = await startProxy(store.address);
  proxy.delay(oneWayMs);
  return { ...store, address: proxy.url, stop: () => proxy.stop().then(() => store.stop()) };
};

export const START_STORE = {
  redis,
  zookeeper,
  postgres,
  'redis over a slow link': delayed(redis, 1),
  'distant redis': delayed(redis, 40),
  'distant zookeeper': delayed(zookeeper, 40),
  'distant postgres': delayed(postgres, 40),
};

export type StoreName = keyof typeof START_STORE;

import { Redis } from 'ioredis';
import { sharedServer } from '../../support/index.js';
import { type RunningStore, type Store, SERVER_ABILITIES } from '../store.js';

/** The keys of one server that have the name space in their name. */
export function keysIn(client: Redis, namespace: string): Promise<Buffer[]> {
  return client.keysBuffer(`*${namespace}*`);
}

/** A single Redis at `address`, reached through the given driver. */
export function runningRedis(address: string, driver = 'redis'): RunningStore {
  const client = new Redis(address);
  return {
    spec: (namespace) => ({ driver, address, namespace }),
    countEntries: async (namespace) => (await keysIn(client, namespace)).length,
    wipe: async (namespace) => void (await client.del(await keysIn(client, namespace))),
    stop: async () => client.disconnect(),
  };
}

export const abilities = SERVER_ABILITIES;

export const redis: Store = {
  name: 'Redis with ioredis 6',
  needs: ['redis'],
  abilities,
  start: async () => runningRedis(await sharedServer('redis')),
};

export const redisWithIoredis5: Store = {
  name: "Redis with the application's ioredis 5",
  needs: ['redis'],
  abilities,
  start: async () => runningRedis(await sharedServer('redis'), 'ioredis5'),
};

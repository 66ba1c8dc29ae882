import type { Redis } from 'ioredis';
import { type ConnectionSettings, RedisConnection, SINGLE_USE } from './connection.js';
import type { Voter } from './primary-check.js';

/**
 * One voter for each sentinel that `base` lists. It connects through that sentinel alone and looks where it lands, so
 * that ioredis applies the sentinels' credentials, TLS and `natMap`.
 */
export function sentinelVoters(base: Redis, address: string, settings: ConnectionSettings): Voter[] {
  const limits = { connectTimeout: 2 * settings.silenceMs, sentinelCommandTimeout: 2 * settings.silenceMs };
  return (base.options.sentinels ?? []).map((sentinel) => async (signal) => {
    const client = base.duplicate({ ...SINGLE_USE, ...limits, sentinels: [sentinel], updateSentinels: false });
    const connection: RedisConnection = new RedisConnection(client, settings, () => connection.close());
    signal.addEventListener('abort', () => connection.close());
    await connection.connect();
    return connection.address === address;
  });
}

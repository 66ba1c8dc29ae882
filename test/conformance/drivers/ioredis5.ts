import assert from 'node:assert/strict';
import { Redis } from 'ioredis5';
import { redisBackend } from 'nestjs-distributed-lock/redis';
import type { BackendSpec, BuiltBackend } from '../backend-spec.js';

/** The application's own client, with the defaults of ioredis 5: an offline queue, and resending. */
export function build({ address, namespace }: BackendSpec): BuiltBackend {
  const client = new Redis(address).on('error', () => {});
  return {
    backend: redisBackend(client, { prefix: namespace }),
    close() {
      assert.notEqual(client.status, 'end', 'The back end closed a client that it did not open.');
      client.disconnect();
    },
  };
}

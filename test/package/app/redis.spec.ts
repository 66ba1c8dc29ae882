import { it } from '@jest/globals';
import { Redis } from 'ioredis';
import { redisBackend } from 'nestjs-distributed-lock/redis';
import { expectNoOverselling } from './shop.js';

const { STORE_URL: url = '', NAMESPACE: prefix } = process.env;

it('locks on Redis, from a URL', () => expectNoOverselling(() => redisBackend(url, { prefix })));

it("locks on Redis, through the application's client", async () => {
  const client = new Redis(url);
  await expectNoOverselling(() => redisBackend(client, { prefix })).finally(() => client.disconnect());
});

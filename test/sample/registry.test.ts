import { isDeepStrictEqual } from 'node:util';
import { expect, it } from 'vitest';
import { call } from '../../sample-app/demo/http.js';
import { lacks, startProxy, startZooKeeper, tempDir, until } from '../support/index.js';
import { startSample } from './support.js';

it.skipIf(lacks('zookeeper-server'))(
  'the registry follows instances that start, are cut off, come back, crash and stop',
  { timeout: 120_000 },
  async () => {
    using data = tempDir();
    await using zookeeper = await startZooKeeper();
    await using link = await startProxy(zookeeper.url);
    const start = (servers: string, lease: string) =>
      startSample({ DATA_DIR: data.path, ZOOKEEPER_SERVERS: servers, LOCK_LEASE: lease });
    link.cut();
    const started = await Promise.all([
      start(zookeeper.url, '10s'),
      start(link.url, '3s'),
      start(zookeeper.url, '60s'),
    ]);
    await using observer = started[0];
    await using fragile = started[1];
    await using orderly = started[2];
    const lists = (asked: { url: string }, ...live: { url: string }[]) =>
      until(async () => {
        const { body } = await call('GET', `${asked.url}/instances`);
        return isDeepStrictEqual(body, live.map(({ url }) => url).sort());
      });

    await lists(observer, observer, orderly);
    expect((await call('GET', `${fragile.url}/instances`)).status).toBe(503);
    await link.heal();
    await lists(observer, observer, fragile, orderly);

    link.cut();
    await lists(observer, observer, orderly);
    await link.heal();
    await lists(fragile, observer, fragile, orderly);

    await fragile.signal('SIGKILL');
    await lists(observer, observer, orderly);
    // Its lease is longer than this wait, so only a clean exit can have removed it.
    await orderly.signal('SIGTERM');
    await lists(observer, observer);
  },
);

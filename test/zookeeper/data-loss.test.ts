import { zookeeperBackend, zookeeperSimpleBackend } from 'nestjs-distributed-lock/zookeeper';
import { describe, expect, it } from 'vitest';
import { Locker } from '../../lib/core/locker.js';
import { wipeZooKeeper } from '../../scripts/servers/zookeeper-wipe.js';
import { lacks, startZooKeeper, until } from '../support/index.js';
import { stage } from './helpers.js';

const LEASE_MS = 8000;

describe.skipIf(lacks('zookeeper-server')).concurrent('a ZooKeeper that comes back empty, in a later epoch', () => {
  it.for([
    ['fair', zookeeperBackend],
    ['simple', zookeeperSimpleBackend],
  ] as const)('lets nobody in beside a holder who cannot hear of it (%s)', async ([, backend], test) => {
    await using server = await startZooKeeper();
    const link = await (await stage(test, server.url)).proxy();
    const [holder, rival] = [link.url, server.url].map((url) => {
      const locks = new Locker({ backend: backend(url), lease: LEASE_MS, shutdownTimeout: 0 }, { log() {}, warn() {} });
      test.onTestFinished(() => locks.close());
      return locks;
    });
    await until(() => rival!.ping().then(() => true));
    const held = await holder!.acquire('k');

    link.silence();
    await server.kill();
    const lostAt = performance.now();
    wipeZooKeeper(server, 1);
    await server.restart();

    const next = await rival!.acquire('k');
    expect(performance.now() - lostAt).toBeGreaterThan(LEASE_MS);
    expect(() => held.assertHeld()).toThrow('Lost the lock');
    expect(next.token).toBeGreaterThan(held.token);
  });
});

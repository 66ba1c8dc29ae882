import { hostname } from 'node:os';
import { zookeeperSimpleBackend } from 'nestjs-distributed-lock/zookeeper';
import { describe, expect, it, type TestContext } from 'vitest';
import { Locker } from '../../lib/core/locker.js';
import { lacks, until } from '../support/index.js';
import { atRequest, lossOf, Op, stage } from './helpers.js';

async function simpleStage(test: TestContext) {
  const { url, root, start, proxy } = await stage(test);
  const open = (address = url) => {
    const backend = zookeeperSimpleBackend(address, { root });
    const locks = new Locker({ backend, lease: '60s', shutdownTimeout: 0 }, { log() {}, warn() {} });
    test.onTestFinished(() => locks.close());
    return locks;
  };
  return { root, open, link: await proxy(), ...(await start()) };
}

describe.skipIf(lacks('zookeeper')).concurrent('zookeeperSimpleBackend', () => {
  it('keeps the stored format: one ephemeral node', async (test) => {
    const { root, open, session } = await simpleStage(test);
    await using lock = await open().acquire('a/b', { label: 'x' });
    const node = (await session.connection!.get(`${root}/a%2Fb`))!;
    expect(JSON.parse(String(node.data))).toEqual({
      host: hostname(),
      pid: process.pid,
      label: 'x',
      attempt: expect.any(String),
    });
    expect([node.owner !== 0n, node.czxid * 64n]).toEqual([true, lock.token]);
  });

  it('wakes a waiter by a watch, and tells an evicted holder although the path is taken again', async (test) => {
    const { open, link } = await simpleStage(test);
    const [slow, fast] = [open(link.url), open()];
    const held = await slow.acquire('k');
    link.delay(100);
    // Without a watch, the next try would come after a quarter of the lease.
    const next = fast.acquire('k', { wait: '10s' });
    await expect(fast.tryAcquire('k')).resolves.toBeUndefined();

    await fast.forceRelease('k');

    await Promise.all([lossOf(held), next]);
    await (await next).release();
  });

  it("leaves its successor's node alone when it is evicted in the middle of its release", async (test) => {
    const { open, link } = await simpleStage(test);
    const [slow, fast] = [open(link.url), open()];
    const held = await slow.acquire('k');
    let isHeldUp = false;
    atRequest(link, Op.multi, '/k', () => {
      link.silence();
      isHeldUp = true;
    });
    const releasing = held.release().catch(() => undefined);
    await until(() => isHeldUp);

    await fast.forceRelease('k');
    await using _next = await fast.acquire('k', { label: 'next' });
    await link.heal();
    await releasing;

    expect((await fast.inspect('k')).holders).toMatchObject([{ label: 'next' }]);
  });
});

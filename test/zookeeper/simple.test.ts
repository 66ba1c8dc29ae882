import { hostname } from 'node:os';
import { zookeeperSimpleBackend } from 'nestjs-distributed-lock/zookeeper';
import { describe, expect, it, type TestContext } from 'vitest';
import { Locker } from '../../lib/core/locker.js';
import { lacks, until } from '../support/index.js';
import { atRequest, lossOf, Op, shortenSession, stage } from './helpers.js';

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

  it("leaves its successor's node alone when a slow unlock is repeated before it has ended", async (test) => {
    const { open, link } = await simpleStage(test);
    const [slow, fast] = [open(link.url), open()];
    const held = await slow.acquire('k');
    const { backend } = slow.storeOf() as any;
    const [lock] = backend.held.keys();
    const next = fast.acquire('k', { label: 'next' });
    await until(() => [backend, (fast.storeOf() as any).backend].every(({ session }) => session.listeners.size > 0));
    await Promise.all([slow.ping(), fast.ping()]);
    link.delay(400);

    const first = held.release();
    // The second reads the node before the first has removed it.
    await new Promise((resolve) => (link.onReply = (chunk) => chunk.includes('attempt') && resolve(undefined)));
    await Promise.all([first, backend.unlock(lock), next]);

    expect((await fast.inspect('k')).holders).toMatchObject([{ label: 'next' }]);
  });

  it('tells a holder before another enters, when a server has shortened its session', async (test) => {
    const { open, link } = await simpleStage(test);
    const [cutOff, other] = [open(link.url), open()];
    const held = await cutOff.acquire('k');
    shortenSession(link, 2000);
    await until(() =>
      cutOff.ping().then(
        () => link.accepted > 1,
        () => false,
      ),
    );
    link.cut();
    expect(await other.withLock('k', () => held.signal.aborted)).toBe(true);
  });
});

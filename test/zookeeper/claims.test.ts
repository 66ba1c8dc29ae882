import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { type AcquireOptions, LockBackendError } from 'nestjs-distributed-lock';
import { describe, expect, it } from 'vitest';
import { lacks, loadReleased, until } from '../support/index.js';
import { atRequest, loseReplyTo, Op, opcodesIn, SHORT, shortenSession, stage, waiters } from './helpers.js';

const CURATOR = '_c_00000000-0000-4000-8000-000000000000-';

describe.skipIf(lacks('zookeeper')).concurrent('claims on ZooKeeper', () => {
  it('keeps the stored format', async (test) => {
    const { root, start } = await stage(test);
    const { locks, nodes, session } = await start();
    const stored = async (key: string, parent: string, options: AcquireOptions) => {
      await using lock = await locks.acquire(key, options);
      const [name, ...others] = (await nodes.children(`${root}/${parent}`))!;
      const node = (await session.connection!.get(`${root}/${parent}/${name}`))!;
      expect([others, node.owner, node.czxid * 64n]).toEqual([[], session.id, lock.token]);
      const uuid = /^_c_[\da-f]{8}-[\da-f]{4}-8[\da-f]{3}-[\da-f]{4}-[\da-f]{12}-/;
      return `${name!.replace(uuid, '<id>')} ${node.data.toString()}`;
    };
    const who = `"host":${JSON.stringify(hostname())},"pid":${process.pid}`;

    expect(await stored('a:B.1_-', 'a:B.1_-', { label: 'x' })).toBe(`<id>lock-0000000000 {${who},"label":"x"}`);
    expect(await stored('a/é %', 'a%2F%C3%A9%20%25', { mode: 'read' })).toBe(`<id>__READ__0000000000 {${who}}`);
    expect(await stored('..', '%2E%2E', { mode: 'write' })).toBe(`<id>__WRIT__0000000000 {${who}}`);
    expect(await stored('s', 's/leases', { permits: 2 })).toBe(`<id>lease-0000000000 {${who},"permits":2}`);
  });

  it('takes and frees a lock with three requests in two round trips', async (test) => {
    const { root, startLinked } = await stage(test);
    const { locks, link, nodes } = await startLinked();
    await nodes.create(`${root}/k`);
    const packets: number[][] = [];
    link.onRequest = (chunk) => packets.push(opcodesIn(chunk));
    await locks.withLock('k', () => undefined);
    expect(packets).toEqual([[Op.create, Op.children], [Op.remove]]);
    await nodes.remove(root, { recursive: true });
  });

  it('sends a container ahead while its keys are new, and stops when one is not', async (test) => {
    const { root, startLinked } = await stage(test);
    const { locks, link, nodes } = await startLinked();
    await nodes.create(`${root}/old`);
    await locks.withLock('first', () => undefined);
    const packets: number[][] = [];
    link.onRequest = (chunk) => opcodesIn(chunk).includes(Op.create) && packets.push(opcodesIn(chunk));
    for (const key of ['second', 'old', 'old']) await locks.withLock(key, () => undefined);
    expect(packets.map((packet) => packet.includes(Op.container))).toEqual([true, true, false]);
    await nodes.remove(root, { recursive: true });
  });

  it('lists a long queue once, and not at each hand-off or cancellation', async (test) => {
    const { root, start, startLinked } = await stage(test);
    const [a, b] = await Promise.all([startLinked(), start()]);
    const held = await b.locks.acquire('k');
    const cancel = new AbortController();
    const order: number[] = [];
    const calls: Promise<unknown>[] = [];
    for (let index = 0; index < 120; index++) {
      const { locks } = index % 3 === 2 ? b : a;
      const signal = index % 3 === 0 ? cancel.signal : undefined;
      calls.push(locks.withLock('k', () => order.push(index), { signal }).catch(() => undefined));
      await until(async () => (await b.nodes.children(`${root}/k`))?.length === index + 2, { intervalMs: 1 });
    }
    const sent: number[] = [];
    a.link.onRequest = (chunk) => sent.push(...opcodesIn(chunk));

    cancel.abort();
    await held.release();
    await Promise.all(calls);

    expect(order).toEqual(calls.map((_, index) => index).filter((index) => index % 3 !== 0));
    // The last few are listed, since that is then the cheaper way.
    expect(sent.filter((opcode) => opcode === Op.children).length).toBeLessThanOrEqual(4);
    expect(sent.length).toBeLessThan(80 * 5);
  });

  it('tells a holder whose node is deleted, also while it is disconnected', async (test) => {
    const { root, start, startLinked } = await stage(test);
    const [a, b] = await Promise.all([startLinked(), start()]);
    const [first, second] = [await a.locks.acquire('first'), await a.locks.acquire('second', { permits: 2 })];

    await b.nodes.remove(`${root}/first`, { recursive: true });
    await until(() => first.signal.aborted);
    a.link.cut();
    await b.nodes.remove(`${root}/second`, { recursive: true });
    await a.link.heal();
    await until(() => second.signal.aborted);

    expect(String(second.signal.reason)).toMatch(/its node was deleted/);
  });

  it.for(['this', 'another'])(
    'does not admit a waiter whose node was deleted, after a holder of %s process',
    async (whose, test) => {
      const { root, start } = await stage(test);
      const [a, b] = await Promise.all([start(), start()]);
      const held = await (whose === 'this' ? b : a).locks.acquire('k');
      const [holderNode] = (await a.nodes.children(`${root}/k`))!;
      const entered: string[] = [];
      const deleted = b.locks.withLock('k', () => entered.push('deleted'));
      await waiters(a, 'k', 1);
      const waiterNode = (await a.nodes.children(`${root}/k`))!.find((name) => name !== holderNode);
      const later = a.locks.withLock('k', () => sleep(200).then(() => entered.push('later')));
      await waiters(a, 'k', 2);

      await a.nodes.remove(`${root}/k/${waiterNode}`);
      await held.release();

      await Promise.all([deleted, later]);
      expect(entered).toEqual(['later', 'deleted']);
    },
  );

  it('keeps a writer behind the read node that Curator 5.5 leaves when it downgrades', async (test) => {
    const { root, start } = await stage(test);
    const [app, { nodes }] = await Promise.all([start(), start()]);
    const write = await nodes.create(`${root}/k/${CURATOR}__WRIT__`, { ephemeral: true, sequential: true });
    const writer = app.locks.acquire('k', { mode: 'write' });
    await waiters(app, 'k', 1);

    const read = await nodes.create(write.replace('__WRIT__', '__READ__'), { ephemeral: true });
    await nodes.remove(write);

    expect(await Promise.race([writer, sleep(400, 'kept out')])).toBe('kept out');
    await nodes.remove(read);
    await writer;
  });

  it("is not blocked by stray children, nor admitted by a change to its blocker's data", async (test) => {
    const { root, start } = await stage(test);
    const app = await start();
    for (const stray of ['-x', 'abc', 'x-lock-0']) await app.nodes.create(`${root}/k/${stray}`, { ephemeral: true });
    const blocker = await app.nodes.create(`${root}/k/${CURATOR}lock-`, { ephemeral: true, sequential: true });
    const waiting = app.locks.acquire('k');
    await waiters(app, 'k', 1);

    await app.nodes.set(blocker, '__REVOKE__');

    expect(await Promise.race([waiting, sleep(400, 'kept out')])).toBe('kept out');
    await app.nodes.remove(blocker);
    await waiting;
  });

  it('gives concurrent tries exactly the free permits', async (test) => {
    const { start } = await stage(test);
    const apps = await Promise.all([1, 2, 3].map(() => start()));
    for (const permits of [1, 4, 9, 12, 5, 9]) {
      const tries = [...apps, ...apps, ...apps].map(({ locks }) => locks.tryAcquire('k', { permits }));
      const granted = (await Promise.all(tries)).filter((lock) => lock !== undefined);
      expect(granted).toHaveLength(Math.min(permits, 9));
      await Promise.all(granted.map((lock) => lock.release()));
      await until(async () => (await apps[0]!.locks.list('')).length === 0);
    }
  });

  it('lets a caller pass a stalled waiter of a semaphore, and leaves that waiter its permit', async (test) => {
    const { root, start, startLinked } = await stage(test);
    const [stalled, { locks, nodes }] = await Promise.all([startLinked(), start()]);
    await nodes.create(`${root}/k/locks`);
    atRequest(stalled.link, Op.create, 'lease-', () => stalled.link.silence());
    const first = stalled.locks.acquire('k', { permits: 3 });
    await until(async () => (await nodes.children(`${root}/k/locks`))?.length === 1);
    let entered = 0;
    for (let count = 0; count < 3; count++)
      locks.acquire('k', { permits: 3 }).then(
        () => entered++,
        () => undefined,
      );

    await until(() => entered === 2);
    await stalled.link.heal();
    const held = await first;

    expect(entered).toBe(2);
    await held.release();
    await until(() => entered === 3);
    await nodes.remove(root, { recursive: true });
  });

  it('gives a new claim its place while those ahead of an earlier one keep leaving', async (test) => {
    const { url, start, startLinked } = await stage(test);
    const strict = { module: { batchWindow: 0 } };
    const [a, b] = await Promise.all([startLinked(strict), start(url, strict)]);
    const held = await b.locks.acquire('k');
    const cancels = Array.from({ length: 8 }, () => new AbortController());
    for (const { signal } of cancels) b.locks.acquire('k', { signal }).catch(() => undefined);
    await waiters(b, 'k', 8);
    const calls = [a.locks.withLock('k', () => undefined)];
    let leftAtSecondCreate: number | undefined;
    a.link.delay(50);
    // Each node that it is about to watch goes while the request is on its way.
    a.link.onRequest = (chunk) => {
      const opcodes = opcodesIn(chunk);
      if (calls.length === 2 && opcodes.includes(Op.create)) leftAtSecondCreate ??= cancels.length;
      if (!opcodes.includes(Op.get)) return;
      cancels.pop()?.abort();
      if (calls.length === 1) calls.push(a.locks.withLock('k', () => undefined));
    };
    await until(() => leftAtSecondCreate !== undefined && cancels.length === 0);
    await held.release();
    await Promise.all(calls);
    expect(leftAtSecondCreate).toBeGreaterThan(3);
  });

  it('keeps the order of a semaphore whose queue was removed and numbered anew under a holder', async (test) => {
    const { url, root, start } = await stage(test);
    const [a, b] = await Promise.all([start(url, { module: { batchWindow: 1 } }), start()]);
    const held = await a.locks.acquire('k', { permits: 1 });
    // The server does this to an empty container within a minute.
    await a.nodes.remove(`${root}/k/locks`, { recursive: true });
    const order: string[] = [];
    const early = b.locks.withSemaphore('k', 1, () => order.push('early'));
    await waiters(b, 'k', 1, true);
    const late = a.locks.withSemaphore('k', 1, () => order.push('late'));
    await waiters(a, 'k', 2, true);
    await held.release();
    await Promise.all([early, late]);
    expect(order).toEqual(['early', 'late']);
  });

  it('never has more holders than permits in a crowd with the released version', async (test) => {
    const { url, root, start } = await stage(test);
    const { LockService, zookeeperBackend } = await loadReleased('zookeeper');
    const old = new LockService({ backend: zookeeperBackend(url, { root }) });
    test.onTestFinished(() => old.close());
    const services = [old, ...(await Promise.all([start(), start(), start()])).map(({ locks }) => locks)];
    let [inside, most] = [0, 0];
    const work = async (ms: number) => {
      most = Math.max(most, ++inside);
      await (most < 8 ? until(() => most >= 8).then(() => sleep(1000)) : sleep(ms));
      inside--;
    };
    const calls = Array.from({ length: 40 }, async (_, index) => {
      const locks = services[index % 10 === 0 ? 0 : 1 + (index % 3)];
      for (let round = 0; round < 6; round++) await locks.withSemaphore('k', 8, () => work((index * 7 + round) % 40));
    });
    await Promise.all(calls);
    expect(most).toBe(8);
    // The limit covers the build of the released version.
  }, 180_000);

  it("refuses a try that is stuck behind a dead waiter's node, and does not call that an outage", async (test) => {
    const { root, start } = await stage(test);
    const { locks, nodes } = await start(undefined, SHORT);
    await nodes.create(`${root}/k/locks/${CURATOR}lock-`, { ephemeral: true, sequential: true });
    expect(await locks.tryAcquire('k', { permits: 2 })).toBeUndefined();
  });

  it.for<[string, string, AcquireOptions]>([
    ['a lock', 'k', {}],
    ["a semaphore's place in line", 'k/locks', { permits: 1 }],
    ['a lease', 'k/leases', { permits: 1 }],
  ])('removes the node of %s whose reply was lost, for a caller that gave up or stayed', async (row, test) => {
    const [, parent, options] = row;
    const { root, start, startLinked } = await stage(test);
    const [{ locks, link }, { nodes }] = await Promise.all([startLinked({ retry: { baseDelay: 50 } }), start()]);
    const path = `${root}/${parent}`;
    await nodes.create(path);

    loseReplyTo(link, Op.create, path, () => link.cut());
    const cancel = new AbortController();
    const cancelled = locks.acquire('k', { ...options, signal: cancel.signal }).catch(() => 'cancelled');
    await until(async () => link.connections === 0 && (await nodes.children(path))?.length === 1);
    cancel.abort();
    expect(await cancelled).toBe('cancelled');
    await link.heal();
    await until(async () => (await locks.list('')).length === 0);

    loseReplyTo(link, Op.create, path);
    await (await locks.acquire('k', options)).release();
    expect([link.accepted, await locks.list('')]).toEqual([3, []]);
    await nodes.remove(root, { recursive: true });
  });

  it('backs off between failed acquire requests, and gives up after the last retry', async (test) => {
    const { startLinked } = await stage(test);
    const { locks, link } = await startLinked({ retry: { baseDelay: '100ms', maxRetries: '3' } });
    const sentAt: number[] = [];
    link.onRequest = (chunk) => {
      if (!opcodesIn(chunk).includes(Op.create)) return;
      sentAt.push(performance.now());
      link.disconnect();
    };

    await expect(locks.acquire('k', { wait: Infinity })).rejects.toThrow(LockBackendError);

    expect(sentAt).toHaveLength(4);
    [100, 200, 400].forEach((ms, retry) => expect(sentAt[retry + 1]! - sentAt[retry]!).toBeGreaterThan(ms - 2));
  });

  it('neither backs off nor counts retries for waiters and releases', async (test) => {
    const { start, startLinked } = await stage(test);
    const [a, b] = await Promise.all([startLinked({ retry: { baseDelay: '1h', maxRetries: 0 } }), start()]);
    const held = await b.locks.acquire('k');
    const waiting = a.locks.acquire('k');
    await until(() => a.session['listeners'].size > 0);
    for (let accepted = 2; accepted <= 6; accepted++) {
      a.link.disconnect();
      await until(() => a.link.accepted === accepted && a.session.connection);
    }
    await held.release();
    const next = await waiting;

    atRequest(a.link, Op.remove, 'lock-', () => a.link.disconnect());
    await next.release();

    await b.locks.acquire('k', { wait: '15s' });
    expect(a.link.accepted).toBe(7);
  });

  it('removes the containers that it made without waiting for the server, and no other parent', async (test) => {
    const { root, startLinked } = await stage(test);
    const { locks, link, nodes } = await startLinked(SHORT);
    await nodes.create(`${root}/persistent`);
    let sent = '';
    link.onRequest = (chunk) =>
      opcodesIn(chunk).every((opcode) => opcode === Op.remove) && (sent += chunk.toString('latin1'));
    await locks.withLock(['persistent', 'ours'], () => undefined);

    await until(() => sent.includes(`${root}/ours\xff`));
    await until(async () => String(await nodes.children(root)) === 'persistent');
    await nodes.remove(root, { recursive: true });
  });

  it('tells a holder before another enters, when a server has shortened its session', async (test) => {
    const { start, startLinked } = await stage(test);
    const [{ locks, link, session }, other] = await Promise.all([startLinked(), start()]);
    const held = await locks.acquire('k');
    shortenSession(link, 2000);
    await until(() => session.timeoutMs === 2000);
    link.cut();
    expect(await other.locks.withLock('k', () => held.signal.aborted)).toBe(true);
  });

  it('tells an evicted holder whose first request for a watch was refused', async (test) => {
    const { start, startLinked } = await stage(test);
    const [{ locks, link, nodes }, other] = await Promise.all([startLinked({ module: { lease: '20s' } }), start()]);
    await nodes.exists('/');
    let isRefused = false;
    link.onRequest = (chunk) => {
      if (isRefused || opcodesIn(chunk)[0] !== Op.get) return;
      // Without the flag at its end the request sets no watch, like one that the server throttles.
      chunk[3 + chunk.readInt32BE(0)] = 0;
      const xid = chunk.readInt32BE(4);
      link.onReply = (reply) => {
        for (let at = 0; at < reply.length; at += 4 + reply.readInt32BE(at)) {
          if (reply.readInt32BE(at + 4) !== xid) continue;
          reply.writeInt32BE(-127, at + 16);
          isRefused = true;
        }
      };
    };
    const held = await locks.acquire('k');
    await until(() => isRefused);

    await other.locks.forceRelease('k');

    await until(() => held.signal.aborted, { timeoutMs: 15_000 });
    expect(String(held.signal.reason)).toMatch(/evicted/);
  });
});

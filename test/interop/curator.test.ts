import { readFileSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { type AcquireOptions, LeaderService, LockService } from 'nestjs-distributed-lock';
import { zookeeperBackend } from 'nestjs-distributed-lock/zookeeper';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { lacks, ROOT, sharedServer, tempDir, until } from '../support/index.js';
import { lossOf, stage, waiters } from '../zookeeper/helpers.js';
import { type Recipe, startJava } from './java.js';

/** How long Java is given to enter where it must not. */
const KEPT_OUT_MS = 400;

const CONFLICTS: [Recipe, AcquireOptions][] = [
  ['mutex', {}],
  ['leader', {}],
  ['write', { mode: 'write' }],
  ['write', { mode: 'read' }],
  ['read', { mode: 'write' }],
  ['semaphore:1', { permits: 1 }],
  ['semaphore-mutex', { permits: 1 }],
];

describe.skipIf(lacks('zookeeper', 'curator')).concurrent('beside Apache Curator', () => {
  let java: Awaited<ReturnType<typeof startJava>>;
  beforeAll(async () => void (java = await startJava(await sharedServer('zookeeper'))));
  afterAll(() => java?.stop());

  it.for(CONFLICTS)("waits for Java's %s with %o, and makes it wait", async ([recipe, options], test) => {
    const { root, start } = await stage(test);
    const app = await start();
    const [path, thread, semaphore] = [`${root}/stock:7`, java.holder(), 'permits' in options];

    expect(await thread.acquire(recipe, path)).toBe(true);
    expect(await app.locks.tryAcquire('stock:7', options)).toBeUndefined();
    const waiting = app.locks.acquire('stock:7', options);
    await waiters(app, 'stock:7', 1, semaphore);
    await thread.release();
    const held = await waiting;

    expect(await java.holder().acquire(recipe, path, KEPT_OUT_MS)).toBe(false);
    await waiters(app, 'stock:7', 0, semaphore);
    const entering = thread.acquire(recipe, path);
    await waiters(app, 'stock:7', 1, semaphore);
    await held.release();
    expect(await entering).toBe(true);
    await thread.release();
  });

  it.for(CONFLICTS)("keeps the place of Java's waiting %s among %o", async ([recipe, options], test) => {
    const { root, start } = await stage(test);
    const app = await start();
    const [thread, semaphore] = [java.holder(), 'permits' in options];
    const held = await app.locks.acquire('k', options);
    const second = thread.acquire(recipe, `${root}/k`);
    await waiters(app, 'k', 1, semaphore);
    let isThirdIn = false;
    const third = app.locks.acquire('k', options).finally(() => (isThirdIn = true));
    await waiters(app, 'k', 2, semaphore);

    await held.release();

    expect(await second).toBe(true);
    await waiters(app, 'k', 1, semaphore);
    expect(isThirdIn).toBe(false);
    await thread.release();
    await (await third).release();
  });

  it('shares a read lock with Java, whoever is first', async (test) => {
    const { root, start } = await stage(test);
    const { locks } = await start();
    const [first, last] = [java.holder(), java.holder()];
    await first.acquire('read', `${root}/k`);
    expect(await locks.tryAcquire('k', { mode: 'read' })).toBeDefined();
    await first.release();
    expect(await last.acquire('read', `${root}/k`)).toBe(true);
    expect((await locks.inspect('k')).holders).toMatchObject([
      { mode: 'read', pid: process.pid },
      { mode: 'read', pid: undefined, host: expect.stringMatching(/^[\d.:a-f]+$/) },
    ]);
    await last.release();
  });

  it("keeps Java's writer out for a read lock that outlives our write lock", async (test) => {
    const { root, start } = await stage(test);
    const app = await start();
    const thread = java.holder();
    let writing!: Promise<boolean>;
    const reader = await app.locks.withWriteLock('k', async () => {
      writing = thread.acquire('write', `${root}/k`);
      await waiters(app, 'k', 1);
      return await app.locks.acquire('k', { mode: 'read' });
    });

    expect(await Promise.race([writing, sleep(KEPT_OUT_MS, 'kept out')])).toBe('kept out');
    reader.assertHeld();
    await reader.release();
    expect(await writing).toBe(true);
    await thread.release();
  });

  it('shares the permits of a semaphore with Java', async (test) => {
    const { root, start } = await stage(test);
    const { locks } = await start();
    const [one, two, three] = [java.holder(), java.holder(), java.holder()];
    await one.acquire('semaphore:3', `${root}/k`);
    const ours = await locks.acquire('k', { permits: 3 });
    await two.acquire('semaphore:3', `${root}/k`);

    expect(await locks.tryAcquire('k', { permits: 3 })).toBeUndefined();
    expect(await three.acquire('semaphore:3', `${root}/k`, KEPT_OUT_MS)).toBe(false);
    await ours.release();
    expect(await three.acquire('semaphore:3', `${root}/k`)).toBe(true);
    await one.release();
    expect(await locks.tryAcquire('k', { permits: 3 })).toBeDefined();
    await Promise.all([two.release(), three.release()]);
  });

  it("leaves Java's mutex and our semaphore on one path to themselves", async (test) => {
    const { root, start } = await stage(test);
    const { locks } = await start();
    const thread = java.holder();
    await locks.withSemaphore('k', 1, async () => {
      expect(await thread.acquire('mutex', `${root}/k`)).toBe(true);
    });
    expect(await locks.tryAcquire('k', { permits: 1 })).toBeDefined();
    expect(await locks.tryAcquire('k')).toBeUndefined();
    await thread.release();
  });

  const EXCLUSIVE: [Recipe, AcquireOptions][] = [
    ['mutex', {}],
    ['write', { mode: 'write' }],
    ['semaphore:1', { permits: 1 }],
    ['semaphore-mutex', { permits: 1 }],
  ];
  it.for(EXCLUSIVE)(
    "loses no update beside Java's %s, and has one order of tokens",
    async ([recipe, options], test) => {
      const { root, start } = await stage(test);
      using dir = tempDir();
      const file = join(dir.path, 'counter');
      writeFileSync(file, '0');
      const module = { batchWindow: '10ms' };
      const apps = await Promise.all([start(undefined, { module }), start(undefined, { module })]);
      const sections: { side: string; token: bigint }[] = [];
      const repeat = async (side: string, increment: () => Promise<[number, bigint]>) => {
        for (let round = 0; round < 25; round++) {
          const [count, token] = await increment();
          sections[count] = { side, token };
        }
      };

      await Promise.all([
        ...[java.holder(), java.holder()].map((thread) =>
          repeat('java', () => thread.increment(recipe, `${root}/k`, file)),
        ),
        ...[...apps, ...apps].map(({ locks }) =>
          repeat('node', async () => {
            await using lock = await locks.acquire('k', options);
            const count = Number(readFileSync(file, 'utf8'));
            await sleep(1);
            writeFileSync(file, String(count + 1));
            return [count, lock.token];
          }),
        ),
      ]);

      expect(readFileSync(file, 'utf8')).toBe('150');
      const steps = sections.slice(1).map((section, index) => [sections[index]!, section] as const);
      expect(steps.filter(([before, after]) => before.side !== after.side).length).toBeGreaterThan(5);
      if (!options.permits) expect(steps.filter(([before, after]) => before.token >= after.token)).toEqual([]);
    },
  );

  it('gives Java no token for a lock that it has lost', async (test) => {
    const { root, start } = await stage(test);
    const { locks } = await start();
    const thread = java.holder();
    await thread.acquire('mutex', `${root}/k`);
    const token = await thread.token();
    await locks.forceRelease('k');
    const next = await locks.acquire('k');

    expect(next.token).toBeGreaterThan(token);
    await expect(thread.token()).rejects.toThrow(/The lock is lost/);
    await locks.forceRelease('k');
    await lossOf(next);
  });

  it('passes the lead between LeaderSelector and LeaderService, and each sees who leads', async (test) => {
    const { url, root, start } = await stage(test);
    const app = await start();
    const locks = new LockService({ backend: zookeeperBackend(url, { root }) });
    test.onTestFinished(() => locks.close());
    const [path, thread] = [`${root}/report`, java.holder()];
    await thread.acquire('leader', path);
    const tokens = [await thread.token()];

    const leadership = new LeaderService(locks).elect('report', async (lock) => {
      tokens.push(lock.token);
      await lossOf(lock);
    });
    await waiters(app, 'report', 1);
    expect(leadership.isLeader).toBe(false);
    expect((await locks.inspect('report')).holders).toMatchObject([{ host: 'java-service' }]);
    await thread.release();
    await until(() => leadership.isLeader);
    expect(JSON.parse(await thread.leaderOf(path))).toMatchObject({ host: hostname(), pid: process.pid });

    const leading = thread.acquire('leader', path);
    await waiters(app, 'report', 1);
    await leadership.close();
    expect(await leading).toBe(true);
    tokens.push(await thread.token());
    expect(tokens[0]! < tokens[1]! && tokens[1]! < tokens[2]!).toBe(true);
    await thread.release();
  });

  it('has the tested Java code in the manual', () => {
    const source = readFileSync(join(__dirname, 'Fencing.java'), 'utf8');
    expect(readFileSync(join(ROOT, 'docs/curator.md'), 'utf8')).toContain(source);
  });
});

import { execFile } from 'node:child_process';
import { createHash } from 'node:crypto';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { inspect, promisify } from 'node:util';
import { type AcquireOptions, LockBackendError } from 'nestjs-distributed-lock';
import { zookeeperBackend } from 'nestjs-distributed-lock/zookeeper';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { classPath, lacks, type ManagedServer, startZooKeeper, until } from '../support/index.js';
import { lossOf, stage } from './helpers.js';

const LONGEST_LEASE_MS = 8000;
const alice = { username: 'alice', password: 'correct:horse' };

describe.skipIf(lacks('zookeeper-server', 'curator')).concurrent('a ZooKeeper with settings of its own', () => {
  let server: ManagedServer;
  beforeAll(async () => {
    server = await startZooKeeper({
      config: { maxSessionTimeout: LONGEST_LEASE_MS },
      jvmArgs: ['-Dzookeeper.enforceQuota=true'],
    });
    await server.kill();
    rmSync(join(server.dir, 'version-2'), { recursive: true });
    const program = ['-cp', classPath('zookeeper', 'slf4j-nop'), join(__dirname, 'Exhaust.java')];
    const paths = ['/old', '/old/lock', '/old/tried', '/old/permit', '/old/permit/locks', '/old/permit/leases'];
    await promisify(execFile)('java', [...program, server.dir, ...paths]);
    await server.restart();
  });
  afterAll(() => server?.stop());

  it('takes the session timeout that the server agreed to as the lease, and says so', async (test) => {
    const { start, startLinked } = await stage(test, server.url, LONGEST_LEASE_MS);
    const [a, b] = await Promise.all([startLinked({ module: { lease: '60s' } }), start()]);
    const lostAt = lossOf(await a.locks.acquire('k'));
    a.link.silence();
    const enteredAt = await b.locks.withLock('k', () => performance.now());
    expect(await Promise.race([lostAt, sleep(100, Infinity)])).toBeLessThan(enteredAt);
    expect(a.warnings.join()).toMatch(/session timeout to 8000 ms.*60000 ms asked for/);
  });

  it.for<[string, AcquireOptions]>([
    ['lock', {}],
    ['permit', { permits: 1 }],
  ])('never grants a %s twice when the sequence numbers run out, and carries on', async ([key, options], test) => {
    const { start } = await stage(test, server.url, LONGEST_LEASE_MS);
    const apps = await Promise.all([1, 2, 3].map(() => start(server.url, { root: '/old' })));
    let inside = 0;
    const sections: { inside: number; token: bigint }[] = [];
    await Promise.all(
      [...apps, ...apps, ...apps].map(async ({ locks }) => {
        for (let round = 0; round < 4; round++) {
          await using lock = await locks.acquire(key, options);
          sections.push({ inside: ++inside, token: lock.token });
          await sleep(10);
          inside--;
        }
      }),
    );

    expect(sections.map((section) => section.inside)).toEqual(Array(36).fill(1));
    expect(sections.slice(1).every(({ token }, index) => token > sections[index]!.token)).toBe(true);
    expect(apps.flatMap((app) => app.warnings).join()).toMatch(`used up the sequence numbers under "/old/${key}`);
  });

  it('answers tries truthfully when the sequence numbers run out', async (test) => {
    const { start } = await stage(test, server.url, LONGEST_LEASE_MS);
    const { locks, warnings } = await start(server.url, { root: '/old' });
    const held = await locks.acquire('tried');
    for (let round = 0; round < 5; round++) expect(await locks.tryAcquire('tried')).toBeUndefined();
    await held.release();
    expect(await locks.tryAcquire('tried')).toBeDefined();
    expect(warnings.join()).toMatch(/used up the sequence numbers/);
  });

  it('reports a hard quota after its retries, where the client would crash', async (test) => {
    const { root, start } = await stage(test, server.url, LONGEST_LEASE_MS);
    const { locks, nodes } = await start(server.url, { retry: { baseDelay: 10 } });
    await nodes.create(`${root}/k`);
    await nodes.create(`/zookeeper/quota${root}/zookeeper_limits`, { data: 'count=-1,bytes=-1=;countHardLimit=3' });
    await nodes.create(`/zookeeper/quota${root}/zookeeper_stats`, { data: 'count=0,bytes=0' });
    const held = await locks.acquire('k');
    await expect(locks.acquire('k')).rejects.toThrow(/QUOTA_EXCEEDED/);
    await expect(locks.ping()).rejects.toThrow(/QUOTA_EXCEEDED/);
    held.assertHeld();
  });

  it('authenticates before its first request, on every connection, and keeps strangers out', async (test) => {
    const { root, open, start, proxy } = await stage(test, server.url, LONGEST_LEASE_MS);
    await (await start(server.url, { auth: alice })).nodes.create(root);
    const link = await proxy();
    const { locks } = open(link.url, { auth: alice });
    const held = await locks.acquire('k');
    link.disconnect();
    await locks.withSemaphore('k', 2, () => undefined);

    const wrong = { ...alice, password: 'wrong-password' };
    for (const stranger of [open(), open(server.url, { auth: wrong })]) {
      const error = await stranger.locks.acquire('k', { wait: Infinity }).catch((error: unknown) => error);
      expect(error).toBeInstanceOf(LockBackendError);
      expect(String(error)).toMatch(/NO_AUTH.*"auth"/);
      await expect(stranger.locks.forceRelease('k')).rejects.toThrow(/NO_AUTH/);
      const shown = [error, stranger, zookeeperBackend(server.url, { auth: wrong })];
      expect(inspect(shown, { depth: Infinity, showHidden: true })).not.toContain(wrong.password);
    }
    held.assertHeld();
  });

  it('gives its nodes the listed ACL, also under an ancestor beside which it may not write', async (test) => {
    const { root, start } = await stage(test, server.url, LONGEST_LEASE_MS);
    const id = `alice:${createHash('sha1').update(`alice:${alice.password}`).digest('base64')}`;
    const acl = [
      { scheme: 'digest', id, permissions: 'cdrwa' },
      { scheme: 'world', id: 'anyone', permissions: 'r' },
    ];
    const admin = { username: 'admin', password: 'admin' };
    await (await start(server.url, { auth: admin })).nodes.create(root);
    await (await start(server.url, { auth: admin, acl })).nodes.create(`${root}/team`);
    const under = { root: `${root}/team/app/locks` };
    const [owner, reader] = await Promise.all([
      start(server.url, { ...under, auth: alice, acl }),
      start(server.url, under),
    ]);

    await owner.locks.acquire('k', { label: 'mine' });

    expect((await reader.locks.inspect('k')).holders).toMatchObject([{ label: 'mine' }]);
    await expect(reader.locks.acquire('k')).rejects.toThrow(/NO_AUTH/);
    await expect(reader.locks.acquire('new')).rejects.toThrow(/NO_AUTH/);
    await expect(reader.locks.forceRelease('k')).rejects.toThrow(/NO_AUTH/);
  });

  it('says so when the ACL forbids a release', async (test) => {
    const { start } = await stage(test, server.url, LONGEST_LEASE_MS);
    const { locks, warnings } = await start(server.url, {
      acl: [{ scheme: 'world', id: 'anyone', permissions: 'cr' }],
    });
    expect(await locks.withLock('k', () => 'ran')).toBe('ran');
    expect(warnings).toContainEqual(expect.stringMatching(/NO_AUTH to a release/));
  });

  it('works under a chroot, and says when that is missing', async (test) => {
    const { root, start } = await stage(test, server.url, LONGEST_LEASE_MS);
    const [inside, outside] = await Promise.all([
      start(`${server.url}${root}`, { root: '/locks' }),
      start(server.url, { root: `${root}/locks` }),
    ]);
    await expect(inside.locks.acquire('k')).rejects.toThrow(/chroot in the connect string must exist/);

    await outside.nodes.create(root);
    const held = await outside.locks.acquire('k');
    const waiting = inside.locks.acquire('k');
    await until(async () => (await outside.locks.inspect('k')).waiters.length === 1);
    await held.release();
    const lost = lossOf(await waiting);
    await outside.locks.forceRelease('k');
    await lost;
    expect(await inside.nodes.create('/n-', { sequential: true })).toMatch(/^\/n-\d{10}$/);
  });

  it('keeps a lock through a restart, and notices when the server comes back empty', async (test) => {
    await using restarting = await startZooKeeper();
    const { start } = await stage(test, restarting.url);
    const { locks, warnings } = await start(restarting.url, { module: { lease: '60s' } });
    for (let round = 0; round < 10; round++) await locks.withLock('k', () => undefined);
    const held = await locks.acquire('k');

    await restarting.restart();
    await until(async () => (await locks.inspect('k')).holders.length === 1);
    held.assertHeld();
    expect(await locks.withLock('other', ({ token }) => token)).toBeGreaterThan(held.token);

    await restarting.restart({ keepData: false });
    await lossOf(held);
    expect(String(held.signal.reason)).toMatch(/session expired/);
    await until(() => warnings.some((text) => /lost its data, and fencing tokens have started again/.test(text)));
    await expect(locks.withLock('k', () => undefined, { wait: 200 })).rejects.toThrow('leases from before');
  });
});

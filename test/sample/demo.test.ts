import { symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { tally } from '../../sample-app/demo/load.js';
import { faultOf } from '../../sample-app/demo/report.js';
import { findProgram, freshDatabase, lacks, startRedis, tempDir, until } from '../support/index.js';
import { DEMO, rowOf, run, survivors } from './support.js';

const EXACT = { sold: 100, oversold: 0, errors: 0 };
const LOCKED = ['redisLock', 'zkLock', 'dbLock'].flatMap((route) => [route, `${route}Unfenced`]);

describe('npm run demo', { timeout: 180_000 }, () => {
  describe.skipIf(lacks('redis-server', 'zookeeper-server'))('with Redis and ZooKeeper installed', () => {
    it('oversells without a lock, sells exactly 100 under each, and leaves no process', async () => {
      await using demo = run(['npm', 'run', 'demo']);
      await demo.printed(/\/noLock +\./);
      const started = demo.descendants();
      const { code, output } = await demo.ended;

      expect(code, output).toBe(0);
      const control = rowOf(output, 'noLock');
      expect(control.sold).toBeGreaterThan(100);
      expect(control.oversold).toBe(control.sold - 100);
      for (const route of [...LOCKED, 'optimistic']) expect(rowOf(output, route), route).toMatchObject(EXACT);
      expect(output).toMatch(/^\/pessimistic .*needs PostgreSQL or MySQL/m);
      expect(started.filter(({ args }) => args.endsWith('src/main.js'))).toHaveLength(4);
      await until(() => survivors(started).length === 0);
    });

    it('leaves no process after Ctrl-C in the middle of a rush', async () => {
      await using demo = run(['npm', 'run', 'demo']);
      await demo.printed(/\/noLock +\./);
      const started = demo.descendants();

      const { code, output } = await demo.signal('SIGINT');

      expect(code).not.toBe(0);
      expect(output).not.toContain('requests/s');
      expect(started.map(({ args }) => args).join('\n')).toMatch(/^(?=.*redis-server)(?=.*ZooKeeper)(?=.*main\.js)/s);
      await until(() => survivors(started).length === 0);
    });
  });

  it.skipIf(lacks('redis-server', 'postgres'))('on PostgreSQL, fails for the one lock that oversells', async () => {
    await using redis = await startRedis({ args: ['--databases', '1000'] });
    await using demo = run(
      [...DEMO, '--purchases', '600', '--routes', '/redisLockUnfenced, dbLock, optimistic, pessimistic'],
      {
        DATABASE_URL: await freshDatabase('postgres'),
        SPLIT_REDIS_URL: redis.url,
        NODE_OPTIONS: '--require ./test/sample/fixtures/own-redis-database.cjs',
      },
    );
    const { code, output } = await demo.ended;

    expect(rowOf(output, 'redisLockUnfenced').oversold).toBeGreaterThan(0);
    expect(output.match(/^FAILED: \S+/gm)).toEqual(['FAILED: /redisLockUnfenced']);
    expect(code).toBe(1);
    for (const route of ['dbLock', 'pessimistic']) expect(rowOf(output, route), route).toMatchObject(EXACT);
    // A buyer may run out of tries, which counts as an error.
    expect(rowOf(output, 'optimistic').sold).toBe(100);
  });

  it.skipIf(lacks('mysql'))(
    'on MySQL, without Redis and ZooKeeper, runs the rest and says how to get them',
    async () => {
      using bin = tempDir();
      for (const name of ['sh', 'rm', 'sleep', 'pgrep']) symlinkSync(findProgram(name)!, join(bin.path, name));
      await using demo = run(
        [...DEMO, '--purchases', '600', '--routes', 'redisLock,zkLock,dbLock,optimistic,pessimistic'],
        {
          DATABASE_URL: await freshDatabase('mysql'),
          PATH: bin.path,
        },
      );
      const { code, output } = await demo.ended;

      expect(code, output).toBe(0);
      expect(output).toMatch(/^\/redisLock .*set REDIS_URL.*apt-get install.* redis-server$/m);
      expect(output).toMatch(/^\/zkLock .*set ZOOKEEPER_SERVERS.*apt-get install/m);
      for (const route of ['dbLock', 'pessimistic']) expect(rowOf(output, route), route).toMatchObject(EXACT);
      expect(rowOf(output, 'optimistic').sold).toBe(100);
    },
  );

  it.skipIf(lacks('zookeeper-server'))('runs again on the same database, with a new ZooKeeper', async () => {
    using data = tempDir();
    for (const round of ['first', 'second']) {
      await using demo = run([...DEMO, '--purchases', '200', '--routes', 'zkLock'], { DATA_DIR: data.path });
      expect(rowOf((await demo.ended).output, 'zkLock'), round).toMatchObject(EXACT);
    }
  });

  it.concurrent.for([
    [['--routes', 'redis'], /no route "redis".*redisLock/],
    [['--purchases', '150'], /multiple of 100/],
    [['--jmter'], /Unknown option '--jmter'/],
    [['--jmeter', '--k6'], /Choose one/],
    [['--k6'], /needs `k6` on PATH/],
  ] as const)('refuses %j before it starts anything', async ([args, message], { expect }) => {
    const { code, output } = await run([...DEMO, ...args], { PATH: '' }).ended;
    expect(output).toMatch(message);
    expect(output).not.toContain('Started');
    expect(code).toBe(1);
  });
});

describe("the demo's arithmetic", () => {
  it('counts receipts, errors, the rate and the 99th percentile', () => {
    const statuses = [201, 201, 409, 0, ...Array<number>(196).fill(410)];
    const samples = statuses.map((status, n) => ({ status, startMs: 5_000 + n, tookMs: n + 2, message: 'busy' }));
    expect(tally(samples)).toEqual({ receipts: 2, errors: 2, firstError: '409 busy', perSecond: 500, p99Ms: 199 });
  });

  it.each([{ sold: 101, receipts: 101 }, { sold: 99, receipts: 99, stock: 1 }, { stock: 3 }, { receipts: 101 }])(
    'fails a guarded route with %j',
    (wrong) => {
      const route = { name: 'dbLock', guard: '' };
      const right = { ...tally([]), route, offered: 100, sold: 100, receipts: 100, stock: 0 };
      expect(faultOf(right)).toBeUndefined();
      expect(faultOf({ ...right, ...wrong })).toMatch(/^FAILED/);
    },
  );
});

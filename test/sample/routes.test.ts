import { join } from 'node:path';
import { LockService } from 'nestjs-distributed-lock';
import { typeormBackend } from 'nestjs-distributed-lock/typeorm';
import { DataSource } from 'typeorm';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { call, expectOk } from '../../sample-app/demo/http.js';
import { tempDir, until } from '../support/index.js';
import { MAIN, run, startSample } from './support.js';

describe('the sample with no server configured', () => {
  const data = tempDir();
  let sample: Awaited<ReturnType<typeof startSample>>;
  let database: DataSource;
  /** A second party to the sample's SQL locks. */
  let locks: LockService;
  const ask = (method: string, path: string, body?: unknown) => call(method, sample.url + path, { body });
  const stockOf = (product: string) => expectOk('GET', `${sample.url}/stock/${product}`);
  const queued = (key: string, semaphore = false) =>
    until(async () => (await locks.inspect(key, { semaphore })).waiters.length > 0);

  beforeAll(async () => {
    sample = await startSample({ DATA_DIR: data.path });
    database = await new DataSource({
      type: 'better-sqlite3',
      database: join(data.path, 'inventory.sqlite'),
    }).initialize();
    locks = new LockService({ backend: typeormBackend(database) });
  });
  afterAll(async () => {
    await locks?.close();
    await database?.destroy();
    await sample?.signal('SIGTERM');
    data.remove();
  });

  it('listens on loopback, with 100 units of each product', async () => {
    expect(new URL(sample.url).hostname).toBe('127.0.0.1');
    const all = await expectOk<object[]>('GET', `${sample.url}/stock`);
    expect(all).toEqual(Array(9).fill({ name: expect.any(String), stock: 100, sold: 0 }));
  });

  it.each(['noLock', 'dbLock', 'dbLockUnfenced', 'optimistic'])('/%s sells down to nothing', async (name) => {
    await ask('PUT', `/stock/${name}`, { stock: ' 2 ' });

    expect(await ask('POST', `/${name}`)).toEqual({ status: 201, body: { product: name, stockLeft: 1 } });
    expect(await ask('POST', `/${name}`)).toEqual({ status: 201, body: { product: name, stockLeft: 0 } });
    expect(await ask('POST', `/${name}`)).toMatchObject({ status: 410, body: { message: `${name} is sold out.` } });
    expect(await stockOf(name)).toEqual({ name, stock: 0, sold: 2 });

    await ask('PUT', `/stock/${name}`, { stock: 5 });
    expect(await stockOf(name)).toEqual({ name, stock: 5, sold: 0 });
  });

  it.each([
    ['redisLock', 'REDIS_URL'],
    ['redisLockUnfenced', 'REDIS_URL'],
    ['zkLock', 'ZOOKEEPER_SERVERS'],
    ['zkLockUnfenced', 'ZOOKEEPER_SERVERS'],
    ['pessimistic', 'DATABASE_URL'],
  ])('/%s asks for %s, and sells nothing', async (name, variable) => {
    const message = expect.stringContaining(variable);
    expect(await ask('POST', `/${name}`)).toMatchObject({ status: 501, body: { message } });
    expect(await stockOf(name)).toEqual({ name, stock: 100, sold: 0 });
  });

  it('has no registry', async () => {
    expect((await ask('GET', '/instances')).status).toBe(501);
  });

  it.each(
    [undefined, {}, [], ...[-1, 1.5, 1e10, '', 'many', null, true, [3]].map((stock) => ({ stock }))].map((b) => [b]),
  )('refuses to reset with %j', async (body) => {
    const message = expect.stringContaining('whole number');
    expect(await ask('PUT', '/stock/zkLock', body)).toMatchObject({ status: 400, body: { message } });
  });

  it.each(['DBLOCK', 'constructor', "o'clock"])('knows no product %s', async (name) => {
    expect((await ask('GET', `/stock/${name}`)).status).toBe(404);
    expect((await ask('PUT', `/stock/${name}`, { stock: 1 })).status).toBe(404);
  });

  it.each([
    ['POST', '/dbLock', undefined, 'dbLock', { stock: 6, sold: 1 }],
    ['POST', '/dbLockUnfenced', undefined, 'dbLockUnfenced', { stock: 6, sold: 1 }],
    ['PUT', '/stock/dbLock', { stock: 1 }, 'dbLock', { stock: 1, sold: 0 }],
  ])('%s %s does not touch stock until it has the lock', async (method, path, body, product, after) => {
    await ask('PUT', `/stock/${product}`, { stock: 7 });
    await using held = await locks.acquire(`stock:${product}`);
    const answer = ask(method, path, body);
    await queued(`stock:${product}`);
    expect(await stockOf(product)).toMatchObject({ stock: 7, sold: 0 });

    await held.release();
    await answer;
    expect(await stockOf(product)).toMatchObject(after);
  });

  it('lists beside another reader, but resets only after it', async () => {
    await using reading = await locks.acquire('catalog', { mode: 'read' });
    expect((await ask('GET', '/stock')).status).toBe(200);
    const reset = ask('PUT', '/stock/noLock', { stock: 1 });
    await queued('catalog');
    await reading.release();
    expect((await reset).status).toBe(200);
  });

  it('lists only after a writer', async () => {
    await using writing = await locks.acquire('catalog', { mode: 'write' });
    const listing = ask('GET', '/stock');
    await queued('catalog');
    await writing.release();
    expect((await listing).status).toBe(200);
  });

  it('exports as the third, but not as the fourth', async () => {
    const key = 'StockService.exportSales';
    await using _first = await locks.acquire(key, { permits: 3 });
    await using _second = await locks.acquire(key, { permits: 3 });
    expect((await ask('GET', '/sales')).status).toBe(200);
    await using third = await locks.acquire(key, { permits: 3 });
    const exported = ask('GET', '/sales');
    await queued(key, true);
    await third.release();
    expect((await exported).status).toBe(200);
  });
});

it.concurrent.for([
  [{ DATABASE_URL: 'oracle://shop:hunter2@127.0.0.1/shop' }, /DATABASE_URL must start with postgres/],
  [{ DATABASE_URL: 'mysql://shop:hunter2@127.0.0.1:port/shop' }, /DATABASE_URL is not a valid URL/],
  [{ PORT: 'http' }, /PORT is "http"/],
  [{ LOCK_LEASE: 'soon' }, /"lease" is "soon"/],
] as const)('the sample does not start with %j', async ([settings, message], { expect }) => {
  using data = tempDir();
  const { code, output } = await run(MAIN, { DATA_DIR: data.path, ...settings }).ended;
  expect(output).toMatch(message);
  expect(output).not.toContain('hunter2');
  expect(code).toBe(1);
});

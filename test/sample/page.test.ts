import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { type Browser, chromium, type Page } from 'playwright-core';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { call, expectOk } from '../../sample-app/demo/http.js';
import { findProgram, lacks, until } from '../support/index.js';
import { type Command, run, START, survivors } from './support.js';

describe.skipIf(lacks('chromium', 'redis-server'))('the page of npm start', { timeout: 90_000 }, () => {
  let sample: Command;
  let url: string;
  let browser: Browser;
  let page: Page;
  const requested: string[] = [];
  const problems: string[] = [];

  beforeAll(async () => {
    sample = run(['npm', 'start']);
    url = (await sample.printed(/Open (\S+) to watch/))[1]!;
    browser = await chromium.launch({
      executablePath: findProgram('chromium'),
      args: ['--disable-gpu', '--disable-quic'],
    });
    page = await browser.newPage({ viewport: { width: 1100, height: 720 } });
    page.on('request', (request) => requested.push(request.url()));
    page.on('pageerror', (error) => problems.push(error.message));
    page.on('console', (message) => message.type() === 'error' && problems.push(message.text()));
    await page.goto(url);
  }, 120_000);
  afterAll(async () => {
    await browser?.close();
    await sample.signal('SIGTERM');
  });

  const click = async (route: string, name: string) => {
    await page.getByLabel('Route').selectOption(route);
    await page.getByRole('button', { name }).click();
  };
  const settled = () => page.locator('#burst:enabled').waitFor({ timeout: 60_000 });
  const counts = async (panel: string) => {
    const [stock, sold, oversold] = (await page.locator(`#${panel} dd`).allTextContents()).map(Number);
    return { stock, sold, oversold };
  };
  /** Where the boxes of the sales are drawn, from left to right. */
  const boxes = async (panel: string) => {
    const drawn = await page
      .locator(`#${panel} .span.holding`)
      .evaluateAll((all) => all.map((box) => ({ ...box.getBoundingClientRect().toJSON(), text: box.textContent })));
    return drawn.sort((a, b) => a.x - b.x);
  };
  const overlaps = (drawn: { x: number; width: number }[]) =>
    drawn.slice(1).filter(({ x }, n) => x < drawn[n]!.x + drawn[n]!.width - 1).length;

  it('shows a burst overselling without a lock, and taking turns with one', async () => {
    await click('redisLock', 'Fire a burst');
    await settled();

    const control = await counts('control');
    expect(control.oversold).toBeGreaterThan(0);
    expect(await expectOk('GET', `${url}/stock/noLock`)).toMatchObject({ sold: 10 + control.oversold! });
    expect(await page.locator('#control .span.oversold').count()).toBe(control.oversold);
    expect(overlaps(await boxes('control'))).toBeGreaterThan(0);

    const turns = await boxes('guarded');
    expect(await counts('guarded')).toEqual({ stock: 0, sold: 10, oversold: 0 });
    expect(turns.map(({ text }) => text).join(' ')).toBe('10 9 8 7 6 5 4 3 2 1 0 0 0 0');
    expect(overlaps(turns)).toBe(0);
    expect(new Set(turns.map(({ y }) => y)).size).toBe(4);
  });

  it('shows the freeze as it happens, and the fence refusing the stale write', async () => {
    await click('redisLock', 'Freeze the holder');
    await page.getByText('Instance 2 is frozen').waitFor();
    expect((await call('POST', `${url}/watch/burst?route=noLock`)).status).toBe(409);
    await settled();

    expect(await page.locator('#guarded .flag').innerText()).toBe('stale write refused');
    expect(await page.locator('#guarded .span.lost').count()).toBe(1);
    expect(await counts('guarded')).toEqual({ stock: 0, sold: 10, oversold: 0 });
    if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT, fullPage: true });
  });

  it('shows the same freeze overselling without the fence', async () => {
    await click('redisLockUnfenced', 'Freeze the holder');
    await settled();

    expect(await page.locator('#guarded .flag').innerText()).toBe('stale write landed');
    expect((await counts('guarded')).oversold).toBeGreaterThan(0);
  });

  it('offers nothing that cannot run', async () => {
    await page.getByLabel('Route').selectOption('noLock');
    expect(await page.getByRole('button', { name: 'Freeze the holder' }).isDisabled()).toBe(true);
    expect(await page.locator('option[value=pessimistic]:disabled').textContent()).toContain('DATABASE_URL');
    const statuses = { 'route=nothing': 400, 'route=noLock&freeze': 400, 'route=pessimistic': 501 };
    for (const [query, status] of Object.entries(statuses)) {
      expect((await call('POST', `${url}/watch/burst?${query}`)).status, query).toBe(status);
    }
  });

  it("passes a load tool's purchases on, and lets none of them freeze an instance", async () => {
    await expectOk('PUT', `${url}/stock/dbLock`, { stock: 1 });
    const headers = { 'x-watch': 'yes', 'x-watch-freeze': 'afterRead' };
    expect(await call('POST', `${url}/dbLock`, { headers })).toMatchObject({ status: 201, body: { stockLeft: 0 } });
  });

  it('listens on loopback, loads nothing from elsewhere, and has no error', () => {
    expect(new URL(url).hostname).toBe('127.0.0.1');
    expect(new Set(requested.map((address) => new URL(address).origin))).toEqual(new Set([url]));
    expect(problems).toEqual([]);
  });

  it('leaves no process after Ctrl-C, even with an instance frozen', async () => {
    const started = sample.descendants();
    await click('dbLock', 'Freeze the holder');
    await page.getByText('Instance 2 is frozen').waitFor();

    await sample.signal('SIGINT');

    expect(started.filter(({ args }) => args.endsWith('watch/instance.js'))).toHaveLength(4);
    await until(() => survivors(started).length === 0);
    await page.getByText('The sample has stopped').waitFor();
  });
});

it('npm start says what to do when its port is taken', async () => {
  const taken = createServer();
  await once(taken.listen(0, '127.0.0.1'), 'listening');
  const { code, output } = await run(START, { PORT: String((taken.address() as AddressInfo).port) }).ended;
  taken.close();
  expect(output).toMatch(/EADDRINUSE.*Set PORT/);
  expect(code).toBe(1);
});

it("the page's scripts type-check", async () => {
  expect(await run(['npx', 'tsc', '-p', 'sample-app/watch/page']).ended).toEqual({ code: 0, output: '' });
});

import { LockBackendError, LockLostError, LockService, LockUsageError } from 'nestjs-distributed-lock';
import { memoryBackend } from 'nestjs-distributed-lock/testing';
import { describe, expect, it, vi } from 'vitest';
import { FENCE_LOCK } from '../../lib/core/types/lock.js';
import { cluster, pass, times, track, useFakeTimers, withWrite } from './support.js';

useFakeTimers();

describe('a reservation', () => {
  it("is not resumed in another tenant's scope", async () => {
    let tenant: string | undefined = 'x';
    const { a } = cluster({ scope: () => tenant });
    const { ticket } = (await a.reserve('k', '1m'))!;
    const found = [];
    for (tenant of ['x', 'y', undefined]) found.push((await a.resume(ticket))?.key);
    expect(found).toEqual(['k', undefined, 'k']);
  });

  it('goes to a waiter when it expires, even further away than a timer can wait', async () => {
    const { a, b } = cluster();
    await a.reserve('k', '30d');
    const next = track(b.reserve('k', '1m', { wait: Infinity }));
    await pass(30 * 86_400_000);
    expect(next.value?.key).toBe('k');
  });

  it('goes to one of many, outlives its process, and ends on time with a higher token to follow', async () => {
    const { a, b, c } = cluster();
    const tries = await Promise.all(times(10, (index) => (index % 2 ? a : b).reserve('seat', '10m')));
    const [seat, ...others] = tries.filter((each) => each !== undefined);
    expect(others).toEqual([]);
    await Promise.all([a.close(), b.close(), pass(599_999)]);
    expect(await c.reserve('seat', '1m')).toBeUndefined();
    expect(await c.resume(seat!.ticket)).toMatchObject({ key: 'seat', token: seat!.token });
    await pass(1);
    expect(await c.resume(seat!.ticket)).toBeUndefined();
    expect((await c.reserve('seat', '1m'))!.token).toBeGreaterThan(seat!.token);
  });

  it('is extended and released by its ticket alone, and keeps its token', async () => {
    const { a, b } = cluster();
    const seat = (await a.reserve('seat', '1m'))!;
    const same = (await b.resume(JSON.parse(JSON.stringify(seat)).ticket))!;
    await same.extend('5m');
    await seat.extend('1s');
    await pass(299_000);
    expect(await a.resume(seat.ticket)).toMatchObject({ token: seat.token, expiresAt: new Date(Date.now() + 1000) });
    await same.release();
    const next = (await a.reserve('seat', '1m'))!;
    await seat.release();
    await expect(seat.extend('1h')).rejects.toThrow(LockLostError);
    expect(await b.resume(next.ticket)).toBeDefined();
  });

  it.each([
    ['is about to tick', 5, 1],
    ['runs 5% fast', 60_000, 3000],
  ])("stops fencing before it ends, although the store's clock %s", async (_, durationMs, aheadMs) => {
    const { a, b } = cluster();
    const seat = (await a.reserve('seat', durationMs))!;
    const fencing = await seat[FENCE_LOCK]();
    await pass(durationMs * 0.6);
    fencing.assertHeld();
    await pass(durationMs * 0.4 - aheadMs);
    vi.setSystemTime(Date.now() + aheadMs);
    expect(await b.resume(seat.ticket)).toBeUndefined();
    expect(() => fencing.assertHeld()).toThrow(LockLostError);
  });

  it('does not fence for the time of the next reservation, which shared its round trip', async () => {
    const { a } = cluster();
    const seat = (await a.reserve('seat', '1s'))!;
    const same = (await a.resume(seat.ticket))!;
    const fencing = track(seat[FENCE_LOCK]());
    const [, next] = await Promise.all([same.release(), a.reserve('seat', '1h')]);
    await pass(0);
    expect(fencing.error).toBeInstanceOf(LockLostError);
    expect(seat.expiresAt.getTime()).toBeLessThan(next!.expiresAt.getTime());
  });

  it('is not found by a ticket that is changed or made up', async () => {
    const { a } = cluster();
    const { ticket } = (await a.reserve('é /?', '1m'))!;
    expect(ticket).toBe(encodeURIComponent(ticket));
    const changed = [...ticket].map(
      (letter, at) => ticket.slice(0, at) + (letter === 'A' ? 'B' : 'A') + ticket.slice(at + 1),
    );
    for (const wrong of [...changed, '', 'seat', `.AA.${'x'.repeat(22)}`])
      expect(await a.resume(wrong)).toBeUndefined();
    await expect(a.resume(undefined as never)).rejects.toThrow(LockUsageError);
  });

  it('waits, if told to, for a release or for the expiry', async () => {
    const { a, b } = cluster();
    const seat = (await a.reserve('seat', '1m'))!;
    const [short, long] = [1000, '5m'].map((wait) => track(b.reserve('seat', '1m', { wait })));
    await pass(2000);
    expect([short, long!.settled]).toEqual([{ settled: true, value: undefined }, false]);
    await seat.release();
    await pass(0);
    expect(long!.value).toBeDefined();
    const afterExpiry = track(a.reserve('seat', '1m', { wait: '5m' }));
    await pass(60_000);
    expect(afterExpiry.value).toBeDefined();
  });

  it('is resumed on the back end that made it, and is unrelated to a lock', async () => {
    const locks = new LockService({ backends: { one: memoryBackend(), two: memoryBackend() }, defaultBackend: 'one' });
    const seat = (await locks.reserve('seat', '1m', { backend: 'two' }))!;
    expect(await locks.resume(seat.ticket)).toBeDefined();
    expect(await locks.tryWithLock('seat', () => 'free', { backend: 'two' })).toBe('free');
  });

  it('is an error, and never "taken" or "ended", while the store is down', async () => {
    const { backend, a } = cluster({ wait: 2000 });
    const seat = (await a.reserve('seat', '1m'))!;
    backend.goDown();
    const calls = [a.reserve('other', '1m'), a.resume(seat.ticket), seat.extend('1h'), seat.release()];
    const states = calls.map((call) => track<unknown>(call));
    await pass(2000);
    expect(states.map(({ error }) => error)).toEqual(Array(4).fill(expect.any(LockBackendError)));
  });

  it('is given back if the caller left while the write was on its way', async () => {
    const { backend, b } = cluster();
    const cancel = new AbortController();
    const slow = withWrite(backend, (send) => (cancel.abort('stop'), send()));
    const call = track(new LockService({ backend: slow }).reserve('seat', '1h', { signal: cancel.signal }));
    await pass(10);
    expect(call.error).toBe('stop');
    expect(await b.reserve('seat', '1h')).toBeDefined();
  });
});

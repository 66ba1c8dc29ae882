import { Logger } from '@nestjs/common';
import { type Claim, LockOverloadError, LockService, LockTimeoutError, type LockStore } from 'nestjs-distributed-lock';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import { Pending, times } from '../../lib/testing/tools.js';

Logger.overrideLogger(false);
beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

const PAST_WINDOW_MS = 11;
const settle = () => vi.advanceTimersByTimeAsync(0);

/** A store that answers only what the test tells it to. */
function scripted() {
  const claims: Claim[] = [];
  const released: Claim[] = [];
  const store = {
    enqueue: (claim: Claim) => void claims.push(claim),
    release: async (claim: Claim) => void released.push(claim),
    inspect: async () => ({ holders: [], waiters: [] }),
  } as unknown as LockStore;
  const locks = new LockService({ backend: { type: 'test', open: () => store } });
  const confirm = (index: number) => claims[index].confirm(performance.now(), 10_000);
  const grant = (index: number) => (confirm(index), claims[index].grant(BigInt(index + 1)));
  /** A holder, and callers behind it whose claims the store has put side by side. */
  async function line(...options: object[]) {
    const calls = [];
    for (const [index, each] of options.entries()) {
      calls.push(new Pending(locks.acquire('k', each)));
      await vi.advanceTimersByTimeAsync(PAST_WINDOW_MS);
      confirm(index);
      if (index === 0) grant(0);
      else claims[index].follows(claims[index - 1].id);
    }
    return calls;
  }
  return { locks, claims, released, confirm, grant, line };
}

describe('neighbours', () => {
  it('take at most 64 turns under one claim, so that their tokens stay below the next claim’s', async () => {
    const { claims, released, line } = scripted();
    const calls = await line(...Array.from({ length: 65 }, () => ({})));
    for (const [turn, call] of calls.slice(0, 64).entries()) {
      const lock = await call.outcome();
      expect(lock.token).toBe(64n + BigInt(turn));
      await lock.release();
    }
    await settle();
    expect(calls[64].settled).toBe(false);
    expect(released).toEqual([...claims.slice(1, 64), claims[0]]);
  });

  it.each([[{ label: 'other' }], [{ mode: 'write' }], [{ mode: 'read' }], [{ minHold: 5 }]])(
    'are not served under a claim that asks for something else than %j, nor past it',
    async (options) => {
      const { claims, released, line } = scripted();
      const [first, ...rest] = await line({}, options, {});
      await (await first.outcome()).release();
      await settle();
      expect(rest.map(({ settled }) => settled)).toEqual([false, false]);
      expect(released).toEqual([claims[0]]);
    },
  );

  it('stay apart when the claim between them leaves, if a stranger stood next to that', async () => {
    const { locks, claims, confirm, line } = scripted();
    const [first] = await line({});
    const cancel = new AbortController();
    void new Pending(locks.acquire('k', { signal: cancel.signal }));
    await vi.advanceTimersByTimeAsync(PAST_WINDOW_MS);
    const last = new Pending(locks.acquire('k'));
    confirm(2);
    claims[2].follows(claims[1].id);
    cancel.abort();
    await (await first.outcome()).release();
    await settle();
    expect(last.settled).toBe(false);
  });

  it('get no turn under a claim that the store has passed over', async () => {
    const { locks, claims, grant, line } = scripted();
    const [first] = await line({});
    const [second, third] = [new Pending(locks.acquire('k')), new Pending(locks.acquire('k'))];
    claims[1].follows(claims[0].id);
    grant(1);
    await second.outcome();
    await (await first.outcome()).release();
    await settle();
    expect(third.settled).toBe(false);
  });

  it('get no permit past holders whom a larger number has let in', async () => {
    const { grant, line } = scripted();
    const [first, second, third, last] = await line({ permits: 2 }, { permits: 4 }, { permits: 4 }, { permits: 2 });
    grant(1);
    grant(2);
    await Promise.all([second.outcome(), third.outcome()]);
    await (await first.outcome()).release();
    await settle();
    expect(last.settled).toBe(false);
  });

  it('get no turn under a claim whose lease is nearly over', async () => {
    const { claims, released, line } = scripted();
    const [first, second] = await line({}, {});
    await vi.advanceTimersByTimeAsync(6000);
    await (await first.outcome()).release();
    await settle();
    expect([second.settled, released]).toEqual([false, [claims[0]]]);
  });
});

describe('callers who share permits', () => {
  it('find the key busy, though a later caller’s claim has no answer yet', async () => {
    const { locks, confirm } = scripted();
    const early = locks.acquire('k', { permits: 2, wait: 8 }).catch((error) => error);
    confirm(0);
    await vi.advanceTimersByTimeAsync(5);
    void new Pending(locks.acquire('k', { permits: 2 }));
    await vi.advanceTimersByTimeAsync(200);
    expect(await early).toBeInstanceOf(LockTimeoutError);
  });

  it('keep their place when the holders are evicted, and get no turn under a lost claim', async () => {
    const { locks, claims, released, confirm, grant } = scripted();
    const [first, second, next, last] = times(4, () => new Pending(locks.acquire('k', { permits: 2 })));
    grant(0);
    grant(1);
    confirm(2);
    await Promise.all([first.outcome(), second.outcome()]);
    claims[0].drop('evicted');
    claims[1].drop('evicted');
    await settle();
    expect(released.map((claim) => claims.indexOf(claim))).toEqual([0, 1]);
    expect([next.settled, last.settled]).toEqual([false, false]);
    grant(2);
    grant(3);
    for (const call of [next, last]) (await call.outcome()).assertHeld();
  });

  it('keep their claims when the store has no room for a later one', async () => {
    const { locks, claims, released, grant } = scripted();
    const [early, late] = [locks.acquire('k', { permits: 2 }), locks.acquire('k', { permits: 2 })];
    claims[1].fail(new LockOverloadError('full'));
    await expect(late).rejects.toThrow(LockOverloadError);
    grant(0);
    (await early).assertHeld();
    expect(released).toEqual([claims[1]]);
  });
});

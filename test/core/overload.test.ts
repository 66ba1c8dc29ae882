import { Logger } from '@nestjs/common';
import {
  type Claim,
  LockBackendError,
  LockService,
  type LockStore,
  LockTimeoutError,
  type StoreContext,
} from 'nestjs-distributed-lock';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import { Random } from '../faults/random.js';
import { pass, sleep, track } from '../recipes/support.js';

Logger.overrideLogger(false);
beforeEach(() => {
  vi.useFakeTimers();
  const random = new Random('overload');
  vi.spyOn(Math, 'random').mockImplementation(() => random.between(0, 1));
});
afterEach(() => void (vi.useRealTimers(), vi.restoreAllMocks()));

const ONE_WAY_MS = 40;
const travel = () => sleep(ONE_WAY_MS);

/** Applications that share one exclusive key in a store 80 ms away. */
function distantApplications(count: number): LockService[] {
  const queue: Claim[] = [];
  const since = new Map<Claim, Date>();
  let token = 0n;
  function grantFirst() {
    const [first] = queue;
    if (!first || since.has(first)) return;
    since.set(first, new Date());
    const granted = ++token;
    void travel().then(() => first.grant(granted));
  }
  async function request<T>(act: () => T): Promise<T> {
    await travel();
    const result = act();
    grantFirst();
    await travel();
    return result;
  }
  const holders = () => queue.slice(0, 1).map((claim) => ({ mode: claim.mode, host: 'h', since: since.get(claim) }));
  const store = {
    async enqueue(claim: Claim) {
      const sentAtMonoMs = performance.now();
      const previous = await request(() => queue[queue.push(claim) - 2]);
      if (previous) claim.follows(previous.id);
      claim.confirm(sentAtMonoMs, Infinity);
    },
    release: (claim: Claim) => request(() => void queue.splice(queue.indexOf(claim), 1)),
    inspect: () => request(() => ({ holders: holders(), waiters: [] })),
  } as unknown as LockStore;
  return Array.from({ length: count }, () => new LockService({ backend: { type: 'test', open: () => store } }));
}

/** Makes a call every `everyMs` for 20 s, and gives how each ended and how long it waited for that. */
async function stream(everyMs: number, call: (index: number, work: () => void) => Promise<unknown>) {
  const ends: { index: number; waitedMs: number; error?: unknown }[] = [];
  for (let index = 0; index < 20_000 / everyMs; index++) {
    const askedAtMonoMs = performance.now();
    const end = (error?: unknown) => void ends.push({ index, waitedMs: performance.now() - askedAtMonoMs, error });
    call(index, () => end()).catch(end);
    await vi.advanceTimersByTimeAsync(everyMs);
  }
  await vi.advanceTimersByTimeAsync(5000);
  expect(ends).toHaveLength(20_000 / everyMs);
  return ends;
}

it.each([
  [2, 20],
  [16, 16],
])('goes on serving when %d applications ask every %d ms, far more than the key can take', async (count, everyMs) => {
  const applications = distantApplications(count);
  const ends = await stream(everyMs, (index, work) => applications[index % count].withLock('k', work, { wait: 2000 }));
  const late = ends.filter(({ index }) => index * everyMs >= 8000 && index * everyMs < 18_000);
  // Ten seconds have room for 125 hand-offs.
  expect(late.filter(({ error }) => !error).length).toBeGreaterThan(40);
  expect(ends.filter(({ error }) => error && !(error instanceof LockTimeoutError))).toEqual([]);
  expect(Math.max(...ends.map(({ waitedMs }) => waitedMs))).toBeLessThanOrEqual(2000 + 12 * 80 + 1);
});

it('goes on serving when no application ever has two calls waiting', async () => {
  const applications = distantApplications(32);
  // Each asks every 640 ms.
  const ends = await stream(20, (index, work) => applications[index % 32].withLock('k', work, { wait: 500 }));
  expect(ends.filter(({ index, error }) => index >= 400 && index < 900 && !error).length).toBeGreaterThan(20);
});

it('ends waits on time behind a holder that does not move', async () => {
  const [a, b] = distantApplications(2);
  void a.acquire('k', { maxHold: Infinity });
  const ends = await stream(100, (_, work) => b.withLock('k', work, { wait: 2000 }));
  expect(new Set(ends.map(({ waitedMs }) => waitedMs))).toEqual(new Set([2000]));
});

it('keeps up with 50 calls a second from two methods of one application', async () => {
  const [locks] = distantApplications(1);
  const ends = await stream(20, (index, work) => locks.withLock('k', work, { label: index % 2 ? 'sell' : 'restock' }));
  expect(ends.filter(({ error, waitedMs }) => error || waitedMs > 1000)).toEqual([]);
});

/** The key `a` has another holder at each look. Any other key is free, and `withReplica` takes a second round trip. */
function movingStore(roundTripMs: number, { withReplica = false } = {}) {
  const claims: Claim[] = [];
  const link = { context: undefined as unknown as StoreContext };
  let looks = 0;
  const store = {
    async enqueue(claim: Claim) {
      const sentAtMonoMs = performance.now();
      claims.push(claim);
      await sleep(roundTripMs);
      claim.confirm(sentAtMonoMs, Infinity);
      if (claim.key === 'a') return;
      if (withReplica) {
        claim.holdBack('no replica has acknowledged');
        await sleep(roundTripMs);
      }
      claim.grant(1n);
    },
    release: async () => {},
    inspect: () =>
      sleep(roundTripMs).then(() => ({
        holders: [{ mode: 'exclusive', host: 'h', since: new Date(++looks) }],
        waiters: [],
      })),
    // Like a SCAN of a large Redis, which is many quick round trips.
    list: () => sleep(1000).then(() => []),
  } as unknown as LockStore;
  const locks = new LockService({ backend: { type: 'test', open: (context) => ((link.context = context), store) } });
  return { locks, claims, link };
}

describe('a waiter that stays past its deadline', () => {
  // The median draw: a stay of 1.04 round trips.
  beforeEach(() => void vi.spyOn(Math, 'random').mockReturnValue(0.5));

  it.each([80, 200])('gets its second key, which is free, on a link of %d ms', async (roundTripMs) => {
    const { locks, claims } = movingStore(roundTripMs);
    track(locks.acquire('a', { wait: 1900 }));
    await pass(2 * roundTripMs);
    const both = track(locks.acquire(['a', 'b'], { wait: 2000 }));
    await pass(2000 + 0.75 * roundTripMs);
    claims[1].grant(1n);
    await pass(2000);
    expect(both.value?.keys).toEqual(['a', 'b']);
  });

  it('does not call its second key busy, for which the store is down', async () => {
    const { locks, claims, link } = movingStore(80);
    track(locks.acquire('a', { wait: 1900 }));
    await pass(100);
    const both = track(locks.acquire(['a', 'b'], { wait: 2000 }));
    link.context.reportOutage(new Error('this shard is down'), ({ key }) => key === 'b');
    await pass(2040);
    claims[1].grant(1n);
    await pass(2000);
    expect(both.error).toBeInstanceOf(LockBackendError);
  });

  it('runs over by at most 1.5 s in all', async () => {
    const { locks, claims } = movingStore(1300);
    track(locks.acquire('a', { wait: 1000 }));
    await pass(10_000);
    track(locks.acquire('a', { wait: 2000 }));
    await pass(1000);
    const both = track(locks.acquire(['a', 'b'], { wait: 2000 }));
    await pass(3300);
    claims[2].grant(1n);
    await pass(10);
    expect([both.settled, claims[3].key]).toEqual([false, 'b']);
    await pass(190);
    expect(both.error).toBeInstanceOf(LockTimeoutError);
    expect(both.error.message).toMatch('The keys before "b" took all 2000 ms');
  });

  it('gets three further keys that are free', async () => {
    const { locks, claims } = movingStore(200);
    track(locks.acquire('a', { wait: 1900 }));
    await pass(400);
    const all = track(locks.acquire(['a', 'b', 'c', 'd'], { wait: 2000 }));
    await pass(1700 + 290);
    claims[1].grant(1n);
    await pass(600);
    expect(all.value?.keys).toHaveLength(4);
  });

  it('gets a further key whose grant waits for a replica', async () => {
    const { locks, claims } = movingStore(60, { withReplica: true });
    track(locks.acquire('a', { wait: 1900 }));
    await pass(120);
    const both = track(locks.acquire(['a', 'b'], { wait: 2000 }));
    await pass(1990);
    claims[1].grant(1n);
    await pass(600);
    expect([both.error, both.value?.keys]).toEqual([undefined, ['a', 'b']]);
  });

  it('does not stay because the key had another holder an hour ago', async () => {
    const { locks } = movingStore(80);
    track(locks.acquire('a', { wait: 500 }));
    await pass(3_600_000);
    const call = track(locks.acquire('a', { wait: 2000 }));
    await pass(2000);
    expect(call.error).toBeInstanceOf(LockTimeoutError);
  });

  it('ends on time on a link of 1 ms, although a list() took long', async () => {
    const { locks } = movingStore(1);
    track(locks.acquire('a', { wait: 1900 }));
    await pass(100);
    const call = track(locks.acquire('a', { wait: 2000 }));
    await pass(100);
    track(locks.list(''));
    await pass(1900 + 100 + 12);
    expect(call.settled).toBe(true);
  });
});

/** Every key is free. The store answers for `a` after `stallMs`, and never again. */
function failingStore(stallMs: number) {
  const never = () => new Promise(() => {});
  const store = {
    async enqueue(claim: Claim) {
      const sentAtMonoMs = performance.now();
      await (claim.key === 'a' ? sleep(stallMs) : never());
      claim.confirm(sentAtMonoMs, 10_000);
      claim.grant(1n);
    },
    release: async () => {},
    inspect: never,
  } as unknown as LockStore;
  return new LockService({ backend: { type: 'test', open: () => store } });
}

it.each(['acquire', 'tryAcquire'] as const)('%s blames a store that stalls and then goes silent', async (method) => {
  const call = track(failingStore(900)[method](['a', 'b'], { wait: 1000 }));
  await pass(2501);
  expect(call).toEqual({ settled: true, error: expect.any(LockBackendError) });
});

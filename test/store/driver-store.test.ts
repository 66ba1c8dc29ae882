import { type Claim, type ClaimRequest, type Clock, type DriverOptions, DriverStore } from 'nestjs-distributed-lock';
import { LockBackendError, LockOverloadError, type DriverHost, type StoreDriver } from 'nestjs-distributed-lock';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import { Throttle } from '../../lib/store/client/throttle.js';
import { systemClock } from '../../lib/store/clock.js';
import { Pending, times } from '../../lib/testing/tools.js';

const LEASE_MS = 10_000;
const advance = (ms = 0) => vi.advanceTimersByTimeAsync(ms);

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

function claimOf(id: string) {
  const calls = { confirm: vi.fn(), grant: vi.fn(), holdBack: vi.fn(), refuse: vi.fn(), drop: vi.fn(), fail: vi.fn() };
  const fields = {
    id,
    key: id,
    kind: 'lock',
    mode: 'exclusive',
    permits: 1,
    tryOnly: false,
    label: undefined,
  } as const;
  return { ...fields, ...calls } satisfies Claim;
}

/** A store whose every request the test answers or fails by hand. The reply is the token, for all of its claims. */
async function setUp(options: DriverOptions = {}, clock?: Clock) {
  const sent: { ids: string; answer(token?: bigint): void; reject(error: Error): void }[] = [];
  const idsOf = ({ releases, renewals, enqueues }: ClaimRequest) =>
    [releases, renewals, enqueues].map((list) => list.map(({ claim }) => claim.id).join()).join('|');
  const driver = {
    connect: vi.fn<() => void | Promise<void>>(),
    send: (request) => new Promise((answer, reject) => sent.push({ ids: idsOf(request), answer, reject })),
    receive(token, { releases, renewals, enqueues, sentAtMonoMs }) {
      for (const tracked of releases) tracked.missingAtRelease();
      for (const tracked of [...renewals, ...enqueues]) tracked.found(token, sentAtMonoMs);
    },
    inspect: vi.fn(() => new Promise<never>(() => {})),
    evict: vi.fn(async () => {}),
    list: async () => [],
    ping: async () => {},
  } satisfies StoreDriver<bigint | undefined>;
  const reports = { reportOutage: vi.fn(), reportRecovery: vi.fn(), warn: vi.fn() };
  const context = { owner: { id: 'o', host: 'h', pid: 1 }, leaseMs: LEASE_MS, renewEveryMs: LEASE_MS / 4, clock };
  const store = new DriverStore({ ...context, ...reports }, driver, { gather: 'tick', ...options });
  const last = () => sent.at(-1)!;
  const answer = async (token?: bigint) => (await advance(), last().answer(token), advance());
  const reject = async (error = new Error('reset')) => (await advance(), last().reject(error), advance());
  const enqueue = (id: string) => {
    const claim = claimOf(id);
    store.enqueue(claim);
    return claim;
  };
  const refuseConnections = (error = new Error('refused')) => driver.connect.mockRejectedValue(error);
  await answer();
  sent.length = 0;
  return { store, driver, sent, last, answer, reject, enqueue, refuseConnections, ...reports };
}

describe('load', () => {
  it('sends releases and renewals ahead of a burst of new claims, in bounded requests', async () => {
    const { store, sent, last, answer, enqueue } = await setUp({ maxPerRequest: 3, silenceMs: Infinity });
    const [leaving] = [enqueue('leaving'), enqueue('staying')];
    await answer(1n);
    times(1000, (i) => enqueue(`n${i}`));
    await advance(LEASE_MS / 4);
    void store.release(leaving);
    await advance();
    expect(sent).toHaveLength(2);
    await answer();
    expect(last().ids).toBe('leaving|staying,n0|');
  });

  it('sends a claim no more often because its answer is slow', async () => {
    const { sent, answer, enqueue } = await setUp({ maxInFlight: 16, silenceMs: Infinity });
    enqueue('a');
    await advance(LEASE_MS);
    await answer();
    expect(sent.map(({ ids }) => ids)).toEqual(['||a', '|a|']);
  });

  it('refuses a claim past its limit, and takes one again after a release', async () => {
    const { store, enqueue } = await setUp({ maxClaims: 1 });
    const first = enqueue('a');
    expect(enqueue('b').fail).toHaveBeenCalledWith(expect.any(LockOverloadError));
    void store.release(first);
    expect(enqueue('c').fail).not.toHaveBeenCalled();
  });

  it('is unhealthy while it has as many claims as it takes', async () => {
    const { store, enqueue } = await setUp({ maxClaims: 1 });
    const claim = enqueue('a');
    await expect(store.ping()).rejects.toThrow('the most that this back end takes');
    void store.release(claim);
    await store.ping();
  });

  it('runs 32 queries at a time, and no eviction whose caller has been told of a failure', async () => {
    const { store, driver } = await setUp();
    const target = { key: 'k', kind: 'lock' } as const;
    const queries = Promise.allSettled([...times(100, () => store.inspect(target, false)), store.evict(target)]);
    await advance(LEASE_MS);
    expect((await queries).filter(({ status }) => status === 'rejected')).toHaveLength(101);
    expect([driver.inspect.mock.calls.length, driver.evict.mock.calls.length]).toEqual([32, 0]);
  });

  it('starts the requests that wait for room in their order, urgent ones first, also after one has failed', async () => {
    const [throttle, started] = [new Throttle(1), [] as string[]];
    const run = (name: string) =>
      throttle.run(() => Promise.reject(new Error(String(started.push(name)))), name.endsWith('!'));
    await Promise.allSettled(['a', 'b', 'c!', 'd', 'e!'].map(run));
    await Promise.allSettled(['f', 'g'].map(run));
    expect(started).toEqual(['a', 'c!', 'e!', 'b', 'd', 'f', 'g']);
  });

  it('has no timer left once it is idle', async () => {
    const { store, answer, enqueue } = await setUp();
    const claim = enqueue('a');
    await answer(1n);
    void store.release(claim);
    await answer();
    await advance(LEASE_MS);
    expect(vi.getTimerCount()).toBe(0);
  });
});

describe('failures', () => {
  it('sends unanswered claims again in their order, and calls only the second failure an outage', async () => {
    const { last, reject, enqueue, reportOutage } = await setUp();
    enqueue('a');
    await advance();
    enqueue('b');
    await reject();
    await advance(10);
    expect([last().ids, reportOutage.mock.calls.length]).toEqual(['||a,b', 0]);
    await reject();
    expect(reportOutage).toHaveBeenCalledOnce();
  });

  it.each([
    [0, [10, 20, 40, 80, 160, 320, 500, 500]],
    [1, [5, 10, 20, 40, 80, 160, 250, 250]],
  ])('backs off by the clock that it is given, whose random number is %d', async (random, pauses) => {
    const { driver, reject, enqueue } = await setUp({}, { ...systemClock, random: () => random });
    const moments = [performance.now()];
    driver.connect.mockImplementation(async () => {
      moments.push(performance.now());
      throw new Error('refused');
    });
    enqueue('a');
    await reject();
    await advance(2000);
    expect(times(8, (i) => moments[i + 1]! - moments[i]!)).toEqual(pauses);
  });

  it('ignores a reply that comes after its request was given up as silent', async () => {
    const { sent, enqueue, reportOutage } = await setUp();
    const claim = enqueue('a');
    await advance(LEASE_MS * 0.29);
    expect(reportOutage).not.toHaveBeenCalled();
    await advance(LEASE_MS * 0.1);
    expect(reportOutage).toHaveBeenCalledOnce();
    sent[0]!.answer(1n);
    await advance();
    expect(claim.grant).not.toHaveBeenCalled();
  });

  it.each(['connect', 'send'])(
    'renews in time after an outage of a third of a lease, though a %s at its end is never answered',
    async (hanging) => {
      // A process whose clock is 5% fast counts 0.35 leases for it.
      const outageMs = LEASE_MS * 0.35;
      const { driver, last, answer, reject, enqueue, refuseConnections } = await setUp();
      const claim = enqueue('held');
      await answer(1n);
      // The worst moment: the first renewal fails.
      await advance(LEASE_MS / 4);
      refuseConnections();
      await reject();
      await advance(outageMs - 1);
      const [host] = driver.connect.mock.lastCall as unknown as [DriverHost];
      driver.connect.mockReset();
      if (hanging === 'connect') driver.connect.mockReturnValueOnce(new Promise(() => {}));
      host.reconnect();
      await advance();
      const unanswered = last();

      await advance(LEASE_MS * 0.65 - outageMs - 1);

      expect(last()).not.toBe(unanswered);
      await answer(1n);
      expect(claim.confirm).toHaveBeenCalledTimes(2);
    },
  );

  it('gives a store that seems silent again and again more time', async () => {
    const { sent, enqueue } = await setUp({ silenceMs: 1000 });
    enqueue('a');
    // The limits are 1, 1, 2, 3, 4, 4 and 4 s. Whatever the random pauses, the seventh try is under way by then.
    await advance(18_000);
    expect(sent).toHaveLength(7);
  });

  it('fails waiters at once on a permanent error, and logs in again only for a caller', async () => {
    const { store, driver, reject, enqueue, refuseConnections } = await setUp();
    const [wrongPassword, early] = [new LockBackendError('wrong password'), enqueue('early')];
    refuseConnections(wrongPassword);
    await advance();
    const late = enqueue('late');
    await reject(wrongPassword);
    expect([early.fail.mock.calls, late.fail.mock.calls]).toEqual([[[wrongPassword]], []]);
    await advance(10);
    expect(late.fail).toHaveBeenCalledOnce();
    for (const claim of [early, late]) void store.release(claim);
    await advance(3 * LEASE_MS);
    driver.connect.mockClear();
    await advance(10 * LEASE_MS);
    expect(driver.connect).not.toHaveBeenCalled();
    await expect(store.ping()).rejects.toBe(wrongPassword);
  });

  it('leaves nobody waiting for a second attempt that, without back-off, never comes', async () => {
    const { store, answer, reject, enqueue, reportOutage } = await setUp({ backoff: false });
    const claim = enqueue('a');
    await answer(1n);
    const released = new Pending(store.release(claim));
    await reject();
    expect([released.settled, reportOutage.mock.calls.length]).toEqual([true, 1]);
  });

  it('is unhealthy while it can connect and its requests fail', async () => {
    const { store, reject, enqueue } = await setUp();
    enqueue('a');
    await reject();
    const ping = store.ping().catch((error: Error) => error.message);
    await advance(10);
    await reject(new Error('read only'));
    expect(await ping).toBe('read only');
  });

  it.each([
    ['a waiter again', undefined],
    ['a holder with another token', 2n],
  ])('drops a holder that the store shows as %s', async (_, token) => {
    const { answer, enqueue } = await setUp();
    const claim = enqueue('a');
    await answer(1n);
    await advance(LEASE_MS / 4);
    await answer(token);
    expect([claim.drop.mock.calls.length, claim.confirm.mock.calls.length]).toEqual([1, 1]);
  });
});

describe('a release', () => {
  it('tells its holder of a missing claim on the first attempt only', async () => {
    const { store, answer, reject, enqueue } = await setUp();
    const [first, second] = [enqueue('a'), enqueue('b')];
    await answer(1n);
    void store.release(first);
    await answer();
    void store.release(second);
    await reject();
    await advance(10);
    await answer();
    expect([first.drop.mock.calls.length, second.drop.mock.calls.length]).toEqual([1, 0]);
  });

  it.each([
    [1.9, 'a||'],
    [2.1, '||'],
  ])('frees its caller in an outage, which after %d leases is followed by %s', async (leases, ids) => {
    const { store, driver, last, answer, reject, enqueue, refuseConnections } = await setUp();
    const claim = enqueue('a');
    await answer(1n);
    refuseConnections();
    const released = new Pending(store.release(claim));
    await reject();
    await advance(10);
    expect(released.settled).toBe(true);
    await advance(leases * LEASE_MS);
    driver.connect.mockReset();
    await advance(500);
    expect(last().ids).toBe(ids);
  });

  it('is repeated for a lease if a delayed request may still store the claim', async () => {
    const { store, sent, answer, reject, enqueue } = await setUp();
    const claim = enqueue('a');
    await reject();
    void store.release(claim);
    for (let round = 0; round < 10; round++) await advance(LEASE_MS / 4).then(() => answer());
    expect(sent.map(({ ids }) => ids)).toEqual(['||a', ...times(4, () => 'a||')]);
  });

  it('keeps close waiting for a second at most', async () => {
    const { store, answer, enqueue } = await setUp();
    const claim = enqueue('a');
    await answer(1n);
    void store.release(claim);
    const closed = new Pending(store.close());
    await advance(999);
    expect(closed.settled).toBe(false);
    await advance(1);
    expect([closed.settled, vi.getTimerCount()]).toEqual([true, 0]);
  });
});

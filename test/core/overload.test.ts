import { Logger } from '@nestjs/common';
import { type Claim, LockService, type LockStore, LockTimeoutError } from 'nestjs-distributed-lock';
import { afterEach, beforeEach, expect, it, vi } from 'vitest';
import { Random } from '../faults/random.js';

Logger.overrideLogger(false);
beforeEach(() => {
  vi.useFakeTimers();
  const random = new Random('overload');
  vi.spyOn(Math, 'random').mockImplementation(() => random.between(0, 1));
});
afterEach(() => void (vi.useRealTimers(), vi.restoreAllMocks()));

const ONE_WAY_MS = 40;
const travel = () => new Promise((resolve) => setTimeout(resolve, ONE_WAY_MS));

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

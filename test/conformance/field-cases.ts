import assert from 'node:assert/strict';
import type { AcquireOptions } from 'nestjs-distributed-lock';
import type { ConformanceFixture } from 'nestjs-distributed-lock/testing';
import { describe } from 'vitest';
import { check } from '../../lib/testing/test-context.js';
import { Gauge, sleep, times, until } from '../../lib/testing/tools.js';
import { registerCases } from './describe-store.js';
import { modelCase } from './model/model-case.js';
import { assertEndsByItself } from './process-cases.js';
import { spaceOf, startWorker } from './start-worker.js';
import { trafficOf } from './store.js';

const DEFAULTS = { lease: undefined, shutdownTimeout: undefined };

/** More callers than a poll of a SQL store reads whole, with a stranger among them. Each has a claim of its own. */
function servesNeighbours(what: string, options: AcquireOptions, strangerOptions: AcquireOptions) {
  return check(`serves neighbours under one claim, and lets none pass ${what}`, ['queue', 'delay'], async (context) => {
    const [a, b] = await context.pair();
    const lock = await b.acquire('k', options);
    const served: [who: string, claim: bigint][] = [];
    const calls = [];
    for (const who of 'aaaaabaaaaa') {
      const [instance, asked] = who === 'a' ? [a, options] : [b, strangerOptions];
      const call = async () => {
        const turn = await instance.acquire('k', asked);
        served.push([who, turn.token / 64n]);
        await turn.release();
      };
      calls.push(await instance.queueCall('k', call, asked));
    }
    await lock.release();
    for (const call of calls) await call.outcome();
    assert.equal(served.map(([who]) => who).join(''), 'aaaaabaaaaa');
    assert.equal(new Set(served.map(([, claim]) => claim)).size, 3);
    await a.untilNoClaims();
  });
}

/** These mostly wait, so they run side by side. */
const waitingCases = [
  modelCase,
  servesNeighbours('a writer', {}, {}),
  servesNeighbours('a reader', {}, { mode: 'read' }),
  servesNeighbours('a caller for a permit', { permits: 1 }, { permits: 1 }),

  check('serves 100 requests of 20 ms on two instances one at a time, with default settings', [], async (context) => {
    const instances = await Promise.all([context.start(DEFAULTS), context.start(DEFAULTS)]);
    const gauge = new Gauge();
    await Promise.all(instances.flatMap((instance) => times(50, () => instance.withLock('k', () => gauge.visit(20)))));
    assert.deepEqual([gauge.most, gauge.visits], [1, 100]);
  }),

  check('passes 500 calls through 3 permits, some ending just as a renewal is due', ['queue'], async (context) => {
    const short = { lease: context.leaseMs, wait: '2m' };
    const [a, b] = await Promise.all([context.start(short), context.start(short)]);
    const gauge = new Gauge();
    const stayMs = (call: number) => (call % 50 < 49 ? 1 : context.leaseMs / 4 - 5 + Math.floor(call / 50));
    let next = 0;
    const callers = times(20, async (caller) => {
      for (let call = next++; call < 500; call = next++) {
        await (caller % 2 ? a : b).withSemaphore('k', 3, () => gauge.visit(stayMs(call)));
      }
    });
    await Promise.all(callers);
    assert.ok(gauge.most <= 3, `${gauge.most} were inside at once.`);
    assert.equal(gauge.visits, 500);
    for (let permit = 0; permit < 3; permit++) await a.acquire('k', { permits: 3, wait: 0 });
  }),

  check('runs a 10 ms job once per tick on two instances whose ticks are 300 ms apart', [], async (context) => {
    const [early, late] = await context.pair();
    const runs: string[] = [];
    const job = (name: string) => () => sleep(10).then(() => runs.push(name));
    for (const tick of [1, 2]) {
      await late.untilNoClaims();
      await early.tryWithLock('report', job(`early ${tick}`), { minHold: '4s' });
      await sleep(300);
      await late.tryWithLock('report', job(`late ${tick}`), { minHold: '4s' });
    }
    assert.deepEqual(runs, ['early 1', 'early 2']);
  }),

  check('grants a free key 1,000 times with wait: 0', [], async (context) => {
    const a = await context.start(DEFAULTS);
    let runs = 0;
    for (let round = 0; round < 1000; round++) await a.withLock('k', () => runs++, { wait: 0 });
    assert.equal(runs, 1000);
  }),
];

/** These keep a core busy. */
const busyCases = [
  check('has no claim and no renewal traffic after 10,000 locks released at once', [], async (context) => {
    const leaseMs = context.leaseMs * 1.5;
    const [a, idle] = await Promise.all([context.start({ lease: leaseMs }), context.start({ lease: leaseMs })]);
    const callers = times(100, async (caller) => {
      for (let round = 0; round < 100; round++) await (await a.acquire(`k${caller}`)).release();
    });
    await Promise.all(callers);
    assert.deepEqual(await idle.list(''), []);
    if (!a.link.traffic) return;
    // ZooKeeper's back end removes the nodes of idle keys once, a little later.
    await sleep(leaseMs * 0.4);
    // A store may have a heartbeat, which the idle instance shows. The window holds one or two of those.
    const before = [a.trafficSoFar(), idle.trafficSoFar()] as const;
    await sleep(leaseMs * 0.4);
    const [used, heartbeat] = [a.trafficSoFar() - before[0], idle.trafficSoFar() - before[1]];
    assert.ok(used <= heartbeat * 3, `Its link carried ${used}, and an idle one ${heartbeat}.`);
  }),
];

/** Newly compiled code takes some of this. A small object and its name for each of 10,000 keys would take more. */
const allowedBytes = 800_000;

const heapCases = [
  check(
    'settles back in the store and the heap after 10,000 keys, some contended or timing out',
    [],
    async (context) => {
      await using child = startWorker(context, { role: 'manyKeys', input: { keys: 10_000, allowedBytes } });
      assert.deepEqual(await child.next(undefined, 120_000), { timeouts: 500 });
      await until('the entries are gone', async () => (await context.space.countEntries()) <= 5, 30_000);
      child.send('measure');
      const { grownBytes } = await child.next();
      assert.ok(grownBytes <= allowedBytes, `The heap grew by ${grownBytes} bytes.`);
      await assertEndsByItself(child, 10_000);
    },
  ),

  check(
    'keeps nothing of 100,000 calls that timed out in an outage, and replays none',
    ['silence'],
    async (context) => {
      const { spec, proxies } = await spaceOf(context).route();
      const input = { calls: 100_000, allowedBytes };
      await using child = startWorker(context, { role: 'overload', spec, input, options: { lease: context.leaseMs } });
      await child.next();
      for (const proxy of proxies) proxy.cut();
      child.send('call');
      const { grownBytes } = await child.next(undefined, 120_000);
      assert.ok(grownBytes <= allowedBytes, `The heap grew by ${grownBytes} bytes.`);

      const before = trafficOf(proxies);
      await Promise.all(proxies.map((proxy) => proxy.heal()));
      child.send('the store is back');

      assert.deepEqual(await child.next(), { LOCK_BACKEND: 100_000 });
      assert.deepEqual(await (await context.start()).list(''), []);
      assert.ok(trafficOf(proxies) - before < 100_000, `${trafficOf(proxies) - before} bytes followed the outage.`);
      child.send('close');
      await assertEndsByItself(child, 10_000);
    },
  ),
];

/** Registers the faults that users of lock libraries have met, at full size, as far as one process can show them. */
export function describeFieldCases(fixture: ConformanceFixture): void {
  describe('field cases', () => {
    describe.concurrent('that wait', () => registerCases(fixture, waitingCases));
    registerCases(fixture, busyCases);
  });
}

/** Registers the field cases, with those that measure the heap of a child process. */
export function describeFieldAndHeapCases(fixture: ConformanceFixture): void {
  describeFieldCases(fixture);
  describe('heap', () => {
    describe.concurrent('of a child', () => registerCases(fixture, heapCases));
  });
}

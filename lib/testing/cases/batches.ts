import assert from 'node:assert/strict';
import { LockLostError } from '../../common/errors.js';
import type { Lock } from '../../core/types/lock.js';
import { check } from '../test-context.js';
import { assertRising, Forbidden, Gate, Gauge, Pending, rejection, times, until } from '../tools.js';

/** So wide that calls of one tick fall into it on any machine. */
const WIDE = { batchWindow: '30s' };

/** Callers of one process share their place in the queue. */
export const batchCases = [
  check('shares a claim among up to 64 callers, who get turns and tokens of their own', ['queue'], async (context) => {
    const [a, b] = await context.pair(WIDE);
    const lock = await b.acquire('k');
    const [gauge, tokens, order] = [new Gauge(), [lock.token], [] as number[]];
    const calls = times(130, (index) =>
      a.withLock('k', ({ token }) => {
        tokens.push(token);
        order.push(index);
        return gauge.visit(0);
      }),
    );
    await b.untilWaiters('k', 3);
    await lock.release();
    await Promise.all(calls);
    tokens.push((await b.acquire('k', { wait: 0 })).token);
    assert.equal(gauge.most, 1);
    assert.deepEqual(
      order,
      times(130, (index) => index),
    );
    assertRising(tokens);
  }),

  check(
    'lets readers in together under one claim, and keeps it until the last has left',
    ['queue'],
    async (context) => {
      const [a, b] = await context.pair(WIDE);
      const lock = await b.acquire('k');
      const asked = times(5, () => a.acquire('k', { mode: 'read' }));
      await b.untilWaiters('k', 1);
      await lock.release();
      const readers = await Promise.all(asked);
      assert.equal((await a.inspect('k')).holders.length, 5);
      const writer = await b.queue('k');
      for (const reader of readers) {
        await writer.assertStillWaiting();
        await reader.release();
      }
      assertRising([lock.token, ...readers.map(({ token }) => token), (await writer.outcome()).token]);
    },
  ),

  check('tells each reader of a claim that it was evicted', ['queue'], async (context) => {
    const [a, b] = await context.pair({ ...WIDE, lease: context.leaseMs });
    const readers = await Promise.all(times(3, () => a.acquire('k', { mode: 'read' })));
    await b.forceRelease('k');
    await until('every reader is told', () => readers.every(({ signal }) => signal.aborted));
  }),

  check('uses every permit for a batch, passes each on, and keeps none unused', ['queue'], async (context) => {
    const [a, b] = await context.pair(WIDE);
    const [options, target] = [{ permits: 3 }, { semaphore: true }];
    const inside: Lock[] = [];
    const calls = times(8, async () => inside.push(await a.acquire('k', options)));
    await until('three are inside', () => inside.length === 3);
    await b.untilWaiters('k', 1, target);
    assert.equal((await a.inspect('k', target)).waiters.length, 5);
    // Its larger number would let it in at once, but for those who asked before it.
    const outsider = await b.queue('k', { permits: 4 });
    for (let left = 5; left > 0; left--) {
      await outsider.assertStillWaiting();
      await inside.shift()?.release();
      await until('the next is inside', () => inside.length === 3);
    }
    await Promise.all(calls);
    await (await outsider.outcome()).release();
    await inside.shift()?.release();
    assert.equal(await b.canTake('k', options), true);
    assert.equal((await b.inspect('k', target)).holders.length, 2);
  }),

  check('delays nobody to fill a batch', [], async (context) => {
    const a = await context.start(WIDE);
    assert.equal(await new Pending(a.withLock('k', () => 'ran')).outcome(), 'ran');
  }),

  check('gives a caller with minHold a claim of its own', ['queue'], async (context) => {
    const [a, b] = await context.pair(WIDE);
    const lock = await b.acquire('k');
    const calls = times(3, (index) => a.withLock('k', () => index, { minHold: 10 }));
    await b.untilWaiters('k', 3);
    await lock.release();
    assert.deepEqual(await Promise.all(calls), [0, 1, 2]);
  }),

  check('serves the other members when one cancels and one throws', [], async (context) => {
    const [a, b] = await context.pair(WIDE);
    const [cancel, forbidden] = [new AbortController(), new Forbidden()];
    const lock = await b.acquire('k');
    const cancelled = new Pending(a.withLock('k', forbidden.work, { signal: cancel.signal }));
    const throwing = new Pending(a.withLock('k', () => Promise.reject(new RangeError('own'))));
    const last = new Pending(a.withLock('k', () => 'ran'));
    await b.untilWaiters('k', 1);
    cancel.abort(new URIError('cancelled'));
    await rejection(cancelled.outcome(), URIError);
    await lock.release();
    await rejection(throwing.outcome(), RangeError);
    assert.equal(await last.outcome(), 'ran');
    forbidden.assertNeverRan();
    assert.equal(await b.canTake('k'), true);
  }),

  check('starts the next turn when a member passes maxHold', [], async (context) => {
    const [a, b] = await context.pair(WIDE);
    const [gate, lock] = [new Gate(), await b.acquire('k')];
    const stuck = new Pending(a.withLock('k', () => gate.opened, { maxHold: 200 }));
    const next = new Pending(a.acquire('k'));
    await lock.release();
    const turn = await next.outcome();
    gate.open();
    await rejection(stuck.outcome(), LockLostError);
    turn.assertHeld();
    assert.equal(await b.canTake('k'), false);
  }),

  check('queues the members of a lost claim again if they had not started', ['queue'], async (context) => {
    const [a, b] = await context.pair({ ...WIDE, lease: context.leaseMs });
    const lock = await b.acquire('k');
    const [first, second] = [new Pending(a.acquire('k')), new Pending(a.acquire('k'))];
    await b.untilWaiters('k', 1);
    await lock.release();
    const evicted = await first.outcome();
    const outsider = await b.queue('k');

    await b.forceRelease('k');

    const between = await outsider.outcome();
    await until('the evicted member is told', () => evicted.signal.aborted);
    await evicted.release();
    await second.assertStillWaiting();
    await between.release();
    assertRising([evicted.token, between.token, (await second.outcome()).token]);
  }),
];

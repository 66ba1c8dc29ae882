import { expect, it } from 'vitest';
import { CounterPages } from '../../lib/backends/sql/counter-pages.js';

/** Draws `count` tickets at `nowMs`, and gives how many of them took the plain statements. */
function draw(counters: CounterPages, count: number, ctidAt: (draw: number) => string | undefined, nowMs = 0) {
  let plain = 0;
  for (let i = 0; i < count; i++) {
    if (!counters.mayKeepOldVersions(nowMs)) plain++;
    const ctid = ctidAt(i);
    const look = counters.noteDraw('SELECT', 7, nowMs);
    if (look && ctid) look.rows = [{ ctid }];
  }
  return plain;
}

const onOnePage = (i: number) => `(3,${i % 200})`;

function calm() {
  const counters = new CounterPages();
  expect(draw(counters, 1000, onOnePage)).toBe(600);
  return counters;
}

it('gives up the plain statements soon after a counter has begun to move, and for as long as it does', () => {
  const counters = calm();

  expect(draw(counters, 10_000, (i) => `(${3 + Math.floor(i / 226)},1)`)).toBeLessThan(250);
  expect(draw(counters, 1000, onOnePage)).toBeGreaterThan(500);
});

it('trusts no old look, and none that got no answer', () => {
  expect(draw(calm(), 1, onOnePage, 2000)).toBe(0);
  expect(draw(calm(), 1000, () => undefined)).toBeLessThan(17);
});

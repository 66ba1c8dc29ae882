import { expect, it, vi } from 'vitest';
import { Transaction } from '../../lib/core/holding/transaction.js';
import { StatementQueue } from '../../lib/fencing/adapters/shared/statements.js';
import { PoolOverflow } from '../../lib/fencing/adapters/typeorm/pool-overflow.js';
import { Gate, useFakeTimers } from '../recipes/support.js';

useFakeTimers();

it('does not poll for a fence that queues for its first connection, and that nobody can be waiting for', async () => {
  const open = new Map([[new Transaction(), undefined]]);
  const overflow = new PoolOverflow({ size: () => [{ max: 1 }, 'max'], release() {}, closeOnRelease: (c) => c }, open);
  const pool = new Gate();
  const connection = new StatementQueue().add(() => overflow.obtain(() => pool.opened.then(() => 'pooled')));
  expect(vi.getTimerCount()).toBe(0);
  pool.open();
  expect(await connection).toBe('pooled');
});

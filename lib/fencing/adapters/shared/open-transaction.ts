import { toError } from '../../../common/errors.js';
import { sharedState } from '../../../core/context/shared-state.js';
import type { Transaction } from '../../../core/holding/transaction.js';
import type { StatementGate } from './gate.js';

/** How many outermost fenced calls are running in each transaction that the application opened. */
const runningCalls = sharedState('calls in open transactions', () => new WeakMap<Transaction, number>());

/**
 * Runs a fenced call in a transaction that the application opened, and frees the locks that it kept when it returns.
 * Keeping them longer would make the transaction's next call wait for itself, since nothing in that call's async
 * context tells of the transaction. The fence rows stay locked, and hold up the next holder until the end.
 */
export async function inOpenTransaction<Tx, T>(gate: StatementGate<Tx>, call: () => Promise<T>): Promise<T> {
  const { transaction } = gate;
  const count = (change: number): number => {
    runningCalls.set(transaction, (runningCalls.get(transaction) ?? 0) + change);
    return runningCalls.get(transaction) ?? 0;
  };
  const leave = async (): Promise<void> => {
    if (count(-1) > 0) return;
    const { fence } = gate;
    gate.startOver();
    try {
      await gate.checkFence(fence);
    } catch (error) {
      await gate.fail(toError(error));
      throw error;
    } finally {
      gate.closeFence(fence);
      await transaction.end(!gate.failure);
    }
  };
  count(1);
  const result = await call().catch(async (error: unknown) => {
    await leave().catch(() => undefined);
    throw error;
  });
  await leave();
  return result;
}

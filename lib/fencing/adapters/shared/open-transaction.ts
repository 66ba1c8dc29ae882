import { toError } from '../../../common/errors.js';
import { sharedState } from '../../../core/context/shared-state.js';
import { isStandIn, Transaction } from '../../../core/holding/transaction.js';
import type { Lock } from '../../../core/types/lock.js';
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

/** Keeps the transaction from looking idle, and gives what stands for the whole of it. */
function keepAlive<Tx>(gate: StatementGate<Tx>, everyMs: number): Transaction {
  const whole = new Transaction();
  const timer = setTimeout(() => {
    const loss = gate.lossOfStandIn;
    if (loss) return void gate.fail(loss);
    gate.query('SELECT 1').then(
      () => gate.state === 'open' && timer.refresh(),
      () => undefined,
    );
  }, everyMs).unref();
  gate.onEnd(() => {
    clearTimeout(timer);
    void whole.end(!gate.failure);
  });
  return whole;
}

/** Until the application ends its transaction: keeps it from looking idle, and undoes it if the lock is lost. */
export function watchUntilEnd<Tx>(gate: StatementGate<Tx>, lock: Lock): Transaction {
  const { signal } = lock;
  const onLoss = (): void => void gate.fail(toError(signal.reason));
  signal.addEventListener('abort', onLoss);
  gate.onEnd(() => signal.removeEventListener('abort', onLoss));
  const whole = (gate.whole ??= keepAlive(gate, lock.leaseMs / 4));
  if (isStandIn(lock)) whole.standIns.push(lock);
  return whole;
}

import { LockLostError, LockUsageError } from '../../../common/errors.js';
import type { FullAdapter, IsolationLevel } from '../../adapter.js';
import { type FencedTransactionOptions, runFenced } from '../../fenced-transaction.js';
import { gateOf, StatementGate } from './gate.js';
import type { FencedArguments, Layer, LayerTransaction } from './layer.js';
import { inOpenTransaction } from './open-transaction.js';

/** Rejects as soon as a lock is lost, so that a layer whose statements pass no gate ends its transaction. */
function lossIn<Tx>(gate: StatementGate<Tx>): Promise<never> {
  return new Promise((_resolve, reject) => {
    const { fence } = gate;
    if (!fence) return;
    // Any other failure comes from the work, whose own error says more.
    fence.onFailure = (failure) => failure instanceof LockLostError && reject(failure);
  });
}

/** Runs `body`, and ends the gate where it will not see the layer's own COMMIT or ROLLBACK. */
async function runToEnd<Tx, T>(gate: StatementGate<Tx>, body: (gate: StatementGate<Tx>) => Promise<T>): Promise<T> {
  const { sees } = gate.interception;
  if (sees === 'all') return await body(gate);
  try {
    const running = body(gate);
    const result = await (sees === 'nothing' ? Promise.race([running, lossIn(gate)]) : running);
    await gate.commit();
    return result;
  } finally {
    if (gate.state === 'open') await gate.rollBack();
  }
}

async function inOwnTransaction<Tx, T>(
  layer: Layer<Tx>,
  body: (gate: StatementGate<Tx>) => Promise<T>,
  level: IsolationLevel | undefined,
): Promise<T> {
  let gate: StatementGate<Tx> | undefined;
  let thrown: { error: unknown } | undefined;
  let over = false;
  try {
    return await layer.transaction(async (open) => {
      try {
        return await runToEnd((gate = new StatementGate(open, layer.dialect, true)), body);
      } catch (error) {
        // Postgres.js rejects when its connection closes. Its ROLLBACK after that would throw in a timer.
        if (over) await new Promise(() => undefined);
        thrown = { error };
        throw error;
      }
    }, level);
  } catch (error) {
    // A layer whose ROLLBACK fails on a dead connection throws that in place of the cause.
    throw thrown ? thrown.error : error;
  } finally {
    over = true;
    if (gate && gate.state !== 'ended') gate.abandon();
  }
}

/**
 * The transaction to fence, if the call is not to open one. A layer's own async context also reaches listeners, so
 * where fenced work is in that transaction, the fence decides by who is awaiting the call.
 */
function openTransactionOf<Tx>({ given, ambient }: Layer<Tx>): LayerTransaction<Tx> | undefined {
  const gate = ambient && gateOf<Tx>(ambient.id);
  return given ?? (gate?.own || gate?.callerIsAtWork ? undefined : ambient);
}

function attachGate<Tx>(layer: Layer<Tx>, open: LayerTransaction<Tx>): StatementGate<Tx> {
  const gate = new StatementGate(open, layer.dialect, false);
  if (gate.interception.sees === 'all') return gate;
  void gate.rollBack();
  throw new LockUsageError(
    'Cannot fence a transaction that is already open with this driver, since its commit cannot be seen. ' +
      'Give fencedTransaction() the database, and let it open the transaction.',
  );
}

/** `fencedTransaction` on a data layer whose statements a `StatementGate` can stand in front of. */
export async function runOnLayer<Tx, T>(layer: Layer<Tx>, args: FencedArguments<Tx, T>): Promise<Awaited<T>> {
  const at = typeof args[0] === 'function' ? 0 : 1;
  const [work, options] = args.slice(at) as [(tx: Tx) => T, FencedTransactionOptions?];
  const open = openTransactionOf(layer);
  const given = open && (gateOf<Tx>(open.id) ?? attachGate(layer, open));
  const transaction = given?.transaction;
  const named = options?.isolationLevel ?? layer.isolationLevel;
  let opened: StatementGate<Tx> | undefined;
  const adapter: FullAdapter<StatementGate<Tx>> = {
    database: layer.database,
    dialect: layer.dialect,
    isolationLevel: layer.isolationLevel,
    open: given,
    // PostgreSQL's default is the fence's too, and some layers would spend a request on saying so.
    transaction: (body, level) =>
      inOwnTransaction(layer, (gate) => body((opened = gate)), named || layer.dialect === 'mysql' ? level : undefined),
    query: (gate, sql) => gate.query(sql),
    supervise: (gate) => ({
      transaction: gate === given && transaction ? transaction : gate.transaction,
      isBlind: gate.interception.sees === 'nothing',
      rollBack: (failure) => gate.fail(failure),
      enterCall: () => gate.savepoints.enterCall(),
      watchUntilEnd: (lock) => gate.watchUntilEnd(lock),
    }),
  };
  const workIn = (gate: StatementGate<Tx>): unknown => {
    const tx = open?.tx ?? gate.tx;
    return layer.run ? layer.run(work, tx, gate, gate !== opened) : work(tx);
  };
  // What is no function is left for the fence to refuse.
  const rest = args.map((arg, index) => (index === at && typeof arg === 'function' ? workIn : arg));
  const call = (): Promise<Awaited<T>> => runFenced<StatementGate<Tx>, T>(adapter, rest);
  return await (given && !given.own ? inOpenTransaction(given, call) : call());
}

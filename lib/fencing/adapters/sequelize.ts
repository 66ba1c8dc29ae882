import type { QueryOptions, Sequelize, Transaction, Transactionable } from 'sequelize';
import { LockUsageError } from '../../common/errors.js';
import { sharedState } from '../../core/context/shared-state.js';
import type { IsolationLevel } from '../adapter.js';
import { tooLate } from '../fence.js';
import { type DriverConnection, interceptConnection } from './shared/driver-connection.js';
import { gateOf, type StatementGate } from './shared/gate.js';
import {
  type FencedArguments,
  type Layer,
  type LayerTransaction,
  replaceMethod,
  wrongDatabase,
  wrongSource,
} from './shared/layer.js';
import { inSavepoint } from './shared/layer-savepoint.js';
import { needsHook, routeStatement } from './shared/root-client.js';
import { runOnLayer } from './shared/run-on-layer.js';
import type { ServerDialect } from './shared/server.js';
import { isPlainRead } from './shared/statements.js';

/** The members that Sequelize's types hide. */
interface Internals extends Transaction {
  readonly sequelize: Sequelize;
  readonly connection: DriverConnection;
  /** Set for a savepoint. */
  readonly parent?: Internals;
  readonly savepoints: readonly Internals[];
  finished?: string;
  /** Frees the connection, after a COMMIT or ROLLBACK that has succeeded. */
  cleanup(): void;
}

type Work = (tx: Transaction) => unknown;

type WithOptions = (this: unknown, options?: Transactionable, ...rest: unknown[]) => Promise<unknown>;

/** The transactions that have been fenced, also after their end. */
const fenced = sharedState('sequelize transactions', () => new WeakSet<Internals>());

const DIALECTS: Readonly<Record<string, ServerDialect>> = { postgres: 'postgres', mysql: 'mysql', mariadb: 'mysql' };

const outermostOf = (tx: Internals): Internals => (tx.parent ? outermostOf(tx.parent) : tx);

const hasEnded = (tx: Internals): boolean => Boolean(tx.finished ?? outermostOf(tx).finished);

/** Sequelize would let a savepoint go on using the connection after its transaction has freed it. */
function finishSavepoints({ savepoints }: Internals): void {
  for (const savepoint of savepoints) {
    savepoint.finished ??= 'rollback';
    finishSavepoints(savepoint);
  }
}

function transactionOf(tx: Internals): LayerTransaction<Internals> {
  const outermost = outermostOf(tx);
  return {
    tx,
    id: outermost,
    intercept(gate) {
      const commit = outermost.commit.bind(outermost);
      // Sequelize runs the afterCommit hooks even when its COMMIT fails, so a refusal must come before that.
      const checkedCommit = async (): Promise<void> => {
        await gate.commit().catch(async (error: unknown) => {
          await outermost.rollback().catch(() => undefined);
          throw error;
        });
        // The hooks may ask for a lock that the transaction has kept.
        const cleanup = outermost.cleanup.bind(outermost);
        outermost.cleanup = () => (cleanup(), gate.afterLayerCommit(), void gate.transaction.end(true));
        // A COMMIT that fails skips the clean-up.
        await commit().finally(() => gate.afterLayerCommit());
      };
      fenced.add(outermost);
      gate.onEnd(replaceMethod(outermost, 'commit', checkedCommit));
      gate.onEnd(() => finishSavepoints(outermost));
      return interceptConnection(gate, tx.connection);
    },
  };
}

/** The transaction that `Sequelize.useCLS` has for the running call. */
function transactionInContext(sequelize: Sequelize): Internals | undefined {
  const { _cls: context } = sequelize.constructor as { _cls?: { get(key: string): Internals | null | undefined } };
  const tx = context?.get('transaction');
  return tx?.sequelize === sequelize && !hasEnded(tx) ? tx : undefined;
}

/** Given no transaction, `findOrCreate` opens one of its own, which would commit unfenced. */
function hookModel(model: { findOrCreate: WithOptions }, sequelize: Sequelize): void {
  if (!needsHook(model)) return;
  const { findOrCreate } = model;
  model.findOrCreate = function (options, ...rest) {
    const outside = (): Promise<unknown> => findOrCreate.call(this, options, ...rest);
    if (options?.transaction !== undefined || transactionInContext(sequelize)) return outside();
    const inside = (gate: StatementGate<Internals>): Promise<unknown> =>
      findOrCreate.call(this, { ...options, transaction: outermostOf(gate.tx) }, ...rest);
    return routeStatement(sequelize, () => false, inside, outside);
  };
}

function hookSavepoints(sequelize: Sequelize): void {
  const open = sequelize.transaction.bind(sequelize) as WithOptions;
  sequelize.transaction = (async (options?: Transactionable, work?: Work) => {
    const outermost = options?.transaction && outermostOf(options.transaction as Internals);
    if (!outermost || !fenced.has(outermost)) return await open(options, work);
    // Its ROLLBACK TO would be sent all the same, on a connection that has other work by now.
    if (outermost.finished) throw tooLate();
    return await (work ? inSavepoint(gateOf(outermost), (inside) => open(options, inside), work) : open(options));
  }) as Sequelize['transaction'];
}

function hookSequelize(sequelize: Sequelize): void {
  for (const model of Object.values(sequelize.models)) hookModel(model as { findOrCreate: WithOptions }, sequelize);
  if (!needsHook(sequelize)) return;
  hookSavepoints(sequelize);
  const query = sequelize.query.bind(sequelize) as (sql: unknown, options?: QueryOptions) => Promise<unknown>;
  sequelize.query = ((sql: string | { query: string }, options?: QueryOptions) => {
    // `transaction: null` is Sequelize's way to ask for none.
    if (options?.transaction !== undefined || transactionInContext(sequelize)) return query(sql, options);
    const inside = (gate: StatementGate<Internals>): Promise<unknown> =>
      query(sql, { ...options, transaction: outermostOf(gate.tx) });
    const isRead = (): boolean => isPlainRead(typeof sql === 'string' ? sql : sql.query);
    return routeStatement(sequelize, isRead, inside, () => query(sql, options));
  }) as Sequelize['query'];
}

/**
 * Runs `work` in a transaction that commits only if no later holder has written, under any exclusive lock that the call
 * is inside. A holder that has lost a lock is rolled back, and gets a `LockLostError`. Given an open transaction, or
 * called inside one under `Sequelize.useCLS`, it fences that.
 */
export async function fencedTransaction<T>(
  source: Sequelize | Transaction,
  ...args: FencedArguments<Transaction, T>
): Promise<Awaited<T>> {
  const candidate = Object(source) as Internals;
  const given = typeof candidate.afterCommit === 'function' ? candidate : undefined;
  const sequelize = given?.sequelize ?? (Object(source) as Sequelize);
  if (typeof sequelize.getDialect !== 'function') throw wrongSource(source, 'a Sequelize instance or transaction');
  const dialect = DIALECTS[sequelize.getDialect()];
  if (!dialect) throw wrongDatabase('Sequelize');
  if (given && hasEnded(given)) {
    throw new LockUsageError('fencedTransaction() was given a Sequelize transaction that has ended.');
  }
  hookSequelize(sequelize);
  const ambient = transactionInContext(sequelize);
  const { options } = sequelize as unknown as { options: { isolationLevel?: IsolationLevel | null } };
  const layer: Layer<Internals> = {
    database: sequelize,
    dialect,
    isolationLevel: options.isolationLevel ?? undefined,
    given: given && transactionOf(given),
    ambient: ambient && transactionOf(ambient),
    transaction: (body, level) =>
      sequelize.transaction(level ? { isolationLevel: level as Transaction.ISOLATION_LEVELS } : {}, (tx) =>
        body(transactionOf(tx as Internals)),
      ),
  };
  return await runOnLayer(layer, args);
}

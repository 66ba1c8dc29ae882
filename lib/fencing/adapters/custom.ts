import { LockUsageError } from '../../common/errors.js';
import type { Row } from '../../sql-schema/dialects.js';
import type { IsolationLevel } from '../adapter.js';
import { rowsOf } from './shared/driver-connection.js';
import { type FencedArguments, type Layer, wrongDatabase, wrongSource } from './shared/layer.js';
import { runOnLayer } from './shared/run-on-layer.js';

/** What the fence needs of a data layer. `Tx` is the layer's own transaction object, which the work is given. */
export interface FenceAdapter<Tx> {
  /** The layer's client or pool. A fenced call inside another joins its transaction if both have the same object. */
  readonly database: object;
  /** `'mysql'` is also for MariaDB. */
  readonly dialect: 'postgres' | 'mysql';
  /**
   * Runs `body` in a new transaction, at `isolationLevel` if that is set. Commits if it resolves, and rolls back if it
   * rejects. From then on `tx` must refuse statements, since work that is still running would commit them unfenced.
   */
  transaction<T>(body: (tx: Tx) => Promise<T>, isolationLevel: IsolationLevel | undefined): PromiseLike<T>;
  /** Runs one statement, which has no parameters. An error, or its `cause`, must have the driver's `code`. */
  query(tx: Tx, sql: string): PromiseLike<readonly Row[]>;
}

async function rowsFrom<Tx>(adapter: FenceAdapter<Tx>, tx: Tx, sql: string): Promise<readonly Row[]> {
  const rows: unknown = await adapter.query(tx, sql);
  if (Array.isArray(rows)) return rows as Row[];
  if (!/^(SELECT|WITH)\b| RETURNING /.test(sql)) return rowsOf(rows);
  throw new LockUsageError('The "query" of the adapter that fencedTransaction() was given must give an array of rows.');
}

/**
 * Awaits `body` itself, and then gives the layer the outcome. A layer may wait in a way that cannot be seen, as Knex
 * does, and a call inside the work could then not re-enter the locks around it.
 */
async function visiblyAwaited<Tx, T>(
  adapter: FenceAdapter<Tx>,
  level: IsolationLevel | undefined,
  body: (tx: Tx) => Promise<T>,
): Promise<T> {
  let begin: (started: { running: Promise<T>; finish(outcome: Promise<T>): void }) => void;
  const begun = new Promise<Parameters<typeof begin>[0]>((resolve) => (begin = resolve));
  let running: Promise<T> | undefined;
  const bodyOnce = async (tx: Tx): Promise<T> => {
    if (!running) return await new Promise<T>((finish) => begin({ running: (running = body(tx)), finish }));
    // A layer that retries gets the first failure again, since nothing is left to await a second run.
    await running;
    throw new LockUsageError('The "transaction" of the adapter ran its body again. Retry the whole call instead.');
  };
  const whole = Promise.resolve(adapter.transaction(bodyOnce, level));
  const started = await Promise.race([begun, whole.then(() => undefined)]);
  if (!started) throw new LockUsageError('The "transaction" of the adapter returned without running its body.');
  await started.running.catch(() => undefined);
  started.finish(started.running);
  await whole;
  return await started.running;
}

/**
 * Runs `work` in a transaction of any data layer, which commits only if no later holder has written under any exclusive
 * lock that the call is inside. A holder that has lost a lock is rolled back, and gets a `LockLostError`.
 */
export async function fencedTransaction<Tx, T>(
  adapter: FenceAdapter<Tx>,
  ...args: FencedArguments<Tx, T>
): Promise<Awaited<T>> {
  const { database, dialect, transaction, query } = Object(adapter) as Record<string, unknown>;
  if (Object(database) !== database || typeof transaction !== 'function' || typeof query !== 'function') {
    throw wrongSource(adapter, 'an adapter with "database", "dialect", "transaction" and "query"');
  }
  if (dialect !== 'postgres' && dialect !== 'mysql') throw wrongDatabase("an adapter (dialect 'postgres' or 'mysql')");
  const layer: Layer<Tx> = {
    database: adapter.database,
    dialect,
    transaction: (body, level) =>
      visiblyAwaited(adapter, level, (tx) =>
        body({ tx, id: {}, intercept: () => ({ sees: 'nothing', query: (sql) => rowsFrom(adapter, tx, sql) }) }),
      ),
  };
  return await runOnLayer(layer, args);
}

import type { DataSource, EntityManager, QueryRunner } from 'typeorm';
import { databaseOf, describeSource, isTypeorm } from '../../../backends/sql/data-source.js';
import type { Database } from '../../../backends/sql/database.js';
import { LockUsageError, toError } from '../../../common/errors.js';
import { findAwaiting } from '../../../core/context/awaiting.js';
import { awaitedByCallback } from '../../../core/context/inherit.js';
import { currentScope, detach } from '../../../core/context/scope.js';
import { locksIn } from '../../../core/holding/held-lock.js';
import { transactionsIn } from '../../../core/holding/transaction.js';
import type { Fenceable, Lock } from '../../../core/types/lock.js';
import { systemClock, timeLimit } from '../../../store/clock.js';
import type { FullAdapter, IsolationLevel } from '../../adapter.js';
import { fenceOf } from '../../fence.js';
import { type FencedTransactionOptions, runFenced } from '../../fenced-transaction.js';
import { followedOn, gateOf, hookDataSource, superviseRunner } from './hooks.js';
import { openRunnerOf } from './recognize.js';
import type { RunnerTransaction } from './runner-transaction.js';

/** The work of a fenced transaction. */
export type FencedWork<T> = (manager: EntityManager) => T;

const OUTSIDE_POOL_TIMEOUT_MS = 10_000;

function checkSource(source: DataSource | EntityManager): DataSource {
  const dataSource = isTypeorm(source, 'EntityManager') ? (source as EntityManager).connection : (source as DataSource);
  if (!isTypeorm(dataSource, 'DataSource')) {
    throw new LockUsageError(
      `fencedTransaction() was given ${describeSource(source)}. Expected a TypeORM DataSource or EntityManager.`,
    );
  }
  if (dataSource.isInitialized) return dataSource;
  throw new LockUsageError('fencedTransaction() was given a DataSource that is not initialized. Call initialize().');
}

async function runOutsidePool(database: Database, statements: readonly string[]): Promise<void> {
  const connection = database.connect();
  try {
    const done = connection.opened.then(() => connection.run({ transaction: statements }, OUTSIDE_POOL_TIMEOUT_MS));
    if (!(await timeLimit(systemClock, OUTSIDE_POOL_TIMEOUT_MS, done))) throw new Error('the database did not answer');
  } finally {
    connection.close();
  }
}

/** The application's transaction that a call which was given the `DataSource` cannot run beside. */
async function unavoidableRunner(dataSource: DataSource, sqlite: boolean): Promise<QueryRunner | undefined> {
  const scope = currentScope();
  const [lock] = locksIn(scope);
  for (const transaction of transactionsIn(scope)) {
    const followed = followedOn(dataSource, transaction);
    if (!followed || fenceOf(transaction)) continue;
    // SQLite has one connection.
    if (sqlite && (await findAwaiting([transaction])).has(transaction)) return followed.runner;
    // An earlier call has written under the lock that it keeps. A second transaction would miss that, or wait for it.
    const afterWrite = lock?.frames.some(
      (frame) => transaction.keeps(frame) && followed.writtenUnder.has(frame.hold.key),
    );
    if (lock && afterWrite && (await findAwaiting([lock])).has(lock)) return followed.runner;
  }
  return undefined;
}

function adapterOf(
  dataSource: DataSource,
  database: Database,
  open: QueryRunner | undefined,
  /** A new runner, for the first transaction. */
  unused: QueryRunner | undefined,
): FullAdapter<EntityManager> {
  const gate = database.dialect.name === 'sqlite' ? gateOf(dataSource) : undefined;
  // Each is looked up once: after its end, the runner may have another transaction.
  const supervised = new Map<EntityManager, RunnerTransaction>(open && [[open.manager, superviseRunner(open)]]);
  const supervise = (manager: EntityManager): RunnerTransaction => supervised.get(manager) as RunnerTransaction;
  return {
    database: dataSource,
    dialect: database.dialect.name,
    schema: database.schema,
    isolationLevel: (dataSource.options as FencedTransactionOptions).isolationLevel,
    open: open?.manager,
    supervise,
    query: (manager, sql) => supervise(manager).fenceQuery(sql),
    runOutsidePool: gate ? undefined : (statements) => runOutsidePool(database, statements),
    async transaction<T>(body: (manager: EntityManager) => Promise<T>, level: IsolationLevel): Promise<T> {
      const runner = gate ? await gate.enter() : (unused ?? dataSource.createQueryRunner('master'));
      unused = undefined;
      const own = superviseRunner(runner, true);
      own.onFree = (): void => gate?.leave();
      supervised.set(runner.manager, own);
      try {
        await runner.startTransaction(gate ? undefined : level);
        const result = await body(runner.manager);
        await runner.commitTransaction();
        if (own.state === 'committed') return result;
        throw new LockUsageError('The work of fencedTransaction() left a transaction of its own open, and was undone.');
      } catch (error) {
        // Through TypeORM first, for its subscribers.
        await runner.rollbackTransaction().catch(() => undefined);
        await own.rollBack(toError(error));
        throw error;
      } finally {
        await runner.release();
      }
    },
  };
}

/**
 * Runs `work` in a transaction that commits only if no later holder has written, under any exclusive lock that the call
 * is inside. A holder that has lost a lock is rolled back, and gets a `LockLostError`. Given the `EntityManager` of an
 * open transaction, it fences that transaction.
 */
export function fencedTransaction<T>(
  source: DataSource | EntityManager,
  work: FencedWork<T>,
  options?: FencedTransactionOptions,
): Promise<Awaited<T>>;
/** The same under `lock` alone, which may be from any back end, or a reservation. */
export function fencedTransaction<T>(
  source: DataSource | EntityManager,
  lock: Lock | Fenceable | undefined,
  work: FencedWork<T>,
  options?: FencedTransactionOptions,
): Promise<Awaited<T>>;
export function fencedTransaction<T>(source: DataSource | EntityManager, ...rest: unknown[]): Promise<Awaited<T>> {
  return awaitedByCallback(fence<T>(source, rest));
}

async function fence<T>(source: DataSource | EntityManager, rest: unknown[]): Promise<Awaited<T>> {
  const dataSource = checkSource(source);
  const database = databaseOf(dataSource);
  hookDataSource(dataSource);
  const sqlite = database.dialect.name === 'sqlite';
  const given = openRunnerOf(source);
  const created = given || sqlite ? undefined : detach(() => dataSource.createQueryRunner('master'));
  // A test harness may give every caller the runner of the one transaction that it rolls back at the end.
  let open = given ?? openRunnerOf(created);
  if (!open && transactionsIn(currentScope()).length > 0) open = await unavoidableRunner(dataSource, sqlite);
  return await runFenced<EntityManager, T>(adapterOf(dataSource, database, open, open ? undefined : created), rest);
}

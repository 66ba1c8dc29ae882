// Everything that the library wraps on an application's TypeORM objects is wrapped here. This file is loaded with the
// module, whether or not TypeORM is installed, so it and what it imports may use only TypeORM's types.
import type { DataSource, EntityManager, QueryRunner } from 'typeorm';
import { currentScope, enter, runInside } from '../../../core/context/scope.js';
import { sharedState } from '../../../core/context/shared-state.js';
import type { Transaction } from '../../../core/holding/transaction.js';
import { attached } from '../../attached.js';
import { mysqlAccess, pgAccess, PoolOverflow } from './pool-overflow.js';
import { isTypeormsTransaction, openRunnerOf, routedRunners, type RunnerUse, typeormUse } from './recognize.js';
import { fenceAround, joins, routeRunner } from './routed-runner.js';
import { RunnerTransaction } from './runner-transaction.js';
import { SharedTransactions } from './shared-transactions.js';
import { gates, handleOf, newRunner, SqliteGate } from './sqlite-gate.js';
import type { Query } from '../shared/statements.js';

type AnyMethod = (...args: unknown[]) => unknown;

/** Each `DataSource` that is wrapped, with its open transactions. */
const hooked = sharedState('typeorm sources', () => new WeakMap<DataSource, Map<Transaction, RunnerTransaction>>());

const runners = attached<QueryRunner, { readonly query: Query; current?: RunnerTransaction }>('runner');

const isSqlite = ({ options }: DataSource): boolean => options.type === 'better-sqlite3';

function wrap<Method>(target: object, name: string, replace: (original: Method) => Method): void {
  const own = Object.hasOwn(target, name) ? (Reflect.get(target, name) as AnyMethod) : undefined;
  // The prototype's method is looked up for each call, so that a library that patches the class later still takes effect.
  const original: AnyMethod = (...args) =>
    (own ?? (Reflect.get(Object.getPrototypeOf(target) as object, name) as AnyMethod)).apply(target, args);
  Object.defineProperty(target, name, { value: replace(original as Method), configurable: true, writable: true });
}

/** Follows the transaction that `runner` has open. With `own`, the fence is about to open one on it. */
export function superviseRunner(runner: QueryRunner, own = false): RunnerTransaction {
  let state = runners.get(runner);
  if (!state) {
    wrap<Query>(runner, 'query', (query) => {
      const created: { query: Query; current?: RunnerTransaction } = (state = { query });
      runners.set(runner, created);
      return (sql, ...rest) => (created.current ? created.current.intercept(sql, rest) : query(sql, ...rest));
    });
    // On SQLite every query releases the one shared runner.
    if (!isSqlite(runner.connection)) {
      wrap<() => Promise<void>>(runner, 'release', (release) => () => {
        const { current } = runners.get(runner) ?? {};
        return current?.transaction.open ? current.beforeRelease().then(release) : release();
      });
    }
  }
  const followed = state as { query: Query; current?: RunnerTransaction };
  if (followed.current?.transaction.open) return followed.current;
  const { transaction } = (followed.current = new RunnerTransaction(runner, followed.query, own));
  const open = hooked.get(runner.connection);
  open?.set(transaction, followed.current);
  transaction.beforeRelease(() => open?.delete(transaction));
  return followed.current;
}

/** The TypeORM side of `transaction`, if it is open on `dataSource`. */
export function followedOn(dataSource: DataSource, transaction: Transaction): RunnerTransaction | undefined {
  return hooked.get(dataSource)?.get(transaction);
}

/** The gate of a SQLite `DataSource`. From the first call on, its shared runner waits while a fenced transaction is open. */
export function gateOf(dataSource: DataSource): SqliteGate {
  const known = gates.get(handleOf(dataSource));
  if (known) return known;
  const gate = new SqliteGate(dataSource);
  const shared = dataSource.driver.createQueryRunner('master');
  gates.set(handleOf(dataSource), gate);
  wrap<Query>(shared, 'query', (query) => (sql, ...rest) => {
    // The application may have kept this runner from before, and the work would wait for itself.
    const routed = gate.occupied ? routedRunner(dataSource, 'application', () => shared) : undefined;
    return routed ? (routed.query as Query)(sql, ...rest) : gate.pass(() => query(sql, ...rest));
  });
  const transactions = new SharedTransactions(gate);
  wrap<AnyMethod>(
    shared,
    'startTransaction',
    (start) =>
      function startTransaction(level): Promise<void> {
        const isSave = (): boolean => typeormUse(startTransaction) === 'persist';
        return transactions.start(() => start(level), isSave);
      },
  );
  wrap<AnyMethod>(shared, 'rollbackTransaction', (rollBack) => () => transactions.rollBack(rollBack));
  return gate;
}

function routedRunner(
  dataSource: DataSource,
  use: RunnerUse,
  createRunner: () => QueryRunner,
): QueryRunner | undefined {
  const fence = fenceAround(dataSource);
  if (!fence) return undefined;
  const gate = isSqlite(dataSource) ? gateOf(dataSource) : undefined;
  const read: Query | undefined = gate && ((sql, ...rest) => gate.readBeside(fence.transaction, sql, rest));
  const runner = routeRunner(newRunner(dataSource), fence, use, { createRunner, read });
  routedRunners.add(runner);
  return runner;
}

/** Puts the callback of `manager.transaction` inside its transaction, for the locks that it takes to be kept. */
function hookManager(manager: EntityManager): EntityManager {
  wrap<(...args: unknown[]) => Promise<unknown>>(manager, 'transaction', (transaction) => async (...args) => {
    const { connection: dataSource, queryRunner } = manager;
    const index = args.findIndex((arg) => typeof arg === 'function');
    if (index < 0) return await transaction(...args);
    // SQLite has one connection, so there the application's transaction inside fenced work is a savepoint.
    const around = isSqlite(dataSource) && !openRunnerOf(manager) ? fenceAround(dataSource) : undefined;
    if (around && (await joins(around, true))) return await (around.tx.transaction as AnyMethod)(...args);

    const callback = args[index] as (inner: EntityManager) => unknown;
    let opened: Transaction | undefined;
    const inside = (inner: EntityManager): unknown => {
      const runner = openRunnerOf(inner);
      if (!runner) return callback(inner);
      const { transaction: open, savepoints } = superviseRunner(runner);
      opened = open;
      const body = (): unknown => callback(inner);
      return runInside(currentScope(), open, savepoints.anyOpen ? () => savepoints.runBody(body) : body);
    };
    const run = (): Promise<unknown> => transaction(...args.with(index, inside));
    const outer = queryRunner && runners.get(queryRunner)?.current;
    try {
      return await (outer?.transaction.open ? outer.savepoints.run(run) : run());
    } finally {
      // The caller hears of the end only when the kept locks are free.
      if (opened && !opened.open) await opened.end(false);
    }
  });
  return manager;
}

/** Puts the code that follows `runner.startTransaction()` inside that transaction. It has no callback to wrap. */
function hookRunner(runner: QueryRunner): QueryRunner {
  wrap<(level?: unknown) => Promise<void>>(
    runner,
    'startTransaction',
    (start) =>
      function startTransaction(level): Promise<void> {
        const isFollowed = runner.isTransactionActive || runners.get(runner)?.current?.transaction.open;
        if (isFollowed || isTypeormsTransaction(startTransaction)) return start(level);
        const { transaction } = superviseRunner(runner);
        transaction.hasBody = false;
        enter(transaction);
        return start(level);
      },
  );
  return runner;
}

/** Lets the library see the transactions of `dataSource`, and route the queries of fenced work. It may be called again. */
export function hookDataSource(dataSource: DataSource): void {
  if (hooked.has(dataSource)) return;
  const open = new Map<Transaction, RunnerTransaction>();
  hooked.set(dataSource, open);
  hookManager(dataSource.manager);
  wrap<(runner?: QueryRunner) => EntityManager>(
    dataSource,
    'createEntityManager',
    (create) => (runner) => hookManager(create(runner)),
  );

  wrap<(mode?: unknown) => QueryRunner>(
    dataSource,
    'createQueryRunner',
    (create) =>
      function createQueryRunner(mode): QueryRunner {
        const createRunner = (): QueryRunner => (isSqlite(dataSource) ? create(mode) : hookRunner(create(mode)));
        if (!fenceAround(dataSource)) return createRunner();
        const use = typeormUse(createQueryRunner) ?? (isSqlite(dataSource) ? 'application' : undefined);
        return (use && routedRunner(dataSource, use, () => create(mode))) ?? createRunner();
      },
  );

  const { driver, options } = dataSource;
  const access = { postgres: pgAccess, mysql: mysqlAccess, mariadb: mysqlAccess }[options.type as string];
  if (!access) return;
  const overflow = new PoolOverflow<unknown>(access(driver), open);
  wrap<() => Promise<unknown>>(driver, 'obtainMasterConnection', (obtain) => () => overflow.obtain(obtain));
}

import type {
  CompiledQuery,
  ControlledTransaction,
  DatabaseConnection,
  Kysely,
  KyselyPlugin,
  QueryExecutor,
  QueryResult,
  Transaction,
} from 'kysely';
import { sharedState } from '../../core/context/shared-state.js';
import type { Row } from '../../sql-schema/dialects.js';
import { surviveHangUp } from './shared/driver-connection.js';
import type { StatementGate } from './shared/gate.js';
import {
  type FencedArguments,
  type Layer,
  type LayerTransaction,
  noSecondConnection,
  replaceMethod,
  wrongDatabase,
  wrongSource,
} from './shared/layer.js';
import { needsHook, routeStatement } from './shared/root-client.js';
import { runOnLayer } from './shared/run-on-layer.js';
import type { ServerDialect } from './shared/server.js';
import { isPlainRead } from './shared/statements.js';

type Trx = Transaction<unknown>;

interface PgClient {
  query: (...args: unknown[]) => unknown;
}

/** The methods by which an executor gives another. */
const DERIVING = [
  'withConnectionProvider',
  'withPlugin',
  'withPlugins',
  'withPluginAtFront',
  'withoutPlugins',
] as const;

/** The executors of transactions and of `db.connection()`, whose statements stay on their own connection. */
const onOneConnection = sharedState('kysely executors', () => new WeakSet<QueryExecutor>());

/** The plugins by which the transaction objects that work was given refuse statements after the end. */
const refusals = new WeakSet<KyselyPlugin>();

let pgClientPrototype: Promise<PgClient | undefined> | undefined;

// Bundlers let an import inside a `try` be missing.
async function loadPgClientPrototype(): Promise<PgClient | undefined> {
  try {
    return (await import('pg')).default.Client.prototype;
  } catch {
    return undefined;
  }
}

/** Kysely neither listens for the errors of a pg client nor gives it out. It shows as `this` while `send` calls it. */
function findingPgClient<T>(prototype: PgClient | undefined, send: () => T): T {
  if (!prototype) return send();
  const { query } = prototype;
  const undo = replaceMethod(prototype, 'query', function (this: object, ...args: unknown[]) {
    surviveHangUp(this);
    return query.apply(this, args);
  });
  try {
    return send();
  } finally {
    undo();
  }
}

function compiled(sql: string): CompiledQuery {
  const query = { kind: 'RawNode', sqlFragments: [sql], parameters: [] } as const;
  return { sql, parameters: [], query, queryId: { queryId: 'fence' } };
}

async function transactionOf(tx: Trx, dialect: ServerDialect): Promise<LayerTransaction<Trx>> {
  // It may have begun before the first fenced call.
  onOneConnection.add(tx.getExecutor());
  const connection = await tx.getExecutor().provideConnection(async (each: DatabaseConnection) => each);
  const prototype = dialect === 'postgres' ? await (pgClientPrototype ??= loadPgClientPrototype()) : undefined;
  return {
    tx,
    id: connection,
    intercept(gate) {
      const execute = connection.executeQuery.bind(connection);
      const behindGate = <R>(query: CompiledQuery): Promise<QueryResult<R>> =>
        gate.statement(query.sql, () => execute<R>(query));
      const stream = connection.streamQuery.bind(connection);
      gate.onEnd(
        replaceMethod(connection, 'streamQuery', <R>(...args: Parameters<typeof stream>) => {
          gate.assertOpen();
          gate.hasStreamed = true;
          return stream<R>(...args);
        }),
      );
      let unseen = prototype;
      return {
        // Another dialect may end a transaction by a call of its driver.
        sees: /^(Postgres|Mysql)Connection$/.test(connection.constructor.name) ? 'all' : 'statements',
        async query(sql) {
          const answer = findingPgClient(unseen, () => execute<Row>(compiled(sql)));
          unseen = undefined;
          const { rows, numAffectedRows: affectedRows } = await answer;
          return dialect === 'mysql' && affectedRows ? [{ affectedRows }] : rows;
        },
        remove: replaceMethod(connection, 'executeQuery', behindGate),
      };
    },
  };
}

/** The transaction with the plugins of the instance that the call was given, which need not be the one that opened it. */
function viewOf(tx: Trx, gate: StatementGate<Trx>, plugins: readonly KyselyPlugin[]): Trx {
  const refusal: KyselyPlugin = {
    transformQuery: ({ node }) => (gate.assertOpen(), node),
    transformResult: async ({ result }) => result,
  };
  refusals.add(refusal);
  const all = [...plugins.filter((plugin) => !refusals.has(plugin)), refusal];
  return all.reduce((view, plugin) => view.withPlugin(plugin), tx.withoutPlugins());
}

/** Wraps the executor's class, since an application derives instances at boot, as with `withSchema`. */
function hookExecutors(root: QueryExecutor): void {
  onOneConnection.delete(root);
  const prototype = Object.getPrototypeOf(root) as QueryExecutor;
  if (!needsHook(prototype)) return;
  for (const name of DERIVING) {
    const derive = Reflect.get(prototype, name) as (this: QueryExecutor, ...args: unknown[]) => QueryExecutor;
    prototype[name] = function (this: QueryExecutor, ...args: unknown[]): QueryExecutor {
      const derived = derive.apply(this, args);
      if (name === 'withConnectionProvider' || onOneConnection.has(this)) onOneConnection.add(derived);
      return derived;
    };
  }
  const execute = Reflect.get(prototype, 'executeQuery');
  prototype.executeQuery = function <R>(...args: Parameters<typeof execute>): Promise<QueryResult<R>> {
    const outside = (): Promise<QueryResult<R>> => execute.apply(this, args) as Promise<QueryResult<R>>;
    if (onOneConnection.has(this)) return outside();
    const inside = (gate: StatementGate<Trx>): Promise<QueryResult<R>> =>
      this.withConnectionProvider(gate.tx.getExecutor()).executeQuery<R>(...args);
    return routeStatement(this.adapter, () => isPlainRead(args[0].sql), inside, outside);
  };
}

/**
 * Runs `work` in a transaction that commits only if no later holder has written, under any exclusive lock that the call
 * is inside. A holder that has lost a lock is rolled back, and gets a `LockLostError`. Given an open transaction, it
 * fences that.
 */
export async function fencedTransaction<DB, T>(
  source: Kysely<DB> | Transaction<DB> | ControlledTransaction<DB, string[]>,
  ...args: FencedArguments<Transaction<DB>, T>
): Promise<Awaited<T>> {
  const db = Object(source) as Kysely<unknown>;
  if (typeof db.getExecutor !== 'function') throw wrongSource(source, 'a Kysely instance or transaction');
  const { adapter, plugins } = db.getExecutor();
  // SQLite has only the first of these, and SQL Server only the second.
  if (adapter.supportsReturning !== adapter.supportsTransactionalDdl) throw wrongDatabase('Kysely');
  const dialect = adapter.supportsReturning ? 'postgres' : 'mysql';
  const given = db.isTransaction ? await transactionOf(db as Trx, dialect) : undefined;
  if (!given) hookExecutors(db.getExecutor());
  const layer: Layer<Trx> = {
    database: adapter,
    dialect,
    given,
    async transaction(body, level) {
      if (given) throw noSecondConnection();
      const builder = level
        ? db.transaction().setIsolationLevel(level.toLowerCase() as Lowercase<typeof level>)
        : db.transaction();
      return await builder.execute(async (tx) => await body(await transactionOf(tx, dialect)));
    },
    run: (work, tx, gate) => work(viewOf(tx, gate, plugins)),
  };
  return await runOnLayer(layer, args as FencedArguments<Trx, T>);
}

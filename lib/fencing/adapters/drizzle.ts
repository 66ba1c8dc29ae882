import { setImmediate as nextTurn } from 'node:timers/promises';
import { LockUsageError } from '../../common/errors.js';
import { sharedState } from '../../core/context/shared-state.js';
import type { Row } from '../../sql-schema/dialects.js';
import { KEEP_ALIVE } from '../keep-alive.js';
import { rowsOf, surviveHangUp } from './shared/driver-connection.js';
import { gateOf, type StatementGate } from './shared/gate.js';
import {
  type FencedArguments,
  type Layer,
  type LayerTransaction,
  noSecondConnection,
  replaceMethod,
  wrongDatabase,
  wrongSource,
} from './shared/layer.js';
import { inSavepoint } from './shared/layer-savepoint.js';
import { databasesAround, needsHook, routeStatement } from './shared/root-client.js';
import { runOnLayer } from './shared/run-on-layer.js';
import { isInTransaction, type ServerDialect } from './shared/server.js';
import { isPlainRead } from './shared/statements.js';

/** A database or a transaction of Drizzle. It is described by its shape, which is the same for every driver. */
export interface DrizzleSource {
  transaction(work: never): unknown;
}

/** What `db.transaction` gives its callback. */
export type DrizzleTransaction<Db extends DrizzleSource> = Parameters<Db['transaction']>[0] extends (
  tx: infer Tx,
) => unknown
  ? Tx
  : never;

type Send = () => Promise<unknown>;

interface Prepared {
  readonly client?: object;
  readonly query: { readonly sql: string };
  execute: (this: Prepared, ...values: unknown[]) => Promise<unknown>;
}

type PrepareQuery = (query: { sql: string; params: unknown[] }, ...rest: unknown[]) => Prepared;

/** Runs a database's or a transaction's statements. */
interface Session {
  prepareQuery: PrepareQuery;
  readonly client?: object;
}

/** The members that Drizzle's types hide. */
interface Internals {
  readonly dialect: object;
  readonly session: Session;
  readonly schema?: unknown;
  readonly nestedIndex?: number;
  readonly mode?: unknown;
  readonly $replicas?: readonly Internals[];
  transaction<T>(work: (tx: Internals) => Promise<T>, config?: { isolationLevel: string }): Promise<T>;
}

const DIALECTS: Readonly<Record<string, ServerDialect>> = { PgDialect: 'postgres', MySqlDialect: 'mysql' };

/** Drizzle names a savepoint by its depth, and MySQL forgets the outer one of two with the same name. */
const DEPTHS_PER_CALL = 100;

/** The gate behind each session that work was given. */
const gatesOfViews = sharedState('drizzle views', () => new WeakMap<object, StatementGate<Internals>>());

/** The pools of each database that has been fenced, by its dialect object: its own, and those of its replicas. */
const pools = sharedState('drizzle pools', () => new WeakMap<object, WeakSet<object>>());

const joinedCalls = new WeakMap<object, number>();

const isPostgresJs = (session: Session): boolean => kindOf(session) === 'PostgresJsSession';

/** Postgres.js fails a statement first and the transaction next, and throws in a timer if another is sent in between. */
function sendOn(session: Session, send: Send): Promise<unknown> {
  return isPostgresJs(session)
    ? send().catch((error: unknown) => nextTurn().then(() => Promise.reject(error)))
    : send();
}

/** The `prepareQuery` of the session's class, whatever has been put in front of it, with `around` each execution. */
function plainPrepare(session: Session, around = (_sql: string, send: Send) => send()): PrepareQuery {
  return (...args) => {
    const prepared = (session.constructor.prototype as Session).prepareQuery.apply(session, args);
    const execute = prepared.execute.bind(prepared);
    prepared.execute = (...values) => around(args[0].sql, () => sendOn(session, () => execute(...values)));
    return prepared;
  };
}

function behindGate(session: Session, gate: StatementGate<Internals>): PrepareQuery {
  return plainPrepare(session, (sql, send) => gate.statement(sql, send));
}

async function query(prepare: PrepareQuery, dialect: ServerDialect, sql: string): Promise<Row[]> {
  const answer = await prepare({ sql, params: [] }).execute();
  return rowsOf(dialect === 'mysql' && Array.isArray(answer) ? answer[0] : answer);
}

/** The transaction as the work gets it. It refuses statements after the end, when its connection has other work. */
function viewOf(tx: Internals, gate: StatementGate<Internals>, depth = tx.nestedIndex): Internals {
  const session = Object.assign(Object.create(tx.session) as Session, { prepareQuery: behindGate(tx.session, gate) });
  gatesOfViews.set(session, gate);
  const Transaction = tx.constructor as new (...args: unknown[]) => Internals;
  const view = new Transaction(tx.dialect, session, tx.schema, depth, tx.mode);
  const open = view.transaction.bind(view);
  // Postgres.js sends a savepoint's own statements itself, so those that are waiting at the gate must go first.
  const drain = (): Promise<void> => gate.runWork('SELECT', async () => undefined);
  const savepoint = async <T>(work: (inner: Internals) => T | PromiseLike<T>): Promise<T> => {
    const inside = async (inner: Internals): Promise<T> => await work(viewOf(inner, gate));
    if (!isPostgresJs(tx.session)) return await open(inside);
    await drain();
    return await open((inner) => inside(inner).finally(drain));
  };
  view.transaction = (work) => inSavepoint(gate, savepoint, work);
  return view;
}

function transactionOf(tx: Internals, dialect: ServerDialect): LayerTransaction<Internals> {
  const { session } = tx;
  return {
    tx,
    id: gatesOfViews.get(session)?.tx.session ?? session,
    intercept(gate) {
      surviveHangUp(dialect === 'postgres' ? session.client : undefined);
      // The work may also use the application's own object, such as `txHost.tx`.
      gate.onEnd(replaceMethod(tx, 'transaction', (work) => viewOf(tx, gate).transaction(work)));
      // With a pooled connection of pg or mysql2, Drizzle sends the COMMIT as any other statement.
      const sendsCommit = /^(NodePg|MySql2|Neon)Session$/.test(kindOf(session));
      // Postgres.js fails a transaction for any statement that has failed outside a savepoint. An empty one succeeds
      // even between a savepoint's error and its rollback.
      const keepAlive = isPostgresJs(session) ? ';' : KEEP_ALIVE;
      return {
        sees: sendsCommit ? 'all' : 'statements',
        query: (sql) => query(plainPrepare(session), dialect, sql === KEEP_ALIVE ? keepAlive : sql),
        remove: replaceMethod(session, 'prepareQuery', behindGate(session, gate)),
      };
    },
  };
}

/** Drizzle's own name for an object's class, which survives bundling. */
function kindOf(object: object): string {
  return String(Reflect.get(object.constructor, Symbol.for('drizzle:entityKind')));
}

/** Wraps the class of the prepared statements, since an application prepares some at boot, before any fenced call. */
function hookDatabase(db: Internals): void {
  const own = pools.get(db.dialect) ?? new WeakSet();
  pools.set(db.dialect, own);
  for (const { session } of [db, ...(db.$replicas ?? [])]) if (session.client) own.add(session.client);
  const prototype = Object.getPrototypeOf(db.session.prepareQuery({ sql: '', params: [] })) as Prepared;
  if (!needsHook(prototype)) return;
  const { execute } = prototype;
  prototype.execute = function (...values) {
    const outside: Send = () => execute.apply(this, values);
    const database = databasesAround().find((each) => this.client && pools.get(each)?.has(this.client));
    if (!database) return outside();
    const inside = async (gate: StatementGate<Internals>): Promise<unknown> => {
      const { session } = gate.tx;
      const moved = Object.create(this, { client: { value: session.client } }) as Prepared;
      return await gate.statement(this.query.sql, () => sendOn(session, () => execute.apply(moved, values)));
    };
    return routeStatement(database, () => isPlainRead(this.query.sql), inside, outside);
  };
}

async function openOn(tx: Internals, dialect: ServerDialect): Promise<LayerTransaction<Internals>> {
  gatesOfViews.get(tx.session)?.assertOpen();
  const open = transactionOf(tx, dialect);
  const ask = (sql: string): Promise<Row[]> => query(plainPrepare(tx.session), dialect, sql);
  if (gateOf(open.id) || (await isInTransaction(dialect, ask))) return open;
  throw new LockUsageError('fencedTransaction() was given a Drizzle transaction that has ended.');
}

/**
 * Runs `work` in a transaction that commits only if no later holder has written, under any exclusive lock that the call
 * is inside. A holder that has lost a lock is rolled back, and gets a `LockLostError`. Given an open transaction, it
 * fences that.
 */
export async function fencedTransaction<Db extends DrizzleSource, T>(
  source: Db,
  ...args: FencedArguments<DrizzleTransaction<Db>, T>
): Promise<Awaited<T>> {
  const db = Object(source) as Internals;
  if (typeof db.session?.prepareQuery !== 'function') throw wrongSource(source, 'a Drizzle database or transaction');
  const dialect = DIALECTS[kindOf(db.dialect)];
  if (!dialect) throw wrongDatabase('Drizzle');
  const given = db.nestedIndex === undefined ? undefined : await openOn(db, dialect);
  const layer: Layer<Internals> = {
    database: db.dialect,
    dialect,
    given,
    async transaction(body, level) {
      if (given) throw noSecondConnection();
      const begin = async (tx: Internals): ReturnType<typeof body> => {
        if (tx.session.client === db.session.client) {
          throw new LockUsageError(
            'fencedTransaction() needs Drizzle on a pool. On one connection, the statements of other requests would ' +
              'be part of the transaction.',
          );
        }
        hookDatabase(db);
        return await body(transactionOf(tx, dialect));
      };
      return await db.transaction(begin, level && { isolationLevel: level.toLowerCase() });
    },
    run(work, tx, gate, joined) {
      if (given || !joined) return work(viewOf(tx, gate));
      joinedCalls.set(gate, (joinedCalls.get(gate) ?? 0) + 1);
      return work(viewOf(tx, gate, DEPTHS_PER_CALL * (joinedCalls.get(gate) ?? 0)));
    },
  };
  return await runOnLayer(layer, args as unknown as FencedArguments<Internals, T>);
}

import type { Row } from '../../sql-schema/dialects.js';
import { ISOLATION_LEVELS, type IsolationLevel } from '../adapter.js';
import { type Client, clientInside, type Handle, handleOf } from './prisma/client.js';
import { follow, hookClient } from './prisma/hooks.js';
import { type FencedArguments, type Layer, type LayerTransaction, wrongDatabase, wrongSource } from './shared/layer.js';
import { runOnLayer } from './shared/run-on-layer.js';
import { type ServerDialect, withDriverCode } from './shared/server.js';

/** A Prisma client or transaction. It is described by its shape, since each application generates its own class. */
export interface PrismaSource {
  $queryRawUnsafe(query: string): PromiseLike<unknown>;
}

/** What `$transaction` gives its callback. */
export type PrismaTransaction<Client> = Omit<Client, '$connect' | '$disconnect' | '$on' | '$use' | '$extends'>;

const DIALECTS: Readonly<Record<string, ServerDialect>> = { postgresql: 'postgres', mysql: 'mysql' };

const LEVELS: Readonly<Record<IsolationLevel, string>> = {
  'READ COMMITTED': 'ReadCommitted',
  'REPEATABLE READ': 'RepeatableRead',
  SERIALIZABLE: 'Serializable',
};

/**
 * Prisma's own limits are 2 s for a connection and 5 s for the work, and the wait for a frozen holder's row alone takes
 * a lease. The lock's `maxHold` bounds the work instead.
 */
const LIMITS = { maxWait: 30_000, timeout: 2 ** 31 - 1 };

/** Runs one of the fence's statements on the first client, past the application's extensions. */
async function query({ _originalClient: client }: Client, handle: Handle, sql: string): Promise<Row[]> {
  try {
    // Prisma cannot read the `void` that an advisory lock returns.
    const givesRows = /^(WITH|SELECT(?! pg_advisory))| RETURNING /.test(sql);
    const answer = await client[givesRows ? '$queryRawUnsafe' : '$executeRawUnsafe'](sql).requestTransaction(handle);
    return givesRows ? (answer as Row[]) : [{ affectedRows: answer }];
  } catch (error) {
    const { meta } = error as { meta?: { code?: string; driverAdapterError?: { cause?: { originalCode?: string } } } };
    throw withDriverCode(error, meta?.driverAdapterError?.cause?.originalCode ?? meta?.code);
  }
}

function transactionOf(tx: Client, handle: Handle): LayerTransaction<Client> {
  return {
    tx,
    id: handle.id,
    intercept(gate) {
      follow(gate, tx);
      return { sees: 'all', query: (sql) => query(tx, handle, sql) };
    },
  };
}

/**
 * Runs `work` in a transaction that commits only if no later holder has written, under any exclusive lock that the call
 * is inside. A holder that has lost a lock is rolled back, and gets a `LockLostError`. Given the `tx` of an open
 * transaction, it fences that.
 */
export async function fencedTransaction<Source extends PrismaSource, T>(
  source: Source,
  ...args: FencedArguments<PrismaTransaction<Source>, T>
): Promise<Awaited<T>> {
  const client = Object(source) as Client;
  if (typeof client._activeProvider !== 'string') throw wrongSource(source, 'a Prisma client or transaction');
  const dialect = DIALECTS[client._activeProvider];
  if (!dialect) throw wrongDatabase('Prisma');
  hookClient(client);
  const given = await handleOf(client);
  const configured = client._engineConfig.transactionOptions?.isolationLevel;
  const layer: Layer<Client> = {
    database: client._engine,
    dialect,
    isolationLevel: ISOLATION_LEVELS.find((level) => LEVELS[level] === configured),
    given: given && transactionOf(client, given),
    transaction: (body, level) =>
      (given ? client._originalClient : client).$transaction(
        async (tx) => await body(transactionOf(tx, (await handleOf(tx)) as Handle)),
        { ...LIMITS, isolationLevel: level && LEVELS[level] },
      ),
    async run<R>(work: (tx: Client) => R, tx: Client, _gate: unknown, joined: boolean): Promise<Awaited<R>> {
      if (given || !joined) return await work(tx);
      // The client that this call was given may have other extensions than the one that opened the transaction.
      return await work(await clientInside(client, tx));
    },
  };
  return await runOnLayer(layer, args as unknown as FencedArguments<Client, T>);
}

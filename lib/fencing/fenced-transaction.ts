import { describeValue, LockDeadlockError, LockLostError, LockUsageError, quote } from '../common/errors.js';
import { checkOptionNames } from '../common/values.js';
import { findAwaiting } from '../core/context/awaiting.js';
import { currentScope, openLinks, type Scope } from '../core/context/scope.js';
import { locksIn } from '../core/holding/held-lock.js';
import { isAwaitedBy, type Transaction, transactionsIn } from '../core/holding/transaction.js';
import { FENCE_LOCK, type Fenceable, lossOf, type Lock } from '../core/types/lock.js';
import { parsePrefix, parseSchema } from '../sql-schema/tables.js';
import { type FullAdapter, ISOLATION_LEVELS, type IsolationLevel } from './adapter.js';
import { StaleSnapshotError } from './fence-rows.js';
import { BeginAgain, dialectOf, FenceTable } from './fence-table.js';
import { Fence, fenceOf, type FenceRequest } from './fence.js';
import { fencedCallsIn } from './fenced-call.js';
import { asHeldLock, checkLock, type FencedKey, innermostLock, keysAround, keysOf } from './fenced-keys.js';
import { failedCallsIn, refuseLeftOver } from './left-over.js';
import { joinOrOutwait, type Patience } from './waiting.js';

/** The options of `fencedTransaction`. */
export interface FencedTransactionOptions {
  /** Starts the name of the fence table, and keeps applications apart. Default: `'distributed_lock_'`. */
  readonly prefix?: string;
  /** The fence table's schema on PostgreSQL. Default: the data layer's setting, or else where the user's path leads. */
  readonly schema?: string;
  /** For a transaction that this call opens. Default: the data layer's setting, or else `'READ COMMITTED'`. */
  readonly isolationLevel?: IsolationLevel;
}

const DEFAULT_WAIT_MS = 30_000;

/**
 * A transaction that could not begin is tried again: for a missing table, a few busy holders, and MySQL's deadlock among
 * those who wait for a key's first row when its insert is rolled back.
 */
const MOST_BEGINNINGS = 10;

/** The lock's own `wait`, unless that says "try once" or "for good", which are not meant for this. */
function patienceOf(lock: Lock): Patience {
  const call = asHeldLock(lock)?.call;
  const runtime = call?.connection.runtime;
  const waits = [call?.limits.waitMs, runtime?.settings.limits.waitMs];
  return {
    waitMs: waits.find((ms) => ms && ms !== Infinity) ?? DEFAULT_WAIT_MS,
    warn: (message) => runtime?.logger.warn(message),
  };
}

/** For each hold: the raises of its row that have been started, by pool and table. */
const raisesOfHold = new WeakMap<object, { database: object; tableId: string; done: Promise<unknown> }[]>();

/** Raises an outer lock's row once, in a short transaction of its own, so that the calls under it need only share it. */
async function raiseOnce<Tx>(
  adapter: FullAdapter<Tx>,
  request: FenceRequest<Tx, unknown>,
  key: FencedKey,
): Promise<void> {
  const { database } = adapter;
  const { hold } = key;
  const raises = raisesOfHold.get(hold) ?? [];
  raisesOfHold.set(hold, raises);
  let raise = raises.find((each) => each.database === database && each.tableId === request.table.id);
  if (!raise) {
    const only = { ...request, lock: key.lock, keys: [{ ...key, role: 'exclusive' as const }], work: (): void => {} };
    raises.push((raise = { database, tableId: request.table.id, done: runInOwn(adapter, only, 'READ COMMITTED') }));
  }
  try {
    await raise.done;
  } catch (error) {
    raisesOfHold.set(
      hold,
      raises.filter((each) => each !== raise),
    );
    throw error;
  }
}

async function runInOwn<Tx, T>(
  adapter: FullAdapter<Tx>,
  request: FenceRequest<Tx, T>,
  level: IsolationLevel,
): Promise<Awaited<T>> {
  const { lock, table, patience } = request;
  for (const key of request.keys) if (key.role === 'shared') await raiseOnce(adapter, request, key);
  let started = false;
  const work = (tx: Tx): T => ((started = true), request.work(tx));
  for (let beginnings = 1; ; beginnings++) {
    let transaction: Transaction | undefined;
    try {
      const result = await adapter.transaction(async (tx) => {
        const supervision = adapter.supervise(tx);
        transaction = supervision.transaction;
        const fence = new Fence(adapter, tx, transaction, supervision, level, lock.leaseMs, patience);
        const outcome = await fence.run({ lock, keys: request.keys, table, patience, work });
        await fence.whenIdle();
        return outcome;
      }, level);
      await transaction?.end(true);
      return result;
    } catch (error) {
      await transaction?.end(false);
      if (started || beginnings === MOST_BEGINNINGS) throw error;
      if (error instanceof BeginAgain) await error.prepare();
      else if (table.dialect.isMissingTable(error)) table.forget();
      else if (!(error instanceof StaleSnapshotError || error instanceof LockDeadlockError)) throw error;
    }
  }
}

/** The fenced transactions on the adapter's database that are open in `scope`, innermost first. */
function fencesIn<Tx>(scope: Scope, adapter: FullAdapter<Tx>): Fence<Tx>[] {
  const fences = transactionsIn(scope).map(fenceOf);
  return fences.filter((fence) => fence?.adapter.database === adapter.database) as Fence<Tx>[];
}

async function runInOpen<Tx, T>(adapter: FullAdapter<Tx>, tx: Tx, request: FenceRequest<Tx, T>): Promise<Awaited<T>> {
  const scope = currentScope();
  const { lock, table, patience } = request;
  const supervision = adapter.supervise(tx);
  const { transaction } = supervision;
  const around = fencesIn(scope, adapter);
  const known = fenceOf(transaction);
  let { keys } = request;
  for (const other of around.filter((fence) => fence !== known && !fence.failure && fence.blocks(request))) {
    const wanted = fencedCallsIn(scope, other.transaction)[0] ?? other.transaction;
    if (!isAwaitedBy(other.transaction, await findAwaiting([wanted]))) continue;
    const blocked = keys.filter((key) => other.blocks({ table, keys: [key] }));
    if (blocked.some((key) => key.lock === lock)) {
      throw new LockUsageError(
        `Cannot fence a second transaction with ${quote(lock.key)} inside the first: it would wait for itself. ` +
          'Pass the first one to fencedTransaction(), or none.',
        { key: lock.key },
      );
    }
    // The first transaction has the rows of the outer locks, and keeps later holders out for both.
    keys = keys.map((key) => (blocked.includes(key) ? { ...key, role: 'doubtful' } : key));
  }
  if (!transactionsIn(scope).includes(transaction)) {
    // Nothing saw this transaction begin, so the locks may have been taken inside it.
    const locks = new Set(keys.flatMap(({ role, lock: each }) => (role !== 'doubtful' && asHeldLock(each)) || []));
    for (const each of locks)
      for (const frame of each.frames) transaction.keep(frame, { awaited: false, inScope: false });
  }
  // Asked again, since a sibling may have come first during the look above.
  const existing = fenceOf(transaction) as Fence<Tx> | undefined;
  const fence = existing ?? new Fence(adapter, tx, transaction, supervision, undefined, lock.leaseMs, patience);
  return await fence.run({ ...request, keys });
}

/** The transaction in the running call's context that it is part of. Waits for the end of one that it is not. */
async function fenceToJoin<Tx>(
  adapter: FullAdapter<Tx>,
  request: FenceRequest<Tx, unknown>,
): Promise<Fence<Tx> | undefined> {
  const scope = currentScope();
  const order = openLinks(scope).map(({ enclosure }): object => enclosure);
  for (const fence of fencesIn(scope, adapter)) {
    const { transaction } = fence;
    const inFencedWork = fencedCallsIn(scope, transaction).length > 0;
    // Outside its fenced work, the application's transaction concerns only a call that would wait for its rows.
    if (!inFencedWork && !fence.blocks(request)) continue;
    // A lock that was taken inside it, on such a row, was entered under the lock that it keeps.
    const position = order.indexOf(request.lock);
    const lockIsInside = !inFencedWork && position >= 0 && position < order.indexOf(transaction);
    // A transaction with no body of its own belongs to the holder that started it.
    const holder = lockIsInside || (!inFencedWork && !transaction.hasBody) ? asHeldLock(request.lock) : undefined;
    const joining = {
      transaction,
      holder,
      patience: request.patience,
      subject: 'A fencedTransaction call',
      waits: true,
    };
    if (await joinOrOutwait(joining)) return fence;
  }
  return undefined;
}

/** For a call that has a transaction in its context, or fenced work that has failed. */
async function joinOrRunInOwn<Tx, T>(
  adapter: FullAdapter<Tx>,
  request: FenceRequest<Tx, T>,
  level: IsolationLevel,
): Promise<Awaited<T>> {
  const failed = failedCallsIn(currentScope(), adapter.database);
  if (failed.length > 0) await refuseLeftOver(failed);
  const fence = await fenceToJoin(adapter, request);
  return await (fence ? fence.run(request) : runInOwn(adapter, request, level));
}

function readOptions<Tx>(
  adapter: FullAdapter<Tx>,
  options: FencedTransactionOptions,
): { table: FenceTable<Tx>; level: IsolationLevel | undefined } {
  checkOptionNames('fencedTransaction()', options, ['prefix', 'schema', 'isolationLevel']);
  const level = options.isolationLevel;
  if (level !== undefined && !ISOLATION_LEVELS.includes(level)) {
    throw new LockUsageError(
      `The option "isolationLevel" is ${describeValue(level)}. Expected one of: ${ISOLATION_LEVELS.join(', ')}.`,
    );
  }
  const schema = parseSchema(options.schema, dialectOf(adapter)) ?? adapter.schema;
  return { table: new FenceTable(adapter, parsePrefix(options.prefix), schema), level };
}

/** `fencedTransaction` for any data layer. `rest` is `[work, options?]` or `[lock, work, options?]`. */
export async function runFenced<Tx, T>(adapter: FullAdapter<Tx>, rest: readonly unknown[]): Promise<Awaited<T>> {
  const scope = currentScope();
  const implicit = typeof rest[0] === 'function';
  const args = implicit ? [innermostLock(scope), ...rest] : rest;
  const [given, work, options = {}] = args as [Lock | Fenceable | undefined, (tx: Tx) => T, FencedTransactionOptions?];
  const isFenceable = typeof given === 'object' && given !== null && FENCE_LOCK in given;
  const lock = checkLock(isFenceable ? await given[FENCE_LOCK]() : given);
  if (typeof work !== 'function') {
    throw new LockUsageError(`fencedTransaction() was given ${describeValue(work)} as its work. Expected a function.`);
  }
  const { table, level } = readOptions(adapter, options);
  lock.assertHeld();
  const locks = locksIn(scope);
  const keys = implicit && locks.length > 1 ? await keysAround(scope, lock) : keysOf(lock);
  const request = { lock, keys, table, work, patience: patienceOf(lock) };
  const run = (): Promise<Awaited<T>> => {
    if (adapter.open !== undefined) return runInOpen(adapter, adapter.open, request);
    // Under MySQL's own default, a nested call would read a snapshot from before it had its lock.
    const ownLevel = level ?? adapter.isolationLevel ?? 'READ COMMITTED';
    const meetsOthers = openLinks(scope).some(({ enclosure }) => 'transaction' in enclosure);
    return meetsOthers ? joinOrRunInOwn(adapter, request, ownLevel) : runInOwn(adapter, request, ownLevel);
  };
  // A handle from `acquire` is at work meanwhile, which the pool and a shutdown must see.
  const handle = asHeldLock(lock);
  try {
    return await (handle && !locks.includes(handle) ? handle.use(scope, run) : run());
  } catch (cause) {
    // A holder that was frozen meets a closed connection first, which is only the consequence.
    const loss = cause instanceof LockLostError ? undefined : lossOf(lock);
    throw loss ? new LockLostError(loss.message, { key: lock.key, cause }) : cause;
  }
}

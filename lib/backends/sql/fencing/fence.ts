import type { QueryRunner } from 'typeorm';
import { LockLostError, LockUsageError, toError } from '../../../core/errors.js';
import type { Lock } from '../../../core/lock.js';
import { codeOf, type Database } from '../database.js';
import type { Tables } from '../tables.js';
import { boundIdleTime, raiseFences } from './fence-rows.js';

/** `QueryRunner.query`, without its overloads. */
export type Query = (sql: string, ...rest: unknown[]) => Promise<unknown>;

/** The error that `lock.assertHeld()` throws, if it does. */
export function lossOf(lock: Lock): Error | undefined {
  try {
    lock.assertHeld();
    return undefined;
  } catch (error) {
    return toError(error);
  }
}

async function track<T>(pending: Set<Promise<unknown>>, work: Promise<T>): Promise<T> {
  pending.add(work);
  try {
    return await work;
  } finally {
    pending.delete(work);
  }
}

async function drain(pending: Set<Promise<unknown>>): Promise<void> {
  while (pending.size > 0) await Promise.allSettled(pending);
}

/**
 * Stands between one transaction and its connection. It checks the locks at `COMMIT`, and rolls back as soon as one is
 * lost. From then on it refuses statements, each of which would otherwise commit by itself, unfenced.
 */
export class Fence {
  /** `failed`: rolled back by us, while the transaction's owner has yet to end it. */
  state: 'open' | 'failed' | 'committed' | 'ended' = 'open';
  private readonly query: Query;
  private readonly unfencedQuery: QueryRunner['query'];
  /** Each lock that must be held, and for how many calls. */
  private readonly locks = new Map<Lock, number>();
  private readonly statements = new Set<Promise<unknown>>();
  private readonly calls = new Set<Promise<unknown>>();
  private readonly heartbeat: NodeJS.Timeout;
  private bounded: Promise<string | undefined> | undefined;
  private rollingBack: Promise<void> | undefined;
  private failure: Error | undefined;
  private sawError = false;

  constructor(
    readonly runner: QueryRunner,
    private readonly database: Database,
    private readonly idleMs: number,
    /** Whether the application opened the transaction, and will end it. */
    private readonly borrowed: boolean,
    /** Called once the database has no transaction open any more. */
    private readonly onFree: () => void = () => undefined,
  ) {
    // eslint-disable-next-line @typescript-eslint/unbound-method -- it is only put back
    this.unfencedQuery = runner.query;
    this.query = runner.query.bind(runner) as Query;
    runner.query = ((sql, ...rest) => this.intercept(sql, rest)) satisfies Query as QueryRunner['query'];
    this.heartbeat = setInterval(() => this.beat(), idleMs / 4).unref();
  }

  /** Runs one call's work in the transaction. If it fails, so does the whole transaction. */
  run<T>(lock: Lock, tables: Tables, work: () => T): Promise<Awaited<T>> {
    return track(this.calls, this.runCall(lock, tables, work));
  }

  /** Rolls back, unless the transaction has ended. Never rejects: a dead connection has rolled back by itself. */
  rollBack(failure: Error): Promise<void> {
    if (this.state === 'open') {
      this.state = 'failed';
      this.failure = failure;
      this.rollingBack = (async (): Promise<void> => {
        // A statement that TypeORM has yet to send would be overtaken, and then commit by itself.
        await drain(this.statements);
        await this.query('ROLLBACK').catch(() => undefined);
        await this.cleanUp();
      })();
    }
    return this.rollingBack ?? Promise.resolve();
  }

  private async runCall<T>(lock: Lock, tables: Tables, work: () => T): Promise<Awaited<T>> {
    // A nested call's own lock ends before the commit. Its fence row stays locked, and holds up the next holder.
    const untilCommit = this.borrowed || this.locks.size === 0;
    this.watch(lock, 1);
    try {
      const send = (sql: string): Promise<unknown> => this.send(sql);
      await (this.bounded ??= boundIdleTime(this.database, send, this.idleMs));
      await raiseFences(this.database, tables, send, lock);
      lock.assertHeld();
      const result = await work();
      lock.assertHeld();
      if (this.failure) throw this.failure;
      return result;
    } catch (cause) {
      const message = 'The transaction was rolled back, because a fencedTransaction call inside it failed.';
      await this.rollBack(cause instanceof LockLostError ? cause : new LockUsageError(message, { cause }));
      throw cause;
    } finally {
      if (!untilCommit) this.watch(lock, -1);
    }
  }

  private watch(lock: Lock, change: 1 | -1): void {
    const count = (this.locks.get(lock) ?? 0) + change;
    if (count > 0 && this.state === 'open') {
      this.locks.set(lock, count);
      lock.signal.addEventListener('abort', this.checkLocks);
    } else {
      this.locks.delete(lock);
      lock.signal.removeEventListener('abort', this.checkLocks);
    }
  }

  /** A holder that is stuck past `maxHold` would otherwise keep the fence rows from its successor. */
  private readonly checkLocks = (): void => {
    const loss = [...this.locks.keys()].map(lossOf).find(Boolean);
    if (loss) void this.rollBack(loss);
  };

  /** A live holder's transaction never looks idle, however long it waits for something else. */
  private beat(): void {
    this.checkLocks();
    if (this.statements.size === 0) this.send('SELECT 1').catch(() => undefined);
  }

  private async intercept(sql: string, rest: unknown[]): Promise<unknown> {
    if (this.state === 'committed' || (this.state === 'ended' && this.borrowed)) return this.query(sql, ...rest);
    if (sql === 'COMMIT') return this.commit();
    if (sql === 'ROLLBACK') {
      await this.rollBack(new LockUsageError('The fenced transaction has ended. Await all of its work inside it.'));
      return this.end('ended');
    }
    // Lets TypeORM unwind its savepoints, which went with the transaction.
    if (this.failure && sql.startsWith('ROLLBACK TO ')) return undefined;
    return this.send(sql, ...rest);
  }

  private async send(sql: string, ...rest: unknown[]): Promise<unknown> {
    if (this.failure) throw this.failure;
    try {
      return await track(this.statements, this.query(sql, ...rest));
    } catch (error) {
      this.sawError = true;
      // MySQL has rolled everything back, and would commit each further statement by itself.
      if (codeOf(error) === 'ER_LOCK_DEADLOCK') void this.rollBack(toError(error));
      throw error;
    }
  }

  private async commit(): Promise<void> {
    await drain(this.calls);
    await drain(this.statements);
    // PostgreSQL answers the COMMIT of an aborted transaction with a rollback and no error. This fails instead.
    if (this.sawError) await this.send('SELECT 1');
    this.checkLocks();
    if (this.failure) throw this.failure;
    clearInterval(this.heartbeat);
    this.unwatchAll();
    await this.query('COMMIT');
    this.end('committed');
    await this.cleanUp();
  }

  private end(state: 'committed' | 'ended'): void {
    this.state = state;
    // A borrowed runner goes on to other transactions.
    if (this.borrowed) this.runner.query = this.unfencedQuery;
  }

  private unwatchAll(): void {
    for (const lock of this.locks.keys()) lock.signal.removeEventListener('abort', this.checkLocks);
    this.locks.clear();
  }

  private async cleanUp(): Promise<void> {
    clearInterval(this.heartbeat);
    this.unwatchAll();
    this.onFree();
    const restore = await this.bounded?.catch(() => undefined);
    if (restore) await this.query(restore).catch(() => undefined);
  }
}

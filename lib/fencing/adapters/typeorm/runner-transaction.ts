import type { QueryRunner } from 'typeorm';
import { LockUsageError, toError } from '../../../common/errors.js';
import { currentScope } from '../../../core/context/scope.js';
import { locksIn } from '../../../core/holding/held-lock.js';
import { Transaction } from '../../../core/holding/transaction.js';
import type { Row } from '../../../sql-schema/dialects.js';
import type { Supervision } from '../../adapter.js';
import { type Fence, fenceOf, tooLate } from '../../fence.js';
import { fencedCallsIn } from '../../fenced-call.js';
import { rowsOf } from '../shared/driver-connection.js';
import { Savepoints } from '../shared/savepoints.js';
import { isPlainRead, type Query, StatementQueue } from '../shared/statements.js';

const MYSQL_STATUS_IN_TRANSACTION = 1;

// As TypeORM writes them.
const BEGINS = /^(START|SET) TRANSACTION/;
const ENDS_SAVEPOINT = /^(ROLLBACK TO|RELEASE SAVEPOINT) /;

/** What `QueryRunner.connect` gives on PostgreSQL and on SQLite. */
interface DriverConnection {
  readonly inTransaction: boolean;
  query(sql: string): Promise<{ rows: Row[] }[]>;
}

/**
 * Stands between one TypeORM transaction and its connection. It checks the locks at `COMMIT`, and frees the kept ones
 * after it. Once a fenced transaction has been rolled back it refuses statements, which would each commit unfenced.
 */
export class RunnerTransaction implements Supervision {
  readonly transaction = new Transaction();
  readonly savepoints = new Savepoints(this.transaction);
  /** The keys whose holders have written in this transaction. */
  readonly writtenUnder = new Set<string>();
  /** `failed`: rolled back by us, while the transaction's owner has yet to end it. */
  state: 'open' | 'committing' | 'failed' | 'committed' | 'ended' = 'open';
  /** Called once the database has no transaction open any more. */
  onFree: (() => void) | undefined;
  private readonly statements = new StatementQueue();
  /** The statements that begin the transaction, while they wait for the fence's first one. */
  private deferred: string[] | undefined;
  private rollingBack: Promise<void> | undefined;
  private failure: Error | undefined;
  private sawError = false;

  constructor(
    readonly runner: QueryRunner,
    /** The runner's own `query`. */
    private readonly query: Query,
    /** Whether the fence opened the transaction, and will release the runner. */
    private readonly own: boolean,
  ) {
    if (own && this.type === 'postgres') this.deferred = [];
    if (own) this.transaction.openedIn = currentScope();
  }

  /** Runs one of the fence's statements. On PostgreSQL the first travels in one request with `BEGIN`. */
  async fenceQuery(sql: string): Promise<Row[]> {
    if (this.state !== 'open') throw this.failure ?? tooLate();
    const rows = await this.send(() => (this.deferred?.length ? this.beginWith(sql) : this.query(sql)));
    // The application's COMMIT was under way before the first call.
    if (!this.runner.isTransactionActive) throw tooLate();
    return Array.isArray(rows) ? (rows as Row[]) : rowsOf(rows);
  }

  /** What the runner's `query` does while this is its transaction. Not `async`: each statement would pay for that. */
  intercept(sql: string, rest: unknown[]): Promise<unknown> {
    const { state, fence, savepoints } = this;
    if (state === 'committed' || this.statements.callerHasTurn) return this.query(sql, ...rest);
    // The application's runner goes on to other work, but not for fenced work that has outlived its transaction.
    if (state === 'ended' && !this.own && !this.callerIsAtWork) return this.query(sql, ...rest);
    const isUnfenced = !fence && !this.own && !this.failure;
    if (sql === 'ROLLBACK') {
      const end = (): void => this.end('ended');
      return (isUnfenced ? this.query(sql, ...rest) : this.rollBack(tooLate())).finally(end);
    }
    if (sql === 'COMMIT' && state !== 'committing') return this.commit();
    if (this.deferred && !fence && BEGINS.test(sql)) return Promise.resolve(void this.deferred.push(sql));
    this.transaction.undoLog.note(sql);
    if (isUnfenced) return this.sendUnfenced(sql, rest);
    if (state !== 'committing') {
      const meetsSavepoint = savepoints.anyMatter || ENDS_SAVEPOINT.test(sql);
      return meetsSavepoint ? this.sendAmongSavepoints(sql, rest) : this.sendWork(sql, rest);
    }
    // On SQLite the application's transaction has the runner that all other requests use too.
    const shared = !this.own && this.type === 'better-sqlite3';
    return shared ? this.statements.add(() => this.query(sql, ...rest)) : Promise.reject(tooLate());
  }

  enterCall(): (failure: Error) => boolean {
    return this.savepoints.enterCall();
  }

  rollBack(failure: Error): Promise<void> {
    if (this.state === 'open' || this.state === 'committing') {
      this.state = 'failed';
      this.failure = failure;
      void this.fence?.fail(failure);
      this.rollingBack = this.statements.add(async () => {
        // The application has committed meanwhile. The connection may be another's by now.
        if (!this.own && !this.runner.isTransactionActive) this.end('ended');
        else if (!this.deferred?.splice(0).length) await this.sendRollback();
        const restore = this.fence?.close();
        this.free();
        if (restore) await this.query(restore).catch(() => undefined);
      });
    }
    return this.rollingBack ?? Promise.resolve();
  }

  /** The runner goes back to the pool. If its transaction is still open, nobody will end it. */
  async beforeRelease(): Promise<void> {
    if (!this.transaction.open) return;
    if (this.fence) await this.rollBack(tooLate());
    this.end('ended');
  }

  private get fence(): Fence<unknown> | undefined {
    return fenceOf(this.transaction);
  }

  private get type(): string {
    return this.runner.connection.options.type;
  }

  private get callerIsAtWork(): boolean {
    return fencedCallsIn(currentScope(), this.transaction).some(({ running }) => running);
  }

  private async beginWith(sql: string): Promise<Row[] | undefined> {
    // The isolation level becomes a part of START TRANSACTION.
    const script = `${this.deferred?.splice(0).join('; ').replace('; SET TRANSACTION', '')}; ${sql}`;
    this.runner.connection.logger.logQuery(script, undefined, this.runner);
    // Past TypeORM, which drops the rows of a request with several statements.
    return (await ((await this.runner.connect()) as DriverConnection).query(script)).at(-1)?.rows;
  }

  private async sendUnfenced(sql: string, rest: unknown[]): Promise<unknown> {
    const locks = locksIn(currentScope());
    if (locks.length > 0 && !isPlainRead(sql)) {
      for (const { holds } of locks) for (const { key } of holds) this.writtenUnder.add(key);
    }
    return await this.query(sql, ...rest).catch((error: unknown) => {
      // Only the server's own errors have a severity.
      this.transaction.undoLog.aborted ||= this.type === 'postgres' && 'severity' in toError(error);
      throw error;
    });
  }

  private async sendAmongSavepoints(sql: string, rest: unknown[]): Promise<unknown> {
    const undoes = sql.startsWith('ROLLBACK TO ');
    if (ENDS_SAVEPOINT.test(sql)) await this.savepoints.beforeEnd(!undoes);
    if (undoes) return await this.rollBackTo(sql, rest);
    if (this.savepoints.anyOpen) await this.savepoints.beforeStatement(sql);
    this.savepoints.assertNotLeftOver(sql);
    return await this.sendWork(sql, rest);
  }

  private sendWork(sql: string, rest: unknown[]): Promise<unknown> {
    const query = (): Promise<unknown> => this.query(sql, ...rest);
    return this.send(() => (this.deferred?.length ? this.begin().then(query) : query()));
  }

  private send<T>(statement: () => Promise<T>): Promise<T> {
    return this.statements.add(() => {
      if (this.failure) throw this.failure;
      if (this.state === 'committed') throw tooLate();
      return statement().catch(async (error: unknown) => {
        this.sawError = true;
        if (!(await this.survivedError())) void this.rollBack(toError(error));
        throw error;
      });
    });
  }

  /** Which errors end a transaction depends on the server's settings, so it is asked. PostgreSQL refuses what follows. */
  private async survivedError(): Promise<boolean> {
    if (this.type === 'postgres') return true;
    if (this.type === 'better-sqlite3') return ((await this.runner.connect()) as DriverConnection).inTransaction;
    const reply = (await this.query('DO 0').catch(() => undefined)) as { serverStatus?: number } | undefined;
    return ((reply?.serverStatus ?? 0) & MYSQL_STATUS_IN_TRANSACTION) !== 0;
  }

  /** Never rejects: a dead connection has rolled back by itself. */
  private async sendRollback(): Promise<void> {
    try {
      await this.query('ROLLBACK');
    } catch {
      // pg takes the message with which the server ends a connection for the answer, and its pool would give that
      // connection to the next caller. A further statement fails only once pg has seen it close.
      if (this.type === 'postgres') await this.query('ROLLBACK').catch(() => undefined);
    }
  }

  private async rollBackTo(sql: string, rest: unknown[]): Promise<unknown> {
    const result = await this.send(() => this.query(sql, ...rest)).catch((error: unknown) => {
      // Lets TypeORM unwind its savepoints, which went with the transaction.
      if (!this.failure) throw error;
    });
    await this.fence?.raiseAgain();
    return result;
  }

  private async commit(): Promise<void> {
    if (this.callerIsAtWork) {
      throw new LockUsageError('Cannot commit inside the work of fencedTransaction(). Commit after it has returned.');
    }
    try {
      if (this.fence) await this.fence.beforeCommit();
      if (this.failure) throw this.failure;
      this.state = 'committing';
      await this.statements.add(() => this.sendCommit());
    } catch (error) {
      await this.rollBack(toError(error));
      throw error;
    }
    this.end('committed');
  }

  private async sendCommit(): Promise<void> {
    // PostgreSQL answers the COMMIT of an aborted transaction with a rollback and no error. This fails instead.
    if (this.sawError && !this.failure) await this.query('SELECT 1');
    this.fence?.assertFit();
    const failure = this.failure ?? this.transaction.loss;
    if (failure) throw failure;
    if (this.deferred?.length) await this.begin();
    // From here a loss must not start a rollback: the commit is on its way.
    const restore = this.fence?.close();
    try {
      await this.query('COMMIT');
    } finally {
      if (restore) await this.query(restore).catch(() => undefined);
    }
    this.free();
  }

  private async begin(): Promise<void> {
    for (const begin of this.deferred?.splice(0) ?? []) await this.query(begin);
  }

  private end(state: 'committed' | 'ended'): void {
    this.state = state;
    void this.transaction.end(state === 'committed');
  }

  private free(): void {
    this.onFree?.();
    this.onFree = undefined;
  }
}

import { LockUsageError, toError } from '../../../common/errors.js';
import { currentScope } from '../../../core/context/scope.js';
import { sharedState } from '../../../core/context/shared-state.js';
import { Transaction } from '../../../core/holding/transaction.js';
import type { Lock } from '../../../core/types/lock.js';
import type { Row } from '../../../sql-schema/dialects.js';
import { type Fence, fenceOf, tooLate } from '../../fence.js';
import { fencedCallsIn } from '../../fenced-call.js';
import { LockWatch } from './lock-watch.js';
import { Savepoints } from './savepoints.js';
import { StatementQueue, withoutLeadingComments } from './statements.js';
import { endingOf, isInTransaction, type RunSql, type ServerDialect, withDriverCode } from './server.js';

/** How a gate is attached to a data layer's transaction. */
export interface Interception {
  /** What the layer sends through the gate: its statements and its end, only its statements, or nothing. */
  readonly sees: 'all' | 'statements' | 'nothing';
  /** Runs one statement in the transaction, past the gate. */
  readonly query: RunSql;
  /** Called once, when the transaction has ended. */
  remove?(): void;
}

const ignore = (): undefined => undefined;

/** The gates of open transactions, by the transaction's id. */
const gates = sharedState('statement gates', () => new Map<unknown, unknown>());

export function gateOf<Tx>(id: unknown): StatementGate<Tx> | undefined {
  return gates.get(id) as StatementGate<Tx> | undefined;
}

/**
 * Stands between one transaction of a data layer and its connection. It runs statements one at a time, and refuses
 * them once the transaction has failed or ended, when each would commit by itself, unfenced.
 */
export class StatementGate<Tx> {
  /** What fenced calls run in. A transaction that the application opened gets a new one for each outermost call. */
  transaction = new Transaction();
  savepoints = new Savepoints(this.transaction);
  state: 'open' | 'ending' | 'ended' = 'open';
  failure: Error | undefined;
  /** Set by a stream or a cursor, whose errors do not pass the gate. */
  hasStreamed = false;
  readonly interception: Interception;
  private readonly id: unknown;
  readonly tx: Tx;
  private readonly queue = new StatementQueue();
  private readonly endListeners: (() => void)[] = [];
  private undone: Promise<void> | undefined;
  private firstError: unknown;
  private restoreSession: string | undefined;
  private watch: LockWatch | undefined;
  private layerCommitsNext = false;

  constructor(
    open: { readonly tx: Tx; readonly id: unknown; intercept(gate: StatementGate<Tx>): Interception },
    private readonly dialect: ServerDialect,
    /** Whether the fence opened the transaction. */
    readonly own: boolean,
  ) {
    this.tx = open.tx;
    this.id = open.id;
    if (own) this.transaction.openedIn = currentScope();
    this.interception = open.intercept(this);
    gates.set(this.id, this);
  }

  get fence(): Fence<unknown> | undefined {
    return fenceOf(this.transaction);
  }

  /** Whether the running call has this transaction's fenced work in its async context. */
  get callerIsAtWork(): boolean {
    return fencedCallsIn(currentScope(), this.transaction).some(({ running }) => running);
  }

  /** For `Supervision.watchUntilEnd`. */
  watchUntilEnd(lock: Lock): Transaction {
    (this.watch ??= new LockWatch(this, lock.leaseMs)).add(lock);
    return this.watch.whole;
  }

  /** Gives the application's transaction a new `transaction`, for its next outermost call. */
  startOver(): void {
    this.transaction = new Transaction();
    this.savepoints = new Savepoints(this.transaction);
  }

  onEnd(listener: () => void): void {
    this.endListeners.push(listener);
  }

  assertOpen(): void {
    if (this.state !== 'open') throw this.failure ?? tooLate();
  }

  /** Runs one of the fence's own statements. */
  query(sql: string): Promise<readonly Row[]> {
    // The error gets its code first, since it may become the failure of the transaction.
    return this.run(() =>
      this.interception.query(sql).catch((error: unknown) => Promise.reject(withDriverCode(error))),
    );
  }

  /** Runs a statement of the layer's, which may be its `COMMIT` or `ROLLBACK`. */
  statement<T>(sql: string, send: () => Promise<T>): Promise<T> {
    const code = withoutLeadingComments(sql);
    this.transaction.undoLog.note(code);
    const ending = this.queue.callerHasTurn ? undefined : endingOf(code);
    return ending ? (this[ending](send) as Promise<T>) : this.runWork(sql, send);
  }

  /** Runs a statement of the application's. A write waits for the end of a savepoint beside it. */
  async runWork<T>(sql: string, send: () => Promise<T>): Promise<T> {
    const { savepoints } = this;
    if (savepoints.anyOpen && !this.queue.callerHasTurn) await savepoints.beforeStatement(sql);
    savepoints.assertNotLeftOver(sql);
    return await this.run(send);
  }

  /** Runs a statement in its turn. One that only unwinds a savepoint of the layer's may run `afterFailure` too. */
  async run<T>(send: () => Promise<T>, afterFailure = false): Promise<T> {
    if (this.queue.callerHasTurn) return await send();
    this.assertOpen();
    return await this.queue.add(async () => {
      if (this.failure && (!afterFailure || this.state === 'ended')) throw this.failure;
      try {
        return await send();
      } catch (error) {
        this.firstError ??= error;
        // Which errors end a MySQL transaction depends on the server's settings. PostgreSQL refuses what follows one.
        const ended = this.dialect === 'mysql' && !this.failure && !(await this.isAlive());
        if (ended) void this.fail(toError(error));
        throw error;
      }
    });
  }

  /**
   * Undoes the transaction's writes and frees its rows now. The layer still has a transaction to roll back afterwards,
   * an empty one, which also catches any statement that does not pass the gate. Never rejects.
   */
  async fail(failure: Error): Promise<void> {
    if (!this.failure && this.state !== 'ended') {
      this.failure = failure;
      this.undone = this.queue.add(async () => {
        if (this.state === 'ended') return;
        await this.interception.query('ROLLBACK AND CHAIN').catch(ignore);
        // The application may close its connection and never say ROLLBACK.
        void this.watch?.whole.end(false);
        await this.restore();
      });
      void this.fence?.fail(failure);
    }
    await this.undone;
  }

  /** Waits for the fenced calls that are still at work, and throws unless they all had their locks to the end. */
  async checkFence(fence = this.fence): Promise<void> {
    // The gate does not know of every savepoint, and a rollback to one undoes the rows that were raised since.
    await fence?.raiseAgain();
    await fence?.beforeCommit();
  }

  /** Stops a fence's watch of the locks. The session keeps its idle limit until the transaction ends. */
  closeFence(fence = this.fence): void {
    this.restoreSession = fence?.close() ?? this.restoreSession;
  }

  /** Commits with `send`, or rolls back and rejects. Without `send`, the layer does the one or the other next. */
  async commit<T>(send?: () => Promise<T>): Promise<T | undefined> {
    this.assertOpen();
    try {
      if (this.callerIsAtWork) {
        throw new LockUsageError('Cannot commit inside the work of fencedTransaction(). Return from it instead.');
      }
      await this.checkFence();
      this.state = 'ending';
      return await this.queue.add(async () => {
        await this.assertAlive();
        // From here a loss must not start a rollback: the commit is on its way.
        this.closeFence();
        this.state = 'ended';
        if (send) return await send();
        // The layer gives up the connection with its own COMMIT, so the idle limit could not be lifted after that.
        if (this.restoreSession) await this.interception.query('COMMIT');
        this.layerCommitsNext = true;
        return undefined;
      });
    } catch (error) {
      await this.fail(toError(error));
      if (send) await this.interception.query('ROLLBACK').catch(ignore);
      throw error;
    } finally {
      await this.end();
    }
  }

  /** After `commit` without `send`: the layer's own COMMIT has been answered, so a reservation may be released. */
  afterLayerCommit(): void {
    void this.watch?.whole.end(true);
  }

  /** Rolls back with `send`. Without it, the layer does that next. */
  async rollBack<T>(send?: () => Promise<T>): Promise<T | undefined> {
    this.assertOpen();
    this.state = 'ending';
    // Nothing is left to undo but what the layer is about to.
    this.failure ??= tooLate();
    void this.fence?.fail(this.failure);
    try {
      return await this.queue.add(async () => await send?.());
    } finally {
      await this.end();
    }
  }

  /** The layer has given up the transaction by itself, as after a hang-up. Nothing more is sent on its connection. */
  abandon(): void {
    this.state = 'ended';
    this.failure ??= tooLate();
    void this.fence?.fail(this.failure);
    this.closeFence();
    this.restoreSession = undefined;
    this.detach();
  }

  private isAlive(): Promise<boolean> {
    return isInTransaction(this.dialect, this.interception.query).catch(() => false);
  }

  /** A server answers the COMMIT of a transaction that an error has ended as if all were well. */
  private async assertAlive(): Promise<void> {
    const unseen = this.hasStreamed || (this.interception.sees === 'nothing' && this.fence !== undefined);
    const inDoubt = unseen || (this.dialect === 'postgres' && this.firstError !== undefined);
    if (inDoubt && !this.failure && !(await this.isAlive())) {
      const message = 'The fenced transaction was rolled back: an error had ended it, and the work went on.';
      throw new LockUsageError(message, { cause: this.firstError });
    }
    const failure = this.failure ?? this.watch?.loss;
    if (failure) throw failure;
    if (this.transaction.open) this.fence?.assertFit();
  }

  private async restore(): Promise<void> {
    this.closeFence();
    const statement = this.restoreSession;
    this.restoreSession = undefined;
    if (statement) await this.interception.query(statement).catch(ignore);
  }

  private async end(): Promise<void> {
    this.state = 'ended';
    await this.queue.add(() => this.restore());
    this.detach();
  }

  private detach(): void {
    if (gates.get(this.id) !== this) return;
    gates.delete(this.id);
    this.interception.remove?.();
    for (const listener of this.endListeners) listener();
    this.watch?.stop();
    if (!this.layerCommitsNext) void this.watch?.whole.end(!this.failure);
  }
}

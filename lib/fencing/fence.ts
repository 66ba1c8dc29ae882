import { LockLostError, LockUsageError, toError } from '../common/errors.js';
import { currentScope, isThenable, runInside, type Scope } from '../core/context/scope.js';
import { isStandIn, type Transaction } from '../core/holding/transaction.js';
import type { Lock } from '../core/types/lock.js';
import { toSeconds } from '../sql-schema/dialects.js';
import type { FullAdapter, Supervision } from './adapter.js';
import { attached } from './attached.js';
import { FenceRows } from './fence-rows.js';
import type { FenceTable } from './fence-table.js';
import { FAILURE_REMEMBERED_MS, FencedCall, fencedCallsIn } from './fenced-call.js';
import { asHeldLock, type FencedKey, type KeyRole, watchLoss } from './fenced-keys.js';
import { isHangUp, KEEP_ALIVE } from './keep-alive.js';
import { type Patience, waitForTurn } from './waiting.js';

/** What one `fencedTransaction` call asks for. */
export interface FenceRequest<Tx, T> {
  /** The innermost lock, or the one that was given. */
  readonly lock: Lock;
  readonly keys: readonly FencedKey[];
  readonly table: FenceTable<Tx>;
  readonly patience: Patience;
  readonly work: (tx: Tx) => T;
}

/** What a transaction has fenced in one table. */
interface Fenced {
  readonly rows: FenceRows;
  readonly keys: Map<string, FencedKey>;
}

const fences = attached<Transaction, Fence<unknown>>('fence');

/** MySQL's `wait_timeout` as a pool's sessions have it. */
const sessionTimeouts = new WeakMap<object, number>();

export const tooLate = (): Error =>
  new LockUsageError('The fenced transaction has ended. Await all of its work inside it.');

export function fenceOf(transaction: Transaction): Fence<unknown> | undefined {
  return fences.get(transaction);
}

/** The fencing of one database transaction: the keys that must stay held, their rows, and the calls that take turns. */
export class Fence<Tx> {
  /** Set once the transaction must not commit. */
  failure: Error | undefined;
  /** Hears of `failure`. */
  onFailure: ((failure: Error) => void) | undefined;
  private readonly tables = new Map<string, Fenced>();
  private readonly root: FencedCall;
  /** The call that opened the transaction. */
  private first: FencedCall | undefined;
  /** Each stops the watch of one key's lock. */
  private readonly unwatches: (() => void)[] = [];
  private readonly heartbeat: NodeJS.Timeout;
  private beating = false;
  private closed = false;
  /** Whether a savepoint may be older than a row's raise, and so undo it. */
  private raisedLate = false;
  private restoreSession: string | undefined;

  constructor(
    readonly adapter: FullAdapter<Tx>,
    readonly tx: Tx,
    readonly transaction: Transaction,
    private readonly supervision: Supervision,
    /** The isolation level if the fence opened the transaction, and `undefined` if the application did. */
    private readonly ownLevel: string | undefined,
    private readonly leaseMs: number,
    readonly patience: Patience,
  ) {
    this.root = new FencedCall(transaction, undefined);
    this.heartbeat = setInterval(() => this.beat(), leaseMs / 4).unref();
    transaction.lossListener = this.checkLocks;
    fences.set(transaction, this as Fence<unknown>);
  }

  /** Whether this transaction has locked one of the request's rows, so that another would wait for it. */
  blocks({ table, keys }: Pick<FenceRequest<Tx, unknown>, 'table' | 'keys'>): boolean {
    return keys.some(({ key, role }) => {
      const roles = [role, this.tables.get(table.id)?.keys.get(key)?.role ?? 'doubtful'];
      return roles.includes('exclusive') && !roles.includes('doubtful');
    });
  }

  /** Runs one call's work in the transaction. If it fails, so does the savepoint around it, or else the transaction. */
  async run<T>(request: FenceRequest<Tx, T>): Promise<Awaited<T>> {
    const turn = this.takeTurn(request.patience);
    const call = isThenable(turn) ? await turn : turn;
    const first = this.ownLevel !== undefined && !this.first;
    if (first) this.first = call;
    let confine: ((failure: Error) => boolean) | undefined;
    try {
      if (this.failure) throw this.failure;
      const { table } = request;
      let fenced = this.tables.get(table.id);
      fenced ??= this.addTable(table, (first ? table.knownName : undefined) ?? (await table.nameIn(this.tx, first)));
      const fresh = this.addKeys(fenced, request.keys);
      this.noteLock(request.lock);
      this.assertHeld(request);
      if (this.adapter.dialect === 'mysql') await this.boundIdleSession();
      this.raisedLate ||= !first && fresh.length > 0;
      await this.lockRows(fenced, fresh, first);
      this.assertHeld(request);
      confine = this.supervision.enterCall?.();
      const result = await runInside(currentScope(), call, () => request.work(this.tx));
      this.assertHeld(request);
      return result;
    } catch (cause) {
      const message = 'The transaction was rolled back, because a fencedTransaction call inside it failed.';
      const failure = cause instanceof LockLostError ? cause : new LockUsageError(message, { cause });
      if (failure === cause || this.failure || !confine?.(failure)) await this.fail(failure);
      throw cause;
    } finally {
      call.end();
    }
  }

  /** Gives a turn once no call beside the running one is at work in the transaction. End it, also if the work fails. */
  takeTurn(patience: Patience): FencedCall | Promise<FencedCall> {
    if (this.closed) throw this.failure ?? tooLate();
    const parent = this.parentIn(currentScope());
    return parent === this.root && parent.empty ? parent.enter() : waitForTurn(parent, patience);
  }

  /** Resolves when no call is at work. One that was let in may outlast the call that stopped waiting for it. */
  whenIdle(): Promise<void> | undefined {
    return this.root.empty ? undefined : this.root.whenEmpty();
  }

  /** Waits for the calls that are still at work, and throws unless the transaction may commit. */
  async beforeCommit(): Promise<void> {
    if (!this.root.empty) await this.root.whenEmpty();
    this.closed = true;
    for (const { rows, keys } of this.failure ? [] : this.tables.values()) {
      for (const key of keys.values()) {
        const stillHeld = (): boolean => key.role === 'doubtful' && asHeldLock(key.lock)?.open === true;
        if (!stillHeld()) continue;
        await rows.check([key]).catch((error: unknown) => {
          // A lock that has been released meanwhile may rightly have a later holder.
          if (stillHeld() || !(error instanceof LockLostError)) throw error;
        });
      }
    }
    this.assertFit();
  }

  /** Throws if a lock has been lost, or the transaction has failed. */
  assertFit(): void {
    this.checkLocks();
    if (this.failure) throw this.failure;
  }

  /** Stops watching the locks. Gives the statement that returns the session to the pool as it was, if it needs one. */
  close(): string | undefined {
    const { restoreSession } = this;
    this.closed = true;
    this.restoreSession = undefined;
    clearInterval(this.heartbeat);
    for (const unwatch of this.unwatches.splice(0)) unwatch();
    this.transaction.lossListener = undefined;
    return restoreSession;
  }

  /** Dooms the transaction, and rolls it back at once where the adapter can. Never rejects. */
  async fail(failure: Error): Promise<void> {
    if (!this.failure) this.root.rememberedUntilMonoMs = performance.now() + FAILURE_REMEMBERED_MS;
    this.failure ??= failure;
    this.onFailure?.(this.failure);
    await this.supervision.rollBack(this.failure);
  }

  /** A rollback to a savepoint has undone what was raised and set since that savepoint. */
  async raiseAgain(): Promise<void> {
    if (!this.raisedLate || this.failure) return;
    try {
      for (const fenced of this.tables.values()) await this.lockRows(fenced, [...fenced.keys.values()], false);
    } catch (error) {
      await this.fail(toError(error));
    }
  }

  /** Like `assertFit`, for one call's own keys. Checking all for each of many nested calls would take quadratic time. */
  private assertHeld({ lock, keys }: FenceRequest<Tx, unknown>): void {
    lock.assertHeld();
    const failure = this.failure ?? keys.map((key) => key.loss()).find(Boolean);
    if (failure) throw failure;
  }

  /** The innermost call in `scope` that still takes nested ones. A call that lost its context is the first call's. */
  private parentIn(scope: Scope): FencedCall {
    let call: FencedCall | undefined = fencedCallsIn(scope, this.transaction)[0] ?? this.first;
    while (call?.done) call = call.parent;
    return call ?? this.root;
  }

  private addTable({ id, dialect }: FenceTable<Tx>, name: string): Fenced {
    const rows = new FenceRows(dialect, name, (sql) => this.adapter.query(this.tx, sql), this.leaseMs);
    const fenced = { rows, keys: new Map<string, FencedKey>() };
    this.tables.set(id, fenced);
    return fenced;
  }

  /** Ties the lock to the transaction, which may go on after the call. */
  private noteLock(lock: Lock): void {
    const { transaction, supervision, ownLevel } = this;
    const outlasting = ownLevel === undefined ? (supervision.watchUntilEnd?.(lock) ?? transaction) : undefined;
    if (!isStandIn(lock)) return;
    transaction.standIns.push(lock);
    if (outlasting) lock.keepFor(outlasting);
  }

  /** Starts to watch the keys, and gives those whose rows have yet to be locked. */
  private addKeys({ keys: known }: Fenced, keys: readonly FencedKey[]): FencedKey[] {
    const fresh = keys.filter(({ key, token, role }) => {
      const earlier = known.get(key);
      return earlier?.token !== token || (earlier.role === 'doubtful' && role !== 'doubtful');
    });
    for (const each of fresh) {
      if (each.role === 'doubtful' && known.has(each.key)) continue;
      known.set(each.key, each);
      if (!this.closed) this.unwatches.push(watchLoss(each.lock, this.checkLocks));
    }
    return fresh;
  }

  private async lockRows({ rows }: Fenced, keys: readonly FencedKey[], first: boolean): Promise<void> {
    const withRole = (role: KeyRole): FencedKey[] => keys.filter((key) => key.role === role);
    const [shared, exclusive] = [withRole('shared'), withRole('exclusive')];
    const checkSnapshot = this.ownLevel !== 'READ COMMITTED' && !(first && shared.length === 0);
    if (shared.length > 0) {
      const unraised = await rows.check(shared);
      if (unraised.length > 0) await rows.raise(unraised, checkSnapshot);
      await rows.share(shared);
    }
    if (exclusive.length > 0) await rows.raise(exclusive, checkSnapshot);
  }

  /** MySQL has no idle limit for one transaction. This one is the session's, which the pool will use again. */
  private async boundIdleSession(): Promise<void> {
    const { adapter, tx } = this;
    if (this.restoreSession) return;
    let own = sessionTimeouts.get(adapter.database);
    own ??= Number((await adapter.query(tx, 'SELECT @@SESSION.wait_timeout AS seconds'))[0]?.seconds);
    sessionTimeouts.set(adapter.database, own);
    if (this.failure) throw this.failure;
    this.restoreSession = `SET SESSION wait_timeout = ${own}`;
    await adapter.query(tx, `SET SESSION wait_timeout = ${toSeconds(this.leaseMs)}`);
  }

  /** A holder that is stuck past `maxHold` would otherwise keep the fence rows from its successor. */
  private readonly checkLocks = (): void => {
    let loss: Error | undefined;
    for (const { keys } of this.tables.values()) for (const key of keys.values()) loss ??= key.loss();
    loss ??= this.transaction.loss;
    if (loss) void this.fail(loss);
  };

  /** A live holder's transaction never looks idle, however long it waits for something else. */
  private beat(): void {
    this.checkLocks();
    if (this.beating || this.failure) return;
    this.beating = true;
    this.adapter.query(this.tx, KEEP_ALIVE).then(
      () => (this.beating = false),
      (error: unknown) => {
        this.beating = false;
        // Work that sends nothing more would otherwise be told "ok".
        if (isHangUp(error) && !this.supervision.isBlind && !this.closed) void this.fail(toError(error));
      },
    );
  }
}

import { LockUsageError } from '../../../common/errors.js';
import { currentScope, runInside } from '../../../core/context/scope.js';
import type { Transaction } from '../../../core/holding/transaction.js';
import { fenceOf } from '../../fence.js';
import { FAILURE_REMEMBERED_MS, type FencedCall, fencedCallsIn } from '../../fenced-call.js';
import { outwaitSavepoint } from '../../waiting.js';
import { isPlainRead } from './statements.js';

interface Savepoint {
  readonly outer: Savepoint | undefined;
  /** Its turn, if it is inside fenced work. */
  readonly call: FencedCall | undefined;
  open: boolean;
  hasOthersWrites: boolean;
  /** Why it must be rolled back. */
  failure: Error | undefined;
}

const UNWINDS = /\b(rollback\s+to|release\s+savepoint)\b/i;

/** The savepoints of one transaction. A rollback to one undoes the work inside it, all of that, and nothing else. */
export class Savepoints {
  private innermost: Savepoint | undefined;
  private anyUndone = false;

  constructor(private readonly transaction: Transaction) {}

  get anyOpen(): boolean {
    return this.innermost !== undefined;
  }

  /** Whether `beforeStatement` or `assertNotLeftOver` could stop a statement. */
  get anyMatter(): boolean {
    return this.anyOpen || this.anyUndone;
  }

  /** Runs the data layer's savepoint. Inside fenced work it takes a turn, like a nested call. */
  async run<T>(savepoint: () => Promise<T>): Promise<T> {
    const fence = fenceOf(this.transaction);
    const atWork = fencedCallsIn(currentScope(), this.transaction).some(({ running }) => running);
    if (!fence || !atWork) return await this.track(undefined, savepoint);
    const call = await fence.takeTurn(fence.patience);
    try {
      return await this.track(call, () => runInside(currentScope(), call, savepoint));
    } finally {
      call.end();
    }
  }

  /** For `Supervision.enterCall`. */
  enterCall(): (failure: Error) => boolean {
    const { innermost } = this;
    return (failure) => {
      // A call that was let in beside the savepoint would have its failure pinned on the wrong work.
      if (!innermost?.open || this.isBeside(innermost)) return false;
      innermost.failure ??= failure;
      return true;
    };
  }

  /** Holds back a write from beside the open savepoint. */
  async beforeStatement(sql: string): Promise<void> {
    const fence = fenceOf(this.transaction);
    for (let savepoint; fence && !fence.failure && (savepoint = this.innermost)?.call;) {
      if (!this.isBeside(savepoint) || isPlainRead(sql)) return;
      if (!(await outwaitSavepoint(savepoint.call, fence.patience))) savepoint.hasOthersWrites = true;
      if (savepoint.open) return;
    }
  }

  /** Waits for the fenced calls inside the innermost savepoint. Throws if it is to be released although one has failed. */
  async beforeEnd(release: boolean): Promise<void> {
    const { innermost } = this;
    if (!innermost) return;
    const ownCall = fencedCallsIn(currentScope(), this.transaction).find(({ running }) => running);
    // A savepoint that a nested call set by hand is not the one that we know of.
    if (ownCall !== innermost.call) return;
    await (ownCall?.whenEmpty() ?? fenceOf(this.transaction)?.whenIdle());
    if (release && innermost.failure) throw innermost.failure;
  }

  /** Runs the body of the savepoint that `run` has opened. Once it has failed, its branches can write no more. */
  async runBody<T>(body: () => T): Promise<Awaited<T>> {
    const [call] = fencedCallsIn(currentScope(), this.transaction);
    if (!call || call !== this.innermost?.call) return await body();
    try {
      const result = await body();
      await this.beforeEnd(true);
      return result;
    } catch (cause) {
      await this.beforeEnd(false);
      const message = 'The savepoint around this write has been rolled back. Await all of its work inside it.';
      call.undone = new LockUsageError(message, { cause });
      call.rememberedUntilMonoMs = performance.now() + FAILURE_REMEMBERED_MS;
      this.anyUndone = true;
      throw cause;
    }
  }

  /** Throws if `sql` is a write from the work of a savepoint that was rolled back. */
  assertNotLeftOver(sql: string): void {
    if (!this.anyUndone) return;
    const failure = fencedCallsIn(currentScope(), this.transaction).find(({ undone }) => undone)?.undone;
    if (failure && !isPlainRead(sql) && !UNWINDS.test(sql)) throw failure;
  }

  private isBeside({ call }: Savepoint): boolean {
    const calls = fencedCallsIn(currentScope(), this.transaction);
    return call !== undefined && calls.length > 0 && !calls.includes(call);
  }

  private async track<T>(call: FencedCall | undefined, savepoint: () => T): Promise<Awaited<T>> {
    const outer = this.innermost;
    const own: Savepoint = { outer, call, open: true, hasOthersWrites: false, failure: undefined };
    this.innermost = own;
    const noteRollback = this.transaction.undoLog.savepoint();
    try {
      return await savepoint();
    } catch (cause) {
      noteRollback();
      const message = "The transaction was rolled back, because a savepoint's rollback undid another call's writes.";
      if (own.hasOthersWrites) await fenceOf(this.transaction)?.fail(new LockUsageError(message, { cause }));
      throw cause;
    } finally {
      own.open = false;
      if (outer) outer.hasOthersWrites ||= own.hasOthersWrites;
      while (this.innermost && !this.innermost.open) this.innermost = this.innermost.outer;
    }
  }
}

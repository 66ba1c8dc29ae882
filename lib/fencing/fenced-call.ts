import { enclosuresIn, type Scope } from '../core/context/scope.js';
import type { InTransaction, Transaction } from '../core/holding/transaction.js';

/** Not for good, or work that retries from inside itself would grow its scope with each failure. */
export const FAILURE_REMEMBERED_MS = 60_000;

/**
 * One call's turn in a fenced transaction. The calls nested in it take turns, or a savepoint that one of them rolls
 * back would undo the others' writes too.
 */
export class FencedCall implements InTransaction {
  readonly kind = 'fenced call';
  /** Whether its own work has yet to end. */
  running = true;
  /** The nested calls that have their turn. More than one only where they would otherwise deadlock. */
  readonly inside = new Set<FencedCall>();
  private readonly queue = new Map<FencedCall, () => void>();
  /** On a savepoint's turn that was rolled back: the error for what its left-over branches write. */
  undone: Error | undefined;
  /** Until when it stays in scope after a failure, for those branches. On the outermost call, it holds for all. */
  rememberedUntilMonoMs = 0;
  private readonly root: FencedCall;
  private onDone: (() => void) | undefined;

  constructor(
    readonly transaction: Transaction,
    readonly parent: FencedCall | undefined,
  ) {
    this.root = parent?.root ?? this;
  }

  get open(): boolean {
    if (this.running || this.transaction.open) return true;
    return performance.now() < Math.max(this.rememberedUntilMonoMs, this.root.rememberedUntilMonoMs);
  }

  /** Whether it and everything in it has ended. */
  get done(): boolean {
    return !this.running && this.empty;
  }

  /** Whether no nested call is left. */
  get empty(): boolean {
    return this.inside.size + this.queue.size === 0;
  }

  /** Gives a new nested call its turn, whoever else has one. */
  enter(): FencedCall {
    const call = new FencedCall(this.transaction, this);
    this.inside.add(call);
    return call;
  }

  /** Queues a nested call, and calls `onTurn` when its turn has come, which may be at once. */
  enqueue(call: FencedCall, onTurn: () => void): void {
    this.queue.set(call, onTurn);
    this.passTurn();
  }

  /** Lets a queued call in, whoever else is. */
  admit(call: FencedCall): void {
    const onTurn = this.queue.get(call);
    this.queue.delete(call);
    this.inside.add(call);
    onTurn?.();
  }

  /** Its own work has ended, or it has given up waiting. */
  end(): void {
    this.running = false;
    this.passTurn();
  }

  /** Resolves when no nested call is left. */
  async whenEmpty(): Promise<void> {
    while (!this.empty) await new Promise<void>((resolve) => (this.onDone = resolve));
  }

  private passTurn(): void {
    if (this.inside.size > 0) return;
    const next = this.queue.keys().next().value;
    if (next) return this.admit(next);
    this.onDone?.();
    if (this.running || !this.parent) return;
    this.parent.inside.delete(this);
    this.parent.queue.delete(this);
    this.parent.passTurn();
  }
}

/** The fenced calls of a scope that belong to `transaction`, innermost first. */
export function fencedCallsIn(scope: Scope, transaction: Transaction): FencedCall[] {
  return enclosuresIn<FencedCall>(scope, 'fenced call').filter((call) => call.transaction === transaction);
}

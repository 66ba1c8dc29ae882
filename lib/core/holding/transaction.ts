import type { LockLostError } from '../../common/errors.js';
import type { Connection } from '../application/connection.js';
import type { Awaiting } from '../context/awaiting.js';
import { type Enclosure, isThenable, openLinks, type Scope } from '../context/scope.js';
import { sharedState } from '../context/shared-state.js';
import type { Lock } from '../types/lock.js';
import type { LossListener, ReentryFrame } from './reentry-frame.js';
import { UndoLog } from './undo-log.js';

/** A call that was made inside a transaction and waits for a lock. */
export interface LockWait {
  readonly connection: Connection;
  readonly key: string;
  readonly scope: Scope;
  readonly awaiting: Awaiting;
  /** Makes it look at once for a kept lock to enter. */
  wake(): void;
}

/** A lock that a transaction keeps. */
export interface KeptLock {
  readonly frame: ReentryFrame;
  /** Whether a call that is known to be the transaction's has held it, and so may have left uncommitted writes. */
  guardsWrites: boolean;
}

/** What a fence gets in place of a lock from something that is none, such as a reservation. */
export interface StandIn extends Lock {
  readonly standsFor: object;
  /** Puts a release off until `transaction` has ended, even if the release's async context does not tell of that one. */
  keepFor(transaction: Transaction): void;
}

export const isStandIn = (lock: Lock): lock is StandIn => 'standsFor' in lock;

/** An enclosure that is, or is part of, a transaction. */
export interface InTransaction extends Enclosure {
  readonly transaction: Transaction;
}

const withFencedCommit = sharedState('fenced commits', () => new WeakSet<object>());

/** Whether a fenced transaction has begun and committed inside the lock. No rollback further out undoes that. */
export function hasFencedCommit(lock: object): boolean {
  return withFencedCommit.has(lock);
}

/** A callback that throws must not keep the locks from their release. */
function attempt(callback: (committed: boolean) => unknown, committed: boolean): unknown {
  try {
    return callback(committed);
  } catch {
    return undefined;
  }
}

/**
 * An open database transaction. It keeps the exclusive locks that are taken inside it until it ends, as a database
 * keeps row locks: the next holder would otherwise read data that is about to change.
 */
export class Transaction implements InTransaction, LossListener {
  readonly kind = 'transaction';
  readonly transaction = this;
  readonly lockWaits = new Set<LockWait>();
  readonly undoLog = new UndoLog();
  /** What it is fenced with besides real locks. */
  readonly standIns: StandIn[] = [];
  /** Where the fence opened it, if the fence did. */
  openedIn: Scope;
  open = true;
  /** Unset if it was started by a call and not around a callback. It may then have spread to that call's own caller. */
  hasBody = true;
  /** Hears that a kept lock is lost. */
  lossListener: (() => void) | undefined;
  private readonly kept = new Map<string, KeptLock[]>();
  private readonly endCallbacks: ((committed: boolean) => unknown)[] = [];
  private ending: Promise<void> | undefined;

  get keptLocks(): KeptLock[] {
    return this.kept.size === 0 ? [] : [...this.kept.values()].flat();
  }

  /** Why it must not commit, if a kept lock has been lost. */
  get loss(): LockLostError | undefined {
    return this.keptLocks.map(({ frame }) => frame.hold.check()).find(Boolean);
  }

  keptLock(connection: Connection, key: string): KeptLock | undefined {
    return this.kept.get(key)?.findLast(({ frame }) => frame.hold.call.connection === connection);
  }

  /** Whether `frame` is a turn under a lock that it keeps. */
  keeps(frame: ReentryFrame): boolean {
    const kept = this.keptLock(frame.hold.call.connection, frame.hold.key);
    return kept !== undefined && frame.isInside(kept.frame);
  }

  /** Keeps the lock that `frame` is in, and that frame's turn under it. */
  keep(frame: ReentryFrame, { awaited, inScope }: { awaited: boolean; inScope: boolean }): void {
    if (!this.open) return;
    const { hold } = frame;
    let kept = this.keptLock(hold.call.connection, hold.key);
    if (!kept || !this.keeps(frame)) {
      kept = { frame: frame.enclose(inScope ? 'transaction' : 'unscoped transaction'), guardsWrites: false };
      kept.frame.listener = this;
      hold.users++;
      this.kept.set(hold.key, [...(this.kept.get(hold.key) ?? []), kept]);
      // Calls of this transaction that asked side by side are queued behind a lock that now outlasts them.
      for (const wait of this.lockWaits) if (wait.key === hold.key) wait.wake();
    }
    kept.guardsWrites ||= awaited;
  }

  /** Calls `callback` when the transaction has ended, and frees the kept locks only after it has settled. */
  beforeRelease(callback: (committed: boolean) => unknown): void {
    this.endCallbacks.push(callback);
  }

  /** Frees the kept locks. Only the first call counts, and every call resolves when the stores have answered. */
  end(committed: boolean): Promise<void> {
    this.open = false;
    return (this.ending ??= this.release(committed));
  }

  onLoss(): void {
    this.lossListener?.();
  }

  private async release(committed: boolean): Promise<void> {
    if (committed) for (const { enclosure } of openLinks(this.openedIn)) withFencedCommit.add(enclosure);
    this.openedIn = undefined;
    const results = this.endCallbacks.splice(0).map((callback) => attempt(callback, committed));
    if (this.kept.size === 0 && !results.some(isThenable)) return;
    if (results.length > 0) await Promise.allSettled(results);
    const frames = this.keptLocks.map(({ frame }) => frame);
    this.kept.clear();
    for (const { hold } of frames) hold.users--;
    await Promise.all(frames.flatMap((frame) => frame.close() ?? []));
  }
}

/** The open transactions of a scope, innermost first. */
export function transactionsIn(scope: Scope): Transaction[] {
  const open: Transaction[] = [];
  for (const { enclosure } of openLinks(scope)) {
    const { transaction } = enclosure as Partial<InTransaction>;
    if (transaction?.open && !open.includes(transaction)) open.push(transaction);
  }
  if (open.length < 2) return open;
  // Of those without a body, all but the latest may be from calls that were started beside this one.
  const latest = open.find(({ hasBody }) => !hasBody);
  return open.filter((transaction) => transaction.hasBody || transaction === latest);
}

/** Whether the transaction's own body, or a fenced call in it, is among `awaiting`. */
export function isAwaitedBy(transaction: Transaction, awaiting: Awaiting): boolean {
  return [...awaiting].some((enclosure) => (enclosure as Partial<InTransaction>).transaction === transaction);
}

import { LockUsageError, quote, type LockLostError } from '../../common/errors.js';
import { admits } from '../../store/admission.js';
import type { Call } from '../application/call.js';
import type { ActiveHold } from '../application/runtime.js';

/** Hears that a frame's lock is lost. */
export interface LossListener {
  onLoss(error: LockLostError): void;
}

/** The hold that a tree of frames shares. */
export interface SharedHold extends ActiveHold {
  readonly call: Call;
  readonly loss: LockLostError | undefined;
  root: ReentryFrame;
  /** How many bodies, streams and transactions are using it. */
  users: number;
  /** The loss, if there is one. It reads the clock. */
  check(): LockLostError | undefined;
  start(): void;
  /** The last frame has closed. Resolves when the store has answered, unless there is nothing to wait for. */
  finish(): Promise<void> | undefined;
}

/** A transaction for which a frame keeps the lock. No call has an unscoped one in its context: a `QueryRunner`'s, say. */
export type Keeper = 'transaction' | 'unscoped transaction';

/** A call that waits to re-enter. */
export interface Branch {
  readonly call: Call;
  admit(frame: ReentryFrame): void;
  refuse(): void;
  abort(error: unknown): void;
}

/**
 * One call's stay inside a hold. Calls that re-enter from it are its branches: they queue here, as separate callers
 * would in the store, and the hold lasts until every frame has closed.
 */
export class ReentryFrame {
  listener: LossListener | undefined;
  private open = true;
  private inside: Set<ReentryFrame> | undefined;
  private queue: Set<Branch> | undefined;

  constructor(
    readonly hold: SharedHold,
    private parent: ReentryFrame | undefined,
    private readonly call: Call,
    /** Greater than that of every frame which this one is inside. */
    readonly depth: number,
    private readonly keeper?: Keeper,
  ) {}

  /** Throws unless `call` may re-enter from here. */
  checkReentry(call: Call): void {
    const { key } = this.hold;
    const loss = this.hold.check();
    if (loss) throw loss;
    if (this.keeper) return;
    if (!call.repeat && (!this.call.limits.reentrant || !call.limits.reentrant)) {
      throw new LockUsageError(
        `Cannot lock ${quote(key)}: this call already holds it, and it is not reentrant. ` +
          'Take it once, or leave "reentrant" on.',
        { key },
      );
    }
    if (this.call.mode === 'read' && call.mode !== 'read') {
      throw new LockUsageError(
        `Cannot write-lock ${quote(key)}: this call holds its read lock and would wait for itself. ` +
          'Take the write lock first, and read inside it.',
        { key },
      );
    }
  }

  /** Lets `branch` in, now or when its turn comes. */
  submit(branch: Branch): void {
    (this.queue ??= new Set()).add(branch);
    this.admitBranches();
    if (branch.call.limits.waitMs === 0 && this.queue.has(branch)) branch.refuse();
  }

  withdraw(branch: Branch): void {
    this.queue?.delete(branch);
    this.admitBranches();
  }

  /** The branch that an unscoped transaction keeps, if there is one. Its holder would otherwise wait for itself. */
  get unscopedBranch(): ReentryFrame | undefined {
    return [...(this.inside ?? [])].find(({ keeper }) => keeper === 'unscoped transaction');
  }

  isInside(other: ReentryFrame): boolean {
    let frame = this.parent;
    while (frame && frame !== other) frame = frame.parent;
    return frame === other;
  }

  /** Puts a new frame around this one, in its place. Until that is closed, this one's turn does not pass on. */
  enclose(keeper: Keeper): ReentryFrame {
    const { hold, parent } = this;
    const outer = new ReentryFrame(hold, parent, this.call, (this.depth + (parent?.depth ?? -1)) / 2, keeper);
    outer.inside = new Set([this]);
    this.parent = outer;
    parent?.inside?.delete(this);
    parent?.inside?.add(outer);
    if (!parent) hold.root = outer;
    return outer;
  }

  /** The call's own body has ended. Resolves when the store has answered, if that frees the lock. */
  close(): Promise<void> | undefined {
    this.open = false;
    this.listener = undefined;
    return this.leaveIfDone();
  }

  /** Tells this frame and all inside it. They are listed first, since a listener may release and so move them. */
  lose(error: LockLostError): void {
    const frames: ReentryFrame[] = [this];
    for (const frame of frames) for (const branch of frame.inside ?? []) frames.push(branch);
    for (const frame of frames) {
      for (const branch of frame.queue ?? []) branch.abort(error);
      frame.listener?.onLoss(error);
    }
  }

  private admitBranches(): void {
    if (this.hold.loss) return;
    const inside = (this.inside ??= new Set());
    for (const branch of this.queue ?? []) {
      const [sibling] = inside;
      // A branch of a semaphore borrows the one permit that its parent has.
      if (!admits({ mode: branch.call.mode, permits: 1 }, inside.size, sibling?.call.mode)) return;
      const frame = new ReentryFrame(this.hold, this, branch.call, this.depth + 1);
      this.queue?.delete(branch);
      inside.add(frame);
      branch.admit(frame);
    }
  }

  private leaveIfDone(): Promise<void> | undefined {
    if (this.open || this.queue?.size) return undefined;
    const { parent } = this;
    if (!parent) return this.inside?.size ? undefined : this.hold.finish();
    parent.inside?.delete(this);
    // Its branches take its place, or a method that starts its own next run would grow a chain for good.
    for (const branch of this.inside ?? []) {
      branch.parent = parent;
      parent.inside?.add(branch);
    }
    parent.admitBranches();
    return parent.leaveIfDone();
  }
}

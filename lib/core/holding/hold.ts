import { LockLostError, quote } from '../../common/errors.js';
import type { RosterPlace } from '../../common/roster.js';
import { timeLimit, type Timer } from '../../store/clock.js';
import type { Call } from '../application/call.js';
import type { ActiveHold, Runtime } from '../application/runtime.js';
import { ReentryFrame, type SharedHold } from './reentry-frame.js';

/** The claim that a hold is a turn under. */
export interface GrantedClaim {
  readonly key: string;
  readonly keyState: { holders: number };
  readonly heldUntilMonoMs: number;
  drop(reason: string): void;
  /** Passes the lock on. Gives the store's answer if that frees the claim. */
  endTurn(holder: Hold): Promise<void> | undefined;
  abandon(): void;
}

/** One caller's turn at one key, from its grant to its release or loss. Re-entering callers share it. */
export class Hold implements SharedHold {
  readonly call: Call;
  readonly askedAtMonoMs: number;
  root: ReentryFrame;
  users = 0;
  loss: LockLostError | undefined;
  private readonly runtime: Runtime;
  private readonly place: RosterPlace<ActiveHold>;
  private state: 'granted' | 'running' | 'lingering' | 'ended' = 'granted';
  /** 0 until the caller has all of its keys. Before that, the hold is nobody's business. */
  private id = 0;
  private waitMs = 0;
  private startedAtMonoMs = 0;
  private stuckAtMonoMs = Infinity;
  private longAtMonoMs = Infinity;
  private timer: Timer | undefined;

  constructor(
    private readonly claim: GrantedClaim,
    { call, askedAtMonoMs }: { readonly call: Call; readonly askedAtMonoMs: number },
    readonly token: bigint,
  ) {
    this.call = call;
    this.askedAtMonoMs = askedAtMonoMs;
    this.root = new ReentryFrame(this, undefined, call, 0);
    this.runtime = call.connection.runtime;
    this.place = this.runtime.holds.add(this);
    claim.keyState.holders++;
  }

  get backend(): string {
    return this.call.connection.name;
  }

  get ended(): boolean {
    return this.state === 'ended';
  }

  get inUse(): boolean {
    return this.users > 0 || this.state === 'granted';
  }

  get key(): string {
    return this.claim.key;
  }

  /** Starts the hold limits, once the caller has all of its keys. */
  start(): void {
    if (this.state !== 'granted') return;
    const now = this.runtime.clock.now();
    const { maxHoldMs } = this.call.limits;
    this.state = 'running';
    this.id = this.runtime.nextId();
    this.waitMs = now - this.askedAtMonoMs;
    this.startedAtMonoMs = now;
    if (maxHoldMs === undefined) this.longAtMonoMs = now + this.runtime.settings.longHoldMs;
    else this.stuckAtMonoMs = now + maxHoldMs;
    this.armTimer(now);
    if (!this.runtime.events.observed) return;
    this.runtime.emit(this.call, this.key, { type: 'acquired', id: this.id, waitMs: this.waitMs, token: this.token });
  }

  /** The loss, if there is one. It reads the clock, since after a freeze no timer has had its turn yet. */
  check(): LockLostError | undefined {
    if (this.state === 'ended') return this.loss;
    const now = this.runtime.clock.now();
    if (now >= this.claim.heldUntilMonoMs) {
      this.claim.drop(
        'its lease ran out with no confirmed renewal, as the store was unreachable or this process stalled',
      );
    } else if (now >= this.stuckAtMonoMs && this.state === 'running') {
      this.lose(`it was held for longer than maxHold (${this.call.limits.maxHoldMs} ms)`);
    }
    return this.loss;
  }

  /** Tells everybody inside, and only then lets the lock pass on. */
  lose(reason: string): void {
    if (this.loss) return;
    const { key, id, waitMs, token } = this;
    const error = new LockLostError(
      `Lost the lock ${quote(key)}: ${reason}. Another caller may hold it now, so check what was written since, ` +
        'or write through fencedTransaction.',
      { key },
    );
    this.loss = error;
    const mustEnd = this.state !== 'ended';
    this.state = 'ended';
    this.root.lose(error);
    if (id !== 0) {
      this.runtime.logger.warn(error.message);
      const holdMs = this.runtime.clock.now() - this.startedAtMonoMs;
      this.runtime.emit(this.call, key, { type: 'lost', id, waitMs, token, holdMs, error });
    }
    if (mustEnd) void this.end();
  }

  /** The last caller inside has left. Resolves when the store has answered, unless there is nothing to wait for. */
  finish(): Promise<void> | undefined {
    const { minHoldMs } = this.call.limits;
    const lingers = minHoldMs > 0 && this.state === 'running' && !this.runtime.stopping.signal.aborted;
    const leftMs = lingers ? this.startedAtMonoMs + minHoldMs - this.runtime.clock.now() : 0;
    if (leftMs > 0) {
      this.state = 'lingering';
      this.runtime.clock.clearTimeout(this.timer);
      this.timer = this.runtime.clock.setTimeout(() => void this.release(), Math.ceil(leftMs)).unref();
      return undefined;
    }
    const freed = this.release();
    // The store keeps trying by itself, so a silent one must not keep the caller from its result.
    return freed && timeLimit(this.runtime.clock, Math.ceil(this.runtime.settings.leaseMs / 3), freed);
  }

  /** The deadline has come nearer than the timer knows. */
  retime(): void {
    if (this.state !== 'running') return;
    this.runtime.clock.clearTimeout(this.timer);
    this.armTimer(this.runtime.clock.now());
  }

  /** At shutdown, a lock that is kept only for `minHold` is freed. */
  stopLingering(): void {
    if (this.state === 'lingering') void this.release();
  }

  /** At the end of `close()`. A caller that has started may still be at work, so its claim is left to expire. */
  abandon(): void {
    if (this.state !== 'granted') this.claim.abandon();
    this.lose('the LockService was closed, and shutdownTimeout passed before the work ended');
  }

  /** Gives the store's answer, if this frees the claim. */
  private release(): Promise<void> | undefined {
    if (this.state === 'ended') return undefined;
    this.state = 'ended';
    const { id, waitMs, token } = this;
    if (id !== 0 && this.runtime.events.observed) {
      const holdMs = this.runtime.clock.now() - this.startedAtMonoMs;
      this.runtime.emit(this.call, this.key, { type: 'released', id, waitMs, token, holdMs });
    }
    return this.end();
  }

  private end(): Promise<void> | undefined {
    this.runtime.clock.clearTimeout(this.timer);
    // A timer remembers the scope that made it. Kept, it would chain every run of a method that schedules itself.
    this.timer = undefined;
    this.claim.keyState.holders--;
    this.runtime.holds.remove(this.place);
    const freed = this.claim.endTurn(this);
    this.runtime.noteEnd();
    return freed;
  }

  /** Renewals move the deadline without touching the timer, which finds that out when it fires. */
  private armTimer(now: number): void {
    const dueAtMonoMs = Math.min(this.claim.heldUntilMonoMs, this.stuckAtMonoMs, this.longAtMonoMs);
    if (dueAtMonoMs === Infinity) return;
    this.timer = this.runtime.clock.setTimeout(() => this.onTimer(), Math.max(1, Math.ceil(dueAtMonoMs - now)));
    if (this.stuckAtMonoMs === Infinity) this.timer.unref();
  }

  private onTimer(): void {
    if (this.check()) return;
    const now = this.runtime.clock.now();
    if (now >= this.longAtMonoMs) {
      this.longAtMonoMs = Infinity;
      const by = this.call.label === undefined ? '' : ` by ${quote(this.call.label)}`;
      this.runtime.logger.warn(
        `The lock ${quote(this.key)} has been held${by} for ${Math.round(now - this.startedAtMonoMs)} ms. ` +
          'Set maxHold to bound it, or to Infinity if that is meant.',
      );
    }
    this.armTimer(now);
  }
}

import { follow, unfollow, type Abortable } from '../../common/abort.js';
import { quote, toError } from '../../common/errors.js';
import type { RosterPlace } from '../../common/roster.js';
import type { Clock, Timer } from '../../store/clock.js';
import type { ClaimInfo } from '../../store/contract.js';
import type { Call } from '../application/call.js';
import type { ActiveWait } from '../application/runtime.js';
import { lookAfter } from '../context/awaiting.js';
import type { Branch, ReentryFrame } from '../holding/reentry-frame.js';
import { type ClaimStatus, Deadline, type TimedWait } from './deadline.js';
import { earlierKeysError, timeoutError } from './timeout-error.js';

/** The batch that a waiter is part of. */
export interface WaiterBatch {
  readonly status: ClaimStatus;
  withdraw(waiter: Waiter): void;
}

/** One call's wait for its keys, one after another, under one deadline. */
export class Waiter implements Abortable, ActiveWait, Branch, TimedWait {
  /** Where it waits in the store's queue, if it does. */
  batch: WaiterBatch | undefined;
  /** Says whether the key is held in the call's own context, by a holder that was not seen to await it. */
  suspectsHolder: (() => boolean) | undefined;
  hasTakenKey = false;
  ended = false;
  private place: RosterPlace<ActiveWait> | undefined;
  /** The frame among whose branches it waits, if it does. */
  private parent: ReentryFrame | undefined;
  private frame: ReentryFrame | undefined;
  /** Set once the wait has been given up. */
  private outcome: { readonly error: unknown } | 'busy' | undefined;
  private onChange: (() => void) | undefined;
  private timer: Timer | undefined;

  constructor(
    readonly call: Call,
    public key: string,
    readonly fromHolder: boolean,
    readonly askedAtMonoMs: number = call.connection.runtime.clock.now(),
  ) {}

  get backend(): string {
    return this.call.connection.name;
  }

  get claim(): ClaimStatus | undefined {
    return this.batch?.status;
  }

  get opened(): boolean {
    return this.place !== undefined;
  }

  get waiting(): boolean {
    return !this.frame && !this.outcome;
  }

  get hasFrame(): boolean {
    return this.frame !== undefined;
  }

  /** Starts the deadline. */
  open(): void {
    const { signal, connection } = this.call;
    this.place = connection.runtime.waiters.add(this);
    if (signal) follow(signal, this);
    const checkInMs = Deadline.firstCheckMs(this.call);
    if (checkInMs !== Infinity) this.after(checkInMs, () => new Deadline(this).check());
  }

  /** Whether the wait has been given up. Throws if that was for any reason but a busy key that the caller allows for. */
  gaveUp(): boolean {
    if (typeof this.outcome === 'object') throw this.outcome.error;
    return this.outcome === 'busy';
  }

  /** Resolves when the waiter has been let in, has given up or is woken, and at the latest after `ms`. */
  nextChange(ms?: number): Promise<void> {
    // Waking by a promise lets the caller go on in its own async context, and not in the releaser's.
    return new Promise((resolve) => {
      const cancel = ms === undefined ? undefined : lookAfter(this.clock, ms, resolve);
      this.onChange = cancel ? (): void => (cancel(), resolve()) : resolve;
    });
  }

  wake(): void {
    this.onChange?.();
  }

  /** Leaves its place, and has `submit` give it a new one. Says whether it has to wait there. */
  queueWith(submit: (waiter: Waiter) => void): boolean {
    if (this.outcome) return false;
    this.leavePlace();
    try {
      submit(this);
    } catch (error) {
      // A back end of the user's own may throw. The wait must end all the same, and give back its earlier keys.
      this.abort(this.call.connection.unreachable(`lock ${quote(this.key)}`, toError(error), this.key));
    }
    return this.waiting;
  }

  /** Moves to the branches of a lock that the call turns out to be inside. */
  queueIn(parent: ReentryFrame): void {
    this.queueWith(() => (this.parent = parent).submit(this));
  }

  admit(frame: ReentryFrame): void {
    this.batch = this.parent = undefined;
    this.frame = frame;
    this.hasTakenKey = true;
    this.wake();
  }

  /** The frame that it was let into. From then on, closing it is the caller's duty. */
  takeFrame(): ReentryFrame | undefined {
    const { frame } = this;
    this.frame = undefined;
    return frame;
  }

  /** The one try found the key busy. */
  refuse(): void {
    if (this.outcome) return;
    if (this.call.optional || !this.claim) this.endAsBusy([]);
    else new Deadline(this).refused(this.claim.keyState);
  }

  endAsBusy(holders: readonly ClaimInfo[] | 'earlier keys'): void {
    const { call, key, claim } = this;
    if (call.optional) return this.giveUp('busy');
    if (holders === 'earlier keys') return this.abort(earlierKeysError(call, key));
    const blockers = claim ? { holders, heldHere: claim.keyState.holders > 0 } : 'branch';
    this.abort(timeoutError(call, key, this.suspectsHolder?.() ? 'own context' : blockers));
  }

  after(ms: number, step: () => void): void {
    const { clock } = this;
    clock.clearTimeout(this.timer);
    this.timer = clock.setTimeout(step, Math.max(1, Math.ceil(ms)));
  }

  abort(error: unknown): void {
    this.giveUp({ error });
  }

  /** Ends the wait, however it went. */
  close(): void {
    const { signal, connection } = this.call;
    this.clock.clearTimeout(this.timer);
    this.leavePlace();
    void this.takeFrame()?.close();
    if (signal) unfollow(signal, this);
    if (this.place) connection.runtime.waiters.remove(this.place);
    this.ended = true;
    connection.runtime.noteEnd();
  }

  private get clock(): Clock {
    return this.call.connection.runtime.clock;
  }

  private leavePlace(): void {
    const { batch, parent } = this;
    this.batch = this.parent = undefined;
    batch?.withdraw(this);
    parent?.withdraw(this);
  }

  private giveUp(outcome: { error: unknown } | 'busy'): void {
    if (this.outcome) return;
    this.outcome = outcome;
    this.leavePlace();
    this.wake();
  }
}

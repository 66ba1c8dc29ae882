import { quote } from '../../common/errors.js';
import type { ClaimInfo, LockTarget } from '../../store/contract.js';
import type { Call } from '../application/call.js';

/** The key that a waiter's claim is for, as this application knows it. */
export interface ClaimedKey {
  readonly key: string;
  /** How many of this application's callers hold it. */
  holders: number;
  /** The time between the last two looks at its holders if they showed different ones, and otherwise `Infinity`. */
  readonly movedWithinMs: number;
  /** Who holds it, or `undefined` if the store failed. */
  lookUpHolders(): Promise<ClaimInfo[] | undefined>;
}

/** What the store has said about a waiter's claim. */
export interface ClaimStatus extends LockTarget {
  readonly keyState: ClaimedKey;
  readonly madeAtMonoMs: number;
  readonly leaseMs: number;
  readonly fresh: boolean;
  readonly awaitsStore: boolean;
  readonly heldBackBy: string | undefined;
}

/** The wait that a `Deadline` ends. */
export interface TimedWait {
  readonly call: Call;
  readonly key: string;
  readonly askedAtMonoMs: number;
  readonly claim: ClaimStatus | undefined;
  /** Whether it has been let in at a key before this one. */
  readonly hasTakenKey: boolean;
  /** Replaces the wait's one timer. */
  after(ms: number, step: () => void): void;
  endAsBusy(holders: readonly ClaimInfo[] | 'earlier keys'): void;
  abort(error: unknown): void;
}

/** A question to the store about who holds the key. Its answer also shows that the store is reachable. */
interface Lookup {
  readonly key: string;
  readonly sentAtMonoMs: number;
  pending: boolean;
  holders: ClaimInfo[] | undefined;
}

/** A store that leaves a lookup unanswered this long counts as silent, unless it is known to be slow. */
const SILENT_AFTER_MS = 500;

/** How far past `wait` an answer that is on its way may come. Without it, `wait: 1` would blame a healthy store. */
const GRACE_MS = 100;

/** On a link that is known to be slow, it runs over by this many round trips more, but never by more than the time below. */
const GRACE_ROUND_TRIPS = 12;
const SLOW_LINK_GRACE_MS = 1500;

/** An answer may take this many times as long as the last one, as when it is behind another request. */
const SLOWER_BY = 3;

/** In round trips, how long a waiter in a moving queue stays on average, and at most. Its further keys get the rest. */
const MEAN_STAY = 1.5;
const LONGEST_STAY = 9;

/** How long a try waits for a store that is known to be down, which covers a reconnect. */
const TRY_PATIENCE_MS = 1000;

/** The holders are looked up this long before the deadline, so that the error can name them and still be on time. */
const leadMsOf = (waitMs: number): number => Math.min(Math.floor(waitMs / 2), SILENT_AFTER_MS);

/**
 * Ends a wait, and decides why. The key is busy only if the store has lately confirmed that the claim waits behind
 * another, and still answers. Anything else is the store's fault. Most waits end before they need one of these.
 */
export class Deadline {
  private lookup: Lookup | undefined;
  private overdue = false;
  private hasStayed = false;

  constructor(private readonly wait: TimedWait) {}

  /** How long after its start a call needs `check`. */
  static firstCheckMs({ limits: { waitMs }, connection }: Call): number {
    if (waitMs === 0) return Math.min(TRY_PATIENCE_MS, connection.runtime.settings.leaseMs);
    return waitMs === Infinity ? Infinity : waitMs - leadMsOf(waitMs);
  }

  check(): void {
    const { call, claim } = this.wait;
    const { waitMs } = call.limits;
    if (waitMs === 0) return this.checkTry();
    if (claim && !this.outage) this.lookUp(claim.keyState);
    this.wait.after(Math.min(waitMs - this.waitedMs, leadMsOf(waitMs)), () => this.atDeadline());
  }

  /** The one try found the key busy. The error should name the holder, which takes one more question. */
  refused(keyState: ClaimedKey): void {
    this.overdue = true;
    this.lookUp(keyState);
    this.wait.after(GRACE_MS, () => this.endAsBusy());
  }

  private get nowMonoMs(): number {
    return this.wait.call.connection.runtime.clock.now();
  }

  private get waitedMs(): number {
    return this.nowMonoMs - this.wait.askedAtMonoMs;
  }

  private get graceLeftMs(): number {
    const { limits, connection } = this.wait.call;
    const graceMs = Math.min(GRACE_MS + GRACE_ROUND_TRIPS * connection.answerMs, SLOW_LINK_GRACE_MS);
    return limits.waitMs + graceMs - this.waitedMs;
  }

  private get outage(): Error | undefined {
    const { call, claim, key } = this.wait;
    return call.connection.outages.causeFor(claim ?? { key, kind: call.kind });
  }

  private checkTry(): void {
    const { call, claim } = this.wait;
    // A store that has lost its data grants nothing for a lease. A job that skips when busy must run after that.
    const leases = claim?.heldBackBy === undefined ? 1 : 2;
    const leftMs = leases * call.connection.runtime.settings.leaseMs - this.waitedMs;
    if (this.outage || leftMs <= 0) this.endAsUnreachable();
    else this.wait.after(Math.min(leftMs, TRY_PATIENCE_MS), () => this.checkTry());
  }

  private atDeadline(): void {
    const { call, claim } = this.wait;
    const leftMs = call.limits.waitMs - this.waitedMs;
    // Node's timers may fire a millisecond early. A wider gap means fake timers beside a real clock, and they decide.
    if (leftMs > 0.01 && leftMs <= 2) return this.wait.after(leftMs, () => this.atDeadline());
    const answerDue = claim && (claim.awaitsStore || this.lookup?.pending);
    if (!answerDue || this.outage) return this.expire();
    this.overdue = true;
    this.awaitAnswer();
  }

  /** Runs over by the usual grace, and on while an answer may yet come, as for one free key after another. */
  private awaitAnswer(): void {
    this.wait.after(Math.min(GRACE_MS, this.graceLeftMs), () => {
      if (this.graceLeftMs >= 1 && this.isAnswerOnItsWay()) this.awaitAnswer();
      else this.expire();
    });
  }

  /** Whether the claim awaits the store, or its replica, and is too young for that to be the store's fault. */
  private isAnswerOnItsWay(): boolean {
    const { call, claim } = this.wait;
    if (!claim?.awaitsStore || this.outage) return false;
    return this.nowMonoMs - claim.madeAtMonoMs < Math.max(SLOWER_BY * call.connection.answerMs, GRACE_MS);
  }

  private lookUp(keyState: ClaimedKey): void {
    const lookup: Lookup = { key: keyState.key, sentAtMonoMs: this.nowMonoMs, pending: true, holders: undefined };
    this.lookup = lookup;
    void keyState.lookUpHolders().then((holders) => {
      const { call, claim } = this.wait;
      lookup.pending = false;
      lookup.holders = holders;
      if (holders) call.connection.lookupAnsweredAtMonoMs = this.nowMonoMs;
      if (!this.overdue || !claim) return;
      if (call.limits.waitMs === 0) this.endAsBusy();
      else if (!claim.awaitsStore) this.expire();
    });
  }

  private expire(): void {
    const { claim } = this.wait;
    if (!claim) this.endAsBusy();
    else if (this.isBetweenKeys(claim)) this.wait.endAsBusy('earlier keys');
    else if (this.outage || claim.awaitsStore || !claim.fresh || this.isSilent(claim)) this.endAsUnreachable();
    else if (!this.hasStayed && this.isMoving(claim)) this.stayForGrant();
    else this.endAsBusy();
  }

  /**
   * In an overloaded queue everybody reaches the front at their deadline. If all left on time, each grant would be on its
   * way to a caller who has just gone, and nobody would be served. A stay of random, exponential length lets some outlast
   * those ahead of them by a round trip, however many callers and processes there are.
   */
  private stayForGrant(): void {
    const { connection, limits } = this.wait.call;
    const roundTrips = Math.min(-Math.log(1 - connection.runtime.clock.random()) * MEAN_STAY, LONGEST_STAY);
    const leftMs = Math.min(
      limits.waitMs + roundTrips * connection.answerMs - this.waitedMs,
      this.graceLeftMs - GRACE_MS,
    );
    this.overdue = false;
    this.hasStayed = true;
    // It is judged anew, since it may have got this key by then and be waiting for its next.
    if (leftMs >= 1) this.wait.after(leftMs, () => this.atDeadline());
    else this.endAsBusy();
  }

  /** Whether the call has only just asked for a further key. */
  private isBetweenKeys({ madeAtMonoMs, heldBackBy }: ClaimStatus): boolean {
    if (!this.wait.hasTakenKey || heldBackBy !== undefined) return false;
    return this.isAnswerOnItsWay() && this.nowMonoMs - madeAtMonoMs < SILENT_AFTER_MS;
  }

  /** A process that waits one call at a time looks once for each, so the look before may be a wait and a pause ago. */
  private isMoving({ keyState }: ClaimStatus): boolean {
    const { limits, connection } = this.wait.call;
    return keyState.movedWithinMs <= 2 * limits.waitMs + connection.runtime.settings.leaseMs;
  }

  private isSilent({ leaseMs }: ClaimStatus): boolean {
    if (!this.lookup?.pending) return false;
    const { answerMs, lookupAnsweredAtMonoMs } = this.wait.call.connection;
    // When thousands of waits end together, a lookup may only be waiting for its turn.
    const silentMs = this.nowMonoMs - Math.max(this.lookup.sentAtMonoMs, lookupAnsweredAtMonoMs);
    return silentMs >= Math.max(SILENT_AFTER_MS, leaseMs / 20, (SLOWER_BY + 1) * answerMs);
  }

  private endAsBusy(): void {
    this.wait.endAsBusy((this.lookup?.key === this.wait.key && this.lookup.holders) || []);
  }

  private endAsUnreachable(): void {
    const { call, claim, key } = this.wait;
    const cause = this.outage ?? new Error(claim?.heldBackBy ?? 'it did not answer in time');
    this.wait.abort(call.connection.unreachable(`lock ${quote(key)}`, cause, key));
  }
}

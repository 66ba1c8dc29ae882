import { type Clock, clockOf } from '../clock.js';
import type { Claim, StoreContext } from '../contract.js';
import { BusyMap, DueSet } from './collections.js';
import type { ClaimRequest, StoreDriver } from './driver.js';
import { OwedReleases } from './owed-releases.js';
import { type ClaimKeeper, TrackedClaim } from './tracked-claim.js';

const DONE = Promise.resolve();

/** This process's claims, and what the store must be told or asked about them next. It does no I/O. */
export class ClaimTracker<Data> implements ClaimKeeper<Data> {
  readonly leaseMs: number;
  /** By id, oldest first, until their release. */
  readonly claims = new BusyMap<string, TrackedClaim<Data>>();
  readonly releases: OwedReleases<TrackedClaim<Data>>;
  /** How many claims it has seen. */
  count = 0;
  private readonly clock: Clock;
  private readonly dueEnqueues = new DueSet<TrackedClaim<Data>>();
  private readonly dueRenewals = new DueSet<TrackedClaim<Data>>();
  /** Released claims that a delayed request may yet store, and until when their release is repeated. */
  private readonly doubtful = new Map<TrackedClaim<Data>, number>();

  constructor(
    context: StoreContext,
    private readonly driver: Pick<StoreDriver<unknown, Data>, 'added' | 'ended' | 'renewAll'>,
    /** Called when something has become due. */
    private readonly onDue: () => void,
  ) {
    this.leaseMs = context.leaseMs;
    this.clock = clockOf(context);
    this.releases = new OwedReleases(this.clock, context.leaseMs);
  }

  get hasDue(): boolean {
    return this.dueEnqueues.size + this.dueRenewals.size + this.releases.dueCount > 0;
  }

  /** Whether it has no claim and owes no release. */
  get isIdle(): boolean {
    return this.claims.current.size + this.releases.size === 0;
  }

  add(claim: Claim): void {
    const tracked = new TrackedClaim(claim, this.count++, this);
    this.claims.current.set(claim.id, tracked);
    this.driver.added?.(tracked);
    this.refresh(tracked);
  }

  /** As `LockStore.release`. */
  release(claim: Claim): Promise<void> {
    const tracked = this.claims.current.get(claim.id);
    if (!tracked) return DONE;
    this.claims.delete(claim.id);
    tracked.end();
    if (!tracked.wasSent) return DONE;
    const released = this.releases.add(tracked);
    this.onDue();
    return released;
  }

  refresh(tracked: TrackedClaim<Data>): void {
    if (tracked.state === 'ended') return;
    // Never twice in flight, so that a slow store gets no more work than a fast one.
    if (tracked.inFlight !== 'no') return void (tracked.inFlight = 'again');
    (tracked.state === 'new' ? this.dueEnqueues : this.dueRenewals).add(tracked);
    this.onDue();
  }

  ended(tracked: TrackedClaim<Data>): void {
    this.dueEnqueues.delete(tracked);
    this.dueRenewals.delete(tracked);
    this.driver.ended?.(tracked);
  }

  /** Makes every claim due. Gives whether anything is left to renew later. */
  renewAll(reconnected: boolean): boolean {
    // Claims that were in flight must go out again ahead of younger ones.
    if (reconnected) this.dueEnqueues.take();
    for (const tracked of this.claims.current.values()) {
      if (tracked.state === 'new' || !this.driver.renewAll) this.refresh(tracked);
    }
    this.driver.renewAll?.(reconnected);
    for (const [tracked, untilMonoMs] of this.doubtful) {
      if (this.clock.now() >= untilMonoMs) this.doubtful.delete(tracked);
      else void this.releases.add(tracked);
    }
    if (this.releases.dueCount > 0) this.onDue();
    return !this.isIdle || this.doubtful.size > 0;
  }

  /** Picks the work of the next request. Releases and renewals go ahead of new claims. */
  take(maxClaims: number, maxEnqueues: number): ClaimRequest<Data> {
    const releases = this.releases.take(maxClaims);
    const renewals = this.dueRenewals.take(maxClaims - releases.length);
    const enqueues: TrackedClaim<Data>[] = [];
    const room = Math.min(maxEnqueues, maxClaims - releases.length - renewals.length);
    // One that was granted while it was due again must not be stored anew.
    for (const each of this.dueEnqueues.take(room)) (each.state === 'new' ? enqueues : renewals).push(each);
    for (const tracked of renewals) markSent(tracked);
    for (const tracked of enqueues) markSent(tracked);
    return { releases, renewals, enqueues, sentAtMonoMs: this.clock.now() };
  }

  /** The store has answered a request, and the driver has told its claims. */
  answered({ releases, renewals, enqueues, sentAtMonoMs }: ClaimRequest<Data>): void {
    for (const tracked of releases) {
      if (tracked.inDoubt) this.doubtful.set(tracked, sentAtMonoMs + this.leaseMs);
      tracked.inDoubt = false;
      tracked.releaseRepeated = true;
      this.releases.settle(tracked);
    }
    for (const tracked of renewals) this.markAnswered(tracked);
    for (const tracked of enqueues) this.markAnswered(tracked);
  }

  /** A request will get no answer, and may or may not have run. Call `renewAll` on reconnecting. */
  unanswered({ releases, renewals, enqueues }: ClaimRequest<Data>): void {
    for (const tracked of releases) {
      tracked.releaseRepeated = true;
      this.releases.repeat(tracked);
    }
    for (const tracked of enqueues) tracked.inDoubt = true;
    for (const tracked of [...renewals, ...enqueues]) tracked.inFlight = 'no';
  }

  /** Fails the waiters among the first `count` claims. Later ones get an attempt of their own, which may succeed. */
  failOldest(count: number, cause: Error): void {
    for (const tracked of this.claims.current.values()) if (tracked.index < count) tracked.fail(cause);
  }

  private markAnswered(tracked: TrackedClaim<Data>): void {
    const again = tracked.inFlight === 'again';
    tracked.inFlight = 'no';
    if (again) this.refresh(tracked);
  }
}

function markSent<Data>(tracked: TrackedClaim<Data>): void {
  tracked.wasSent = true;
  tracked.inFlight = 'yes';
  tracked.grantedBeforeRequest = tracked.token !== undefined;
}

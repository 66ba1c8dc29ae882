import { LockOverloadError, quote } from '../../common/errors.js';
import type { Call } from '../application/call.js';
import { Hold } from '../holding/hold.js';
import { BatchClaim, type ClaimList, type ClaimUsers } from './batch-claim.js';
import type { Waiter, WaiterBatch } from './waiter.js';

/** One of this application's claims. */
export type OwnClaim = BatchClaim<Batch>;

/** The key that a batch waits for. */
export interface BatchOwner extends ClaimList<Batch> {
  append(claim: OwnClaim): void;
  /** Gives a waiter whose claim is gone a new one. */
  requeue(waiter: Waiter): void;
}

/** Part of the stored format: a holder's token is its claim's token times this, plus its turn. */
const TURNS_PER_BATCH = 64;
const TOKEN_STEP = BigInt(TURNS_PER_BATCH);
const TURNS = Array.from({ length: TURNS_PER_BATCH }, (_, turn) => BigInt(turn));

const sharesClaims = ({ limits }: Call): boolean => limits.minHoldMs === 0 && limits.waitMs > 0;

const asksAlike = (a: Call, b: Call): boolean => a.mode === b.mode && a.permits === b.permits;

const isIdle = ({ holders }: OwnClaim): boolean => holders.length === 0;
const isSpent = (claim: OwnClaim): boolean => claim.isRetired && isIdle(claim);

/**
 * Callers of one process who share their place in the store's queue, and so need no round trip between their turns.
 * Exclusive callers take turns under one claim, readers all enter under one, and a semaphore's callers have a claim for
 * each permit. A caller that cannot share is a batch of one.
 */
export class Batch implements ClaimUsers, WaiterBatch {
  /** The newest claim. It stays set after the last has ended. */
  newest: OwnClaim;
  /** Those that have not ended, oldest first. */
  private readonly claims: OwnClaim[];
  private readonly waiters: Waiter[];
  /** What its callers ask for. */
  private readonly call: Call;
  /** Until when others may join. Without it, the batch neither takes callers nor passes any on. */
  private openUntilMonoMs: number | undefined;
  private turnsTaken = 0;

  /** Call `newest.enqueue()` next. */
  constructor(
    private readonly keyState: BatchOwner,
    first: Waiter,
  ) {
    const { call } = first;
    const { runtime, backend } = keyState.connection;
    const { batchWindowMs } = runtime.settings;
    if (batchWindowMs > 0 && !backend.fixedLease && sharesClaims(call)) {
      this.openUntilMonoMs = runtime.clock.now() + batchWindowMs;
    }
    this.call = call;
    // Not pushed, which would make room for 16 more in each batch of one.
    this.waiters = [first];
    this.claims = [(this.newest = this.makeClaim())];
    first.batch = this;
  }

  /** The claim that says how things stand for the waiters. A newer one may be unanswered only since it has just left. */
  get status(): OwnClaim {
    return this.claims.find(isIdle) ?? this.newest;
  }

  /** How many callers wait besides those that the store shows. */
  get hiddenWaiters(): number {
    return Math.max(this.waiters.length - this.countIdleClaims(), 0);
  }

  /** Whether a caller who asks now may share this batch. */
  accepts(call: Call): boolean {
    if (this.openUntilMonoMs === undefined || this.turnsTaken + this.waiters.length >= TURNS_PER_BATCH) return false;
    // The store shows one label for a claim, which should be true of whoever holds it.
    if (!sharesClaims(call) || !asksAlike(call, this.call) || call.label !== this.call.label) return false;
    // Readers do not wait for each other, so a late one loses little by a claim of its own, and overtakes no writer.
    if (call.mode === 'read' && this.turnsTaken > 0) return false;
    return this.keyState.connection.runtime.clock.now() <= this.openUntilMonoMs;
  }

  add(waiter: Waiter): void {
    const { call, claims } = this;
    this.waiters.push(waiter);
    waiter.batch = this;
    // One more than the permits, which cannot be granted and so keeps the place of those who wait.
    const mostClaims = call.mode === 'semaphore' ? call.permits + 1 : 1;
    if (claims.length >= mostClaims) return;
    claims.push((this.newest = this.makeClaim()));
    this.newest.enqueue();
  }

  withdraw(waiter: Waiter): void {
    const index = this.waiters.indexOf(waiter);
    if (index >= 0) this.waiters.splice(index, 1);
    this.releaseSpareClaims();
  }

  advance(claim: OwnClaim): void {
    while (this.turnsTaken < TURNS_PER_BATCH) {
      const from = this.waiters.length > 0 ? this : this.neighbourOf(claim);
      if (!from || !claim.hasRoom) break;
      const waiter = from.waiters.shift() as Waiter;
      const hold = new Hold(claim, waiter, (claim.token as bigint) * TOKEN_STEP + (TURNS[this.turnsTaken++] as bigint));
      claim.holders.push(hold);
      waiter.admit(hold.root);
      if (from !== this) from.releaseSpareClaims();
    }
    this.releaseSpareClaims();
  }

  refused(): void {
    for (const waiter of [...this.waiters]) waiter.refuse();
  }

  dropped(claim: OwnClaim, tellHolders: () => void): void {
    const waiters = this.doWithout(claim);
    // The holders hear first: a release may let somebody else in.
    tellHolders();
    this.releaseSpareClaims();
    for (const waiter of waiters) if (waiter.batch === this) this.keyState.requeue(waiter);
  }

  failed(claim: OwnClaim, cause: Error): void {
    const { connection, key } = this.keyState;
    const waiters = this.doWithout(claim);
    this.releaseSpareClaims();
    for (const waiter of waiters) {
      waiter.abort(
        cause instanceof LockOverloadError ? cause : connection.unreachable(`lock ${quote(key)}`, cause, key),
      );
    }
  }

  private makeClaim(): OwnClaim {
    const { keyState } = this;
    const claim = new BatchClaim<Batch>(keyState, this, this.call);
    keyState.append(claim);
    return claim;
  }

  /** Starts no more turns under `claim`. Takes out the waiters, but for the first, who have other claims to wait with. */
  private doWithout(claim: OwnClaim): Waiter[] {
    claim.isRetired = true;
    // A listener to a loss may ask for the key at once, and needs a claim that has a future.
    this.openUntilMonoMs = undefined;
    return this.waiters.splice(this.claims.filter((each) => isIdle(each) && !each.isRetired).length);
  }

  /**
   * The batch of this process that is next in the store's queue, if nobody else stands before it. Serving its callers
   * under `claim` overtakes nobody, and saves them the round trip of a hand-off.
   */
  private neighbourOf(claim: OwnClaim): Batch | undefined {
    if (this.openUntilMonoMs === undefined || claim.mode === 'read') return undefined;
    // Only a semaphore has other holders to look past. The bound keeps a release cheap where it has thousands.
    for (let next = claim.behind, looks = 0; next?.adjoins && looks < TURNS_PER_BATCH; next = next.behind, looks++) {
      const { batch } = next;
      // If the store has let the next one in, it no longer has this claim.
      if (claim.mode !== 'semaphore' && next.token !== undefined) break;
      // Holders that a larger number let in may leave no room by ours.
      if (next.permits !== claim.permits) break;
      if (batch.waiters.length === 0) continue;
      if (batch.openUntilMonoMs === undefined || !asksAlike(batch.call, this.call)) break;
      return batch.call.label === this.call.label || this.isFallingBehind(next) ? batch : undefined;
    }
    return undefined;
  }

  /** Whether callers pile up behind `next` on a slow link. Serving them then matters more than the label in the store. */
  private isFallingBehind(next: OwnClaim): boolean {
    const { answerMs, runtime } = this.keyState.connection;
    return next.behind !== undefined && answerMs > runtime.settings.batchWindowMs;
  }

  private countIdleClaims(): number {
    let count = 0;
    for (const claim of this.claims) if (isIdle(claim)) count++;
    return count;
  }

  /** No claim is kept without a caller for it. Retired ones go first, then the newest: waiters keep the best places. */
  private releaseSpareClaims(): void {
    // Counted anew each time, since a store may grant another claim before its `release` returns.
    while (this.countIdleClaims() > this.waiters.length) {
      this.release(this.claims.find(isSpent) ?? (this.claims.findLast(isIdle) as OwnClaim));
    }
  }

  private release(claim: OwnClaim): void {
    const { claims } = this;
    claims.splice(claims.indexOf(claim), 1);
    this.newest = claims.at(-1) ?? claim;
    claim.release();
  }
}

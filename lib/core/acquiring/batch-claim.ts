import { type Clock, TRUSTED_SHARE } from '../../store/clock.js';
import type { Claim, LockKind, LockMode, LockStore } from '../../store/contract.js';
import type { Call } from '../application/call.js';
import type { Connection } from '../application/connection.js';
import type { GrantedClaim, Hold } from '../holding/hold.js';
import type { ClaimedKey, ClaimStatus } from './deadline.js';

/** The key that a claim is for. It keeps this application's claims in a list, in the order of the store's queue. */
export interface ClaimList<Batch extends ClaimUsers> extends ClaimedKey {
  readonly connection: Connection;
  readonly kind: LockKind;
  remove(claim: BatchClaim<Batch>): void;
}

/** The callers that a claim stands for. */
export interface ClaimUsers {
  /** The claim may have room for a turn, or may have no further use. */
  advance(claim: BatchClaim<this>): void;
  refused(): void;
  dropped(claim: BatchClaim<this>, tellHolders: () => void): void;
  failed(claim: BatchClaim<this>, cause: Error): void;
}

/** A turn starts only with this share of the lease ahead of it, so that it outlives a blip of a third of a lease. */
const FRESH_SHARE = 0.4;

/** Just after a confirmation half of that will do. The store is slow then, and waiting would bring nothing better. */
const JUST_CONFIRMED_SHARE = 0.1;

/** One claim in the store: what the store has said of it, and who holds under it. */
export class BatchClaim<Batch extends ClaimUsers> implements Claim, ClaimStatus, GrantedClaim {
  readonly id: string;
  readonly key: string;
  readonly kind: LockKind;
  readonly mode: LockMode;
  readonly permits: number;
  readonly tryOnly: boolean;
  readonly label: string | undefined;
  readonly madeAtMonoMs: number;
  /** The lease that the store confirmed, or 0 while it has not answered. */
  leaseMs = 0;
  heldUntilMonoMs = -Infinity;
  /** Why the claim waits for the store, and not for a holder. */
  heldBackBy: string | undefined;
  token: bigint | undefined;
  /** More than one only if they are readers. */
  readonly holders: Hold[] = [];
  /** This application's nearest claims on the key. */
  ahead: BatchClaim<Batch> | undefined;
  behind: BatchClaim<Batch> | undefined;
  /** Nobody else stands between `ahead` and this claim. */
  adjoins = false;
  /** The store has dropped or failed it, so it is kept only until its holders have left. */
  isRetired = false;
  ended = false;
  private readonly store: LockStore;
  private readonly clock: Clock;
  /** Set while the time until the store's first answer is being measured. */
  private isTimed = false;
  private confirmedAtMonoMs = -Infinity;
  /** The holder that is waiting for the release, which may yet reveal an eviction. */
  private leaver: Hold | undefined;
  private released: Promise<void> | undefined;

  constructor(
    readonly keyState: ClaimList<Batch>,
    readonly batch: Batch,
    call: Call,
  ) {
    const { connection } = keyState;
    this.clock = connection.runtime.clock;
    this.madeAtMonoMs = this.clock.now();
    this.store = connection.store;
    this.id = connection.nextClaimId();
    this.key = keyState.key;
    this.kind = keyState.kind;
    this.mode = call.mode;
    this.permits = call.permits;
    this.tryOnly = call.limits.waitMs === 0;
    this.label = call.label;
  }

  /** Whether the store confirmed the claim lately. */
  get fresh(): boolean {
    const now = this.clock.now();
    const justConfirmed = now - this.confirmedAtMonoMs < this.leaseMs * JUST_CONFIRMED_SHARE;
    return this.heldUntilMonoMs - now >= this.leaseMs * (justConfirmed ? FRESH_SHARE / 2 : FRESH_SHARE);
  }

  /** Whether the store owes an answer, so that the wait is for it and not for a holder. */
  get awaitsStore(): boolean {
    return this.leaseMs === 0 || this.heldBackBy !== undefined;
  }

  /** Whether a turn may start under it now. */
  get hasRoom(): boolean {
    if (this.ended || this.isRetired || this.token === undefined) return false;
    return (this.holders.length === 0 || this.mode === 'read') && this.fresh;
  }

  enqueue(): void {
    this.store.enqueue(this);
    // An answer that came at once was from memory, and says nothing about the link.
    this.isTimed = this.leaseMs === 0;
  }

  confirm(sentAtMonoMs: number, leaseMs: number): void {
    const untilMonoMs = sentAtMonoMs + leaseMs * TRUSTED_SHARE;
    // A store that shortens the lease takes back what it promised before.
    const shortened = leaseMs < this.leaseMs;
    this.leaseMs = leaseMs;
    if (untilMonoMs <= this.heldUntilMonoMs && !shortened) return;
    this.heldUntilMonoMs = untilMonoMs;
    this.confirmedAtMonoMs = this.clock.now();
    this.noteAnswer(Math.max(this.madeAtMonoMs, sentAtMonoMs), this.confirmedAtMonoMs);
    if (shortened) for (const holder of this.holders) holder.retime();
    if (this.token !== undefined) this.batch.advance(this);
  }

  grant(token: bigint): void {
    this.token ??= token;
    this.heldBackBy = undefined;
    if (this.leaseMs > 0) this.batch.advance(this);
  }

  follows(id: string): void {
    if (this.ahead?.id === id) this.adjoins = true;
  }

  holdBack(reason: string | undefined): void {
    this.heldBackBy = reason;
  }

  refuse(): void {
    this.noteAnswer(this.madeAtMonoMs, this.clock.now());
    this.batch.refused();
  }

  drop(reason: string): void {
    // Past the deadline the claim may have expired after the work had ended, which is no loss.
    if (this.leaver && this.clock.now() < this.heldUntilMonoMs) this.leaver.lose(reason);
    if (this.ended) return;
    this.batch.dropped(this, () => {
      for (const holder of [...this.holders]) holder.lose(reason);
    });
  }

  fail(cause: Error): void {
    if (!this.ended) this.batch.failed(this, cause);
  }

  /** Passes the lock to the next caller, or else frees the claim and returns the store's answer. */
  endTurn(holder: Hold): Promise<void> | undefined {
    const { holders } = this;
    const last = holders.pop() as Hold;
    if (last !== holder) holders[holders.indexOf(holder)] = last;
    this.leaver = holder;
    this.batch.advance(this);
    if (!this.ended) this.leaver = undefined;
    return this.released;
  }

  /** Stops caring for the claim without freeing it, because a holder may still be at work. */
  abandon(): void {
    this.ended = true;
  }

  release(): void {
    if (this.ended) return;
    this.ended = true;
    this.keyState.remove(this);
    this.released = this.store.release(this);
  }

  private noteAnswer(askedAtMonoMs: number, nowMonoMs: number): void {
    if (this.isTimed) this.keyState.connection.noteAnswer(askedAtMonoMs, nowMonoMs);
    this.isTimed = false;
  }
}

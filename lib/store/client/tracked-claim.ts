import type { Claim } from '../contract.js';

/** The usual reason for `drop`. */
export const GONE = 'the store no longer has it (it was evicted or expired, or the store lost data)';

/** What a tracked claim needs of its tracker. */
export interface ClaimKeeper<Data> {
  readonly leaseMs: number;
  refresh(tracked: TrackedClaim<Data>): void;
  ended(tracked: TrackedClaim<Data>): void;
}

/**
 * A claim, and what this process knows of its state in the store. A driver reports the store's answers through its
 * methods, which ignore whatever comes after the claim has ended. They may release and add claims before they return.
 */
export class TrackedClaim<Data = unknown> {
  /** `new` until the store confirms or grants it. `ended` once it is refused, dropped, failed or released. */
  state: 'new' | 'stored' | 'ended' = 'new';
  /** Set from the grant on. */
  token: bigint | undefined = undefined;
  /** Free for the driver's use. */
  data: Data | undefined = undefined;
  /** The store may have the claim, so it needs a release. */
  wasSent = false;
  /** A request to store it went unanswered. That request may have run, or may still run. */
  inDoubt = false;
  /** Its release was sent before, so finding the claim gone proves nothing. */
  releaseRepeated = false;
  /** `again`: it is in flight, and must be sent once more after the answer. */
  inFlight: 'no' | 'yes' | 'again' = 'no';
  /** It already had its grant when the request in flight left. */
  grantedBeforeRequest = false;
  private wasConfirmed = false;

  constructor(
    readonly claim: Claim,
    /** How many claims the tracker had seen before this one. */
    readonly index: number,
    private readonly keeper: ClaimKeeper<Data>,
  ) {}

  /** The reply to an enqueue or a renewal: the store has the claim, as a holder with `token` or else as a waiter. */
  found(token: bigint | undefined, sentAtMonoMs: number): void {
    if (token !== undefined) this.grant(token);
    // After a fail-over a holder may be a waiter again. A grant that overtook this reply is another matter.
    else if (this.grantedBeforeRequest) this.drop(GONE);
    // A repeated enqueue may have stored it anew, after the claim that the grant was for had expired.
    else if (this.token !== undefined && this.inDoubt && !this.wasConfirmed) this.drop(GONE);
    this.confirm(sentAtMonoMs);
  }

  /** As `Claim.confirm`. */
  confirm(sentAtMonoMs: number, leaseMs = this.keeper.leaseMs): void {
    if (this.state === 'ended') return;
    this.state = 'stored';
    this.wasConfirmed = true;
    this.claim.confirm(sentAtMonoMs, leaseMs);
  }

  /** As `Claim.grant`. A second, different token means that the store lost the claim and made it anew. */
  grant(token: bigint): void {
    if (this.state === 'ended' || token === this.token) return;
    if (this.token !== undefined) return this.drop(GONE);
    this.state = 'stored';
    this.token = token;
    this.claim.grant(token);
  }

  /** Asks the store about the claim in the next request: a renewal if it is stored, and else another enqueue. */
  refresh(): void {
    this.keeper.refresh(this);
  }

  /** As `Claim.follows`. */
  follows(id: string): void {
    if (this.state !== 'ended') this.claim.follows(id);
  }

  /** As `Claim.holdBack`. */
  holdBack(reason: string | undefined): void {
    if (this.state !== 'ended') this.claim.holdBack(reason);
  }

  /** As `Claim.refuse`. Unless the claim was confirmed, the store is taken to have kept nothing of it. */
  refuse(): void {
    if (this.state === 'new') this.wasSent = this.inDoubt;
    if (this.end()) this.claim.refuse();
  }

  /** As `Claim.drop`. */
  drop(reason = GONE): void {
    if (this.end()) this.claim.drop(reason);
  }

  /** As `Claim.fail`. A holder keeps its claim until its lease runs out. */
  fail(cause: Error): void {
    if (this.token === undefined ? this.end() : this.state !== 'ended') this.claim.fail(cause);
  }

  /** Whether `missingAtRelease` would tell anybody. If not, a driver need not find out. */
  get checksRelease(): boolean {
    return this.token !== undefined && !this.releaseRepeated;
  }

  /** The reply to a release: the store did not have the claim. */
  missingAtRelease(reason = 'the store no longer had it when it was released'): void {
    if (this.checksRelease) this.claim.drop(reason);
  }

  /** Stops sending and renewing the claim. Gives `false` if it had ended before. */
  end(): boolean {
    if (this.state === 'ended') return false;
    this.state = 'ended';
    this.keeper.ended(this);
    return true;
  }
}

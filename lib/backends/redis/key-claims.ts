import type { TrackedClaim } from '../../store/client/tracked-claim.js';
import type { Clock, Timer } from '../../store/clock.js';
import type { StoreContext } from '../../store/contract.js';
import { counterOf, errorOf, isForeign, type Operation, OPERATIONS, type Result } from './protocol.js';

/** What the Redis back end adds to a tracked claim. */
export interface ClaimData {
  readonly claims: KeyClaims;
  /** What Redis granted. The core hears of it only once the replicas have it. */
  token: string | undefined;
  /** How many claims we had on the key when this one was sent. */
  claimsAtEnqueue: number;
  /** When it was sent, if it found its key free. */
  foundFreeAtMonoMs: number;
}

export type RedisClaim = TrackedClaim<ClaimData>;

/** What the back end has added to a claim. */
export const dataOf = (tracked: RedisClaim): ClaimData => tracked.data as ClaimData;

/** What the claims of one key need of their shard. */
export interface KeyHost {
  readonly context: StoreContext;
  readonly clock: Clock;
  /** Has `takeCheck` called for one of the next requests. */
  checkSoon(claims: KeyClaims): void;
  sendSoon(operation: Operation): void;
  granted(tracked: RedisClaim, token: string): void;
  /** Redis has renewed the claim. */
  renewed(tracked: RedisClaim, sentAtMonoMs: number): void;
  /** Whether this process has made the claim and not yet released it. */
  hasClaim(id: string): boolean;
}

const GONE = 'Redis no longer has it (it was evicted or expired, or the server lost data)';

export const QUIET = 'Redis may have lost locks, and grants none until the leases from before have run out';

/** Whether Redis has the claim by the time it runs the next operation. */
const isSent = ({ state, inFlight }: RedisClaim): boolean => state === 'stored' || inFlight !== 'no';

/**
 * This application's claims on one key, which share one lease. A renewal extends it, and answers with a digest of the
 * claims. Only if that differs from ours does an audit compare them one by one.
 */
export class KeyClaims {
  readonly all = new Set<RedisClaim>();
  private due: 'renewal' | 'audit' | undefined;
  /** A slow server must not get more work, so a check waits for the answer to the last one. */
  private isChecking = false;
  private timer: Timer | undefined;

  constructor(
    readonly key: string,
    private readonly host: KeyHost,
  ) {}

  remove(tracked: RedisClaim): void {
    this.all.delete(tracked);
    if (this.all.size === 0 && this.timer) this.host.clock.clearTimeout(this.timer);
  }

  check(kind: 'renewal' | 'audit'): void {
    if (this.due !== 'audit') this.due = kind;
    if (!this.isChecking) this.host.checkSoon(this);
  }

  /** On a new link, where the last check will get no answer and pushes may have been missed. */
  resume(): void {
    this.isChecking = false;
    if (this.due || [...this.all].some(({ state }) => state === 'stored')) this.check('audit');
  }

  /** The renewal or audit that is due. It must run after every release that is owed. */
  takeCheck(): Operation | undefined {
    // A push may overtake the reply, so the reply is compared with what was known when the request left.
    const known = new Map([...this.all].filter(isSent).map((tracked) => [tracked, tracked.data?.token]));
    const [first] = known.keys();
    // The digest has no tokens, and a late first copy may have made a lost claim anew, with another one.
    const isAudit = this.due === 'audit' || [...known].some(([{ inDoubt }, token]) => inDoubt && token !== undefined);
    this.due = undefined;
    if (!first && !isAudit) return undefined;
    this.isChecking = true;
    const isSole = known.size === 1 && first?.data?.token !== undefined;
    return {
      key: this.key,
      text:
        first && !isAudit
          ? OPERATIONS.renew(first.claim, isSole)
          : OPERATIONS.audit(
              this.host.context.owner,
              [...this.all].map(({ claim }) => claim),
            ),
      done: (result, sentAtMonoMs) => {
        if (this.failed(result, known.keys())) this.due = undefined;
        else if (isAudit) this.audited(known, result as string[], sentAtMonoMs);
        else this.renewed([...known.keys()], result, sentAtMonoMs);
        this.isChecking = false;
        if (this.due) this.host.checkSoon(this);
      },
    };
  }

  /** Reads the reply to an enqueue. */
  enqueued(tracked: RedisClaim, result: Result, sentAtMonoMs: number): void {
    const { data } = tracked;
    if (!data || tracked.state === 'ended' || this.failed(result, [tracked])) return;
    const text = String(result);
    if (text === 'b') return tracked.refuse();
    const [answer = '', storedCount, ownPrevious] = text.includes(' ') ? text.split(' ') : [text];
    if (storedCount === undefined) data.foundFreeAtMonoMs = sentAtMonoMs;
    // Each enqueue extends a leftover claim of ours too, and short calls may never meet a renewal that finds it.
    else if (Number(storedCount) > data.claimsAtEnqueue) this.check('audit');
    if (ownPrevious) tracked.follows(ownPrevious);
    if (answer.startsWith('q')) this.waiting([tracked], Number(answer.slice(1)));
    else this.host.granted(tracked, answer);
    tracked.confirm(sentAtMonoMs);
  }

  private renewed(sent: RedisClaim[], result: Result, sentAtMonoMs: number): void {
    if (result !== 1) {
      const [nextChangeMs = 0, count, sum, grants] = String(result).split(' ').map(Number);
      const knownSum = sent.reduce((total, { claim }) => total + counterOf(claim.id), 0);
      const knownGrants = sent.filter(({ data }) => data?.token !== undefined).length;
      if (count !== sent.length || sum !== knownSum || grants !== knownGrants) return this.check('audit');
      this.waiting(sent, nextChangeMs);
    }
    for (const tracked of sent) this.host.renewed(tracked, sentAtMonoMs);
  }

  private audited(known: Map<RedisClaim, string | undefined>, reply: string[], sentAtMonoMs: number): void {
    const [nextChangeMs, ...found] = reply;
    const stored = new Map(found.map((entry) => entry.split(' ') as [string, string]));
    for (const [tracked, knownToken] of known) {
      const token = stored.get(tracked.claim.id);
      stored.delete(tracked.claim.id);
      // After a fail-over, a claim that was granted may be waiting again.
      if (token === undefined || (knownToken ?? token) !== token) tracked.drop(GONE);
      else if (token !== '0') this.host.granted(tracked, token);
      this.host.renewed(tracked, sentAtMonoMs);
    }
    // What is left came back with a fail-over, or arrived late over an old link. Our renewals would keep it alive.
    for (const id of stored.keys()) {
      if (!this.host.hasClaim(id)) this.host.sendSoon({ key: this.key, text: OPERATIONS.release(id), done() {} });
    }
    this.waiting(known.keys(), Number(nextChangeMs));
  }

  private failed(result: Result, affected: Iterable<RedisClaim>): boolean {
    const error = errorOf(result, this.key);
    if (!error) return false;
    for (const tracked of affected) {
      tracked.fail(error);
      if (isForeign(result)) tracked.drop(error.message);
    }
    return true;
  }

  /** Tells those of `claims` that have no grant why. A try stays in the queue only for as long as a quiet period lasts. */
  private waiting(claims: Iterable<RedisClaim>, nextChangeMs: number): void {
    const isQuiet = nextChangeMs < 0;
    for (const tracked of claims) {
      if (tracked.data?.token !== undefined) continue;
      tracked.holdBack(isQuiet ? QUIET : undefined);
      if (!isQuiet && tracked.claim.tryOnly) tracked.refuse();
    }
    this.renewIn(Math.abs(nextChangeMs));
  }

  /** Nobody pushes a dead holder's expiry or a quiet period's end, so a waiter renews at that moment if it comes before the next renewal. */
  private renewIn(ms: number): void {
    const { clock, context } = this.host;
    if (ms >= context.renewEveryMs || this.all.size === 0) return;
    clock.clearTimeout(this.timer);
    this.timer = clock.setTimeout(() => this.check('renewal'), ms + 1).unref();
  }
}

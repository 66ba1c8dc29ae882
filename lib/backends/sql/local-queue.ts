import type { TrackedClaim } from '../../store/client/tracked-claim.js';
import { EVICTED, type LockTarget } from '../../store/contract.js';
import { countHolders, type ClaimRow } from './rows.js';

/** One of this process's claims. It has data once the database has stored it. */
export type OwnClaim = TrackedClaim<{
  readonly ticket: bigint;
  /** The database keeps it at least this long, unless it is evicted. */
  readonly keptUntilMonoMs: number;
}>;

/** A poll reads a queue of up to this many claims whole. */
export const SHORT_QUEUE = 8;

/** Of a longer one it reads this many rows, and more while it finds many of our own to grant. */
const FEWEST_ROWS = 32;
const MOST_ROWS = 500;

/** While a queue moves, each place between a waiter and the head adds this much to the pause between polls. */
const PAUSE_PER_PLACE_MS = 2;

/** The longer a queue stands still, the less often we poll: every 100 ms after 500 ms. */
const PAUSE_SHARE = 0.2;

const EXPIRED = 'its lease ran out in the database before it was renewed';

/** Drops a stored claim unless `row` is its live row. A row with another ticket was stored again by a late script. */
export function checkRow(own: OwnClaim, row: ClaimRow | undefined, nowMonoMs: number): row is ClaimRow {
  if (!row || row.ticket !== own.data?.ticket)
    own.drop(nowMonoMs < Number(own.data?.keptUntilMonoMs) ? EVICTED : EXPIRED);
  else if (row.remainingMs <= 0) own.drop(EXPIRED);
  return own.state !== 'ended';
}

/** This process's claims in one queue, what a poll means for them, and when to poll next. */
export class LocalQueue {
  /** By id, oldest first. */
  readonly claims = new Map<string, OwnClaim>();
  /** The stored claims that have no grant yet. */
  readonly waiters = new Set<OwnClaim>();
  /** The waiters that are `tryOnly`. */
  private readonly tries = new Set<OwnClaim>();
  isLong = false;
  /** The most rows that the next poll of a long or hot queue reads. */
  limit = FEWEST_ROWS;
  /** The most permits that a claim of ours has asked for. */
  permits = 1;
  /** Each claim of ours up to this ticket has its grant. */
  lastGrantedTicket = 0n;
  pollAtMonoMs = 0;
  private wasRead = false;
  private pauseMs = 0;
  private firstWaiterId: string | undefined;
  private movedAtMonoMs = 0;

  constructor(
    readonly target: LockTarget,
    private readonly longestPauseMs: number,
  ) {}

  /** Whether to join a poll that is sent now. A little early will do, so that all queues share one. */
  isDue(nowMonoMs: number): boolean {
    return nowMonoMs >= this.pollAtMonoMs - this.pauseMs / 2;
  }

  pollAtOnce(): void {
    this.pollAtMonoMs = 0;
  }

  add(own: OwnClaim): void {
    this.claims.set(own.claim.id, own);
    this.permits = Math.max(this.permits, own.claim.permits);
    // Any number of readers may hold the key, and finding that out would cost a round trip.
    this.isLong ||= own.claim.mode === 'read' || Math.max(this.claims.size, this.permits) > SHORT_QUEUE;
  }

  addWaiter(own: OwnClaim): void {
    this.waiters.add(own);
    if (own.claim.tryOnly) this.tries.add(own);
  }

  removeWaiter(own: OwnClaim): void {
    this.waiters.delete(own);
    this.tries.delete(own);
  }

  /** A poll had no room for this queue. Until one has, nothing says that the key is busy. */
  missed(): void {
    this.pollAtOnce();
    if (!this.wasRead) for (const own of this.waiters) own.holdBack('it has not yet told who holds the key');
  }

  /** Grants nothing and tells the waiters why, until a poll at `untilMonoMs`. */
  holdBack(reason: string, untilMonoMs: number): void {
    for (const own of this.waiters) own.holdBack(reason);
    this.wasRead = false;
    this.pauseMs = 0;
    this.pollAtMonoMs = untilMonoMs;
  }

  /** Drops, grants and refuses claims by what a poll saw. Gives the claims that it granted. */
  observe(rows: readonly ClaimRow[], nowMonoMs: number): OwnClaim[] {
    if (!this.wasRead) for (const own of this.waiters) own.holdBack(undefined);
    this.wasRead = true;
    this.isLong ||= rows.length > SHORT_QUEUE;
    const holders = rows.slice(0, countHolders(rows));
    // Otherwise the next poll may admit more, without any release.
    const isFinal = holders.length < this.limit && rows.every(({ remainingMs }) => remainingMs > 0);
    this.planPoll(rows, holders, nowMonoMs);
    if (!isFinal) this.pollAtOnce();

    // A holder that was evicted hears of it before its successor enters.
    for (const own of this.claims.values()) {
      if (!own.data || own.data.ticket >= (rows[0]?.ticket ?? Infinity)) break;
      checkRow(own, undefined, nowMonoMs);
    }
    this.noteNeighbours(rows, holders.length);
    const granted: OwnClaim[] = [];
    for (const row of holders) {
      const own = this.claims.get(row.id);
      if (!own || !this.waiters.has(own) || !checkRow(own, row, nowMonoMs)) continue;
      this.removeWaiter(own);
      granted.push(own);
      this.lastGrantedTicket = row.ticket;
      own.grant(row.ticket);
    }
    if (isFinal) for (const own of this.tries) own.refuse();
    return granted;
  }

  private noteNeighbours(rows: readonly ClaimRow[], holderCount: number): void {
    // A poll leaves rows out behind a reader, and among the holders of a semaphore, whose rows it numbers.
    if (rows[0]?.mode === 'read') return;
    for (let place = Math.max(holderCount, 1); place < rows.length; place++) {
      const [before, row] = [rows[place - 1], rows[place]] as [ClaimRow, ClaimRow];
      if ((row.ahead ?? place) === (before.ahead ?? place - 1) + 1) this.claims.get(row.id)?.follows(before.id);
    }
  }

  private planPoll(rows: readonly ClaimRow[], holders: readonly ClaimRow[], nowMonoMs: number): void {
    const waiters = rows.slice(holders.length);
    if (waiters[0]?.id !== this.firstWaiterId) this.movedAtMonoMs = nowMonoMs;
    this.firstWaiterId = waiters[0]?.id;

    const place = waiters.findIndex(({ id }) => this.claims.has(id)) + 1 || waiters.length + 1;
    const pauseMs = Math.max(place * PAUSE_PER_PLACE_MS, (nowMonoMs - this.movedAtMonoMs) * PAUSE_SHARE);
    this.pauseMs = Math.min(pauseMs, this.longestPauseMs);
    this.pollAtMonoMs = nowMonoMs + this.pauseMs;
    this.limit = Math.min(holders.length * 2 + FEWEST_ROWS, MOST_ROWS);
  }
}

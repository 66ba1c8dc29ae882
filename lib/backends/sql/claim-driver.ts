import { LockBackendError } from '../../common/errors.js';
import type { Row } from '../../sql-schema/dialects.js';
import type { ClaimRequest, DriverHost, FailureKind, StoreDriver } from '../../store/client/driver.js';
import { clockOf } from '../../store/clock.js';
import { EVICTED } from '../../store/contract.js';
import type { ClaimInfo, LockState, LockTarget, Owner, StoreContext } from '../../store/contract.js';
import { CounterPages, PREFER_INDEXES } from './counter-pages.js';
import { HotQueues } from './hot-queues.js';
import { checkRow, LocalQueue, type OwnClaim } from './local-queue.js';
import { Poll } from './poll.js';
import { QUIET, QuietPeriod } from './quiet-period.js';
import type { SqlRecords } from './records.js';
import { releaseSteps } from './release-steps.js';
import { countHolders, queueName, toClaimInfo, toClaimRow, toTarget, type ClaimRow } from './rows.js';
import { classify, type ScriptRunner } from './script-runner.js';
import { select, type Select } from './script.js';
import { Statements, type NewClaim } from './statements.js';
import { selectPlace } from './tickets.js';
import { BATCH_SIZE, Upkeep } from './upkeep.js';

type Data = NonNullable<OwnClaim['data']>;

/** What the database answered to a request. A part is undefined if it was not asked for. */
interface Reply {
  /** The released holders that were still there. */
  readonly released: Select | undefined;
  /** The claims that were looked up by id, and those of them that the database has. */
  readonly lookedUp: ReadonlySet<OwnClaim>;
  readonly stored: Select | undefined;
  readonly sweep: Select | undefined;
  readonly server: Select | undefined;
  readonly poll: Poll;
}

const ALL_ROWS = 2 ** 31 - 1;

const idsOf = (claims: readonly NewClaim[]): string[] => claims.map(({ claim }) => claim.id);
const ifAny = <T>(ids: string[], write: (ids: string[]) => T): T | undefined =>
  ids.length > 0 ? write(ids) : undefined;

/** The claim of a ping, which its own transaction deletes again. The core numbers its claims from 1. */
function probeOf({ id }: Owner): NewClaim {
  const request = { mode: 'exclusive', permits: 1, tryOnly: false, label: undefined } as const;
  return { claim: { id: `${id}.0`, key: id, kind: 'lock', ...request }, inDoubt: false };
}

/** Keeps claims in a table. One round trip carries the releases, renewals, new claims and polls of all keys. */
export class ClaimDriver implements StoreDriver<Reply, Data> {
  private readonly queues = new Map<string, LocalQueue>();
  /** The queues in which a claim of ours waits. */
  private readonly awaited = new Set<LocalQueue>();
  /** New claims that were stored beyond the rows that their poll read. The next request looks them up. */
  private readonly unseen = new Set<OwnClaim>();
  private readonly hot = new HotQueues();
  private readonly counters = new CounterPages();
  private readonly upkeep: Upkeep;
  private readonly quiet: QuietPeriod;
  private pings = 0;
  private host: DriverHost | undefined;

  constructor(
    private readonly runner: ScriptRunner,
    readonly records: SqlRecords,
    private readonly pollIntervalMs: number,
    private readonly context: StoreContext,
  ) {
    this.upkeep = new Upkeep(context.leaseMs);
    this.quiet = new QuietPeriod(runner.dialect, context.leaseMs);
  }

  readonly classify = classify;

  connect(host: DriverHost): Promise<void> {
    this.host = host;
    this.upkeep.connected();
    this.quiet.connected();
    this.hot.clear();
    return this.runner.connect(host);
  }

  disconnect(cause: Error, kind: FailureKind): void {
    this.runner.disconnect(cause, kind);
  }

  close(): Promise<void> {
    this.runner.close();
    return this.records.close();
  }

  added(own: OwnClaim): void {
    const { key, kind } = own.claim;
    const queue = this.queueOf(own) ?? new LocalQueue({ key, kind }, this.pollIntervalMs);
    this.queues.set(queueName(own.claim), queue);
    queue.add(own);
  }

  ended(own: OwnClaim): void {
    const queue = this.queueOf(own);
    queue?.claims.delete(own.claim.id);
    queue?.removeWaiter(own);
    if (queue?.waiters.size === 0) this.awaited.delete(queue);
    if (queue?.claims.size === 0) this.queues.delete(queueName(own.claim));
    this.unseen.delete(own);
    this.upkeep.ended(own.claim.id);
  }

  async send(request: ClaimRequest<Data>): Promise<Reply> {
    const { releases, renewals, enqueues, sentAtMonoMs } = request;
    const { sql, upkeep } = this;
    const { check, removal, released } = releaseSteps(sql, releases, this.runner.dialect);
    const probes = this.pings > 0 ? [probeOf(this.context.owner)] : [];
    const newClaims = [...enqueues.filter((own) => !this.unseen.has(own)), ...probes];
    const postgres = this.runner.dialect.name === 'postgres';
    const oldVersions = postgres && this.counters.mayKeepOldVersions(sentAtMonoMs);
    const planned = <T>(steps: T[]): (T | string)[] =>
      oldVersions && steps.length > 0 ? [PREFER_INDEXES, ...steps] : steps;
    const { locks, inserts, slot } = sql.enqueue(newClaims, oldVersions);
    const drawn = postgres && slot !== undefined;
    const place = drawn ? this.counters.noteDraw(selectPlace(this.runner.tables, slot), slot, sentAtMonoMs) : undefined;
    const transaction = [
      check,
      ...locks,
      // Before the inserts, so that a try finds a key free that this process has just released.
      removal,
      ifAny(idsOf(renewals), (ids) => sql.renew(ids)),
      ...upkeep.takeWrites(sql, sentAtMonoMs),
      ...inserts,
      ifAny(idsOf(probes), (ids) => sql.remove(ids)),
    ].filter((step) => step !== undefined);
    const poll = new Poll(sql, this.queuesToPoll(request), this.hot);
    const lookedUp = new Set([...this.unseen, ...enqueues.filter((own) => this.needsLookup(own)), ...renewals]);
    const stored = ifAny(idsOf([...lookedUp]), (ids) => select(sql.selectClaims(ids)));
    const sweep = upkeep.sweepIfDue(sql, sentAtMonoMs);
    const server = transaction.length + poll.selects.length > 0 ? this.quiet.question() : undefined;
    await this.runner.send({
      transaction: planned(transaction),
      after: planned([...poll.selects, stored, sweep, server, place].filter((step) => step !== undefined)),
    });
    return { released, lookedUp, stored, sweep, server, poll };
  }

  receive({ released, lookedUp, stored, sweep, server, poll }: Reply, request: ClaimRequest<Data>): void {
    const nowMonoMs = clockOf(this.context).now();
    this.quiet.answered(server?.rows[0], nowMonoMs);
    const releasedIds = new Set(released?.rows.map(({ id }) => id));
    for (const own of request.releases) if (!releasedIds.has(own.claim.id)) own.missingAtRelease(EVICTED);
    const storedRows = new Map(stored?.rows.map((row) => [row.id, toClaimRow(row)]));
    for (const own of lookedUp) this.confirm(own, storedRows.get(own.claim.id), request.sentAtMonoMs, nowMonoMs);
    const polled = poll.read();
    const enqueued = new Set(request.enqueues);
    for (const own of enqueued) {
      const queue = this.queueOf(own);
      if (own.state !== 'new' || !queue) continue;
      const row = polled.get(queue)?.find(({ id }) => id === own.claim.id);
      if (row) this.confirm(own, row, request.sentAtMonoMs, nowMonoMs);
      else this.unseen.add(own);
    }
    for (const [queue, rows] of polled) {
      if (!rows) {
        queue.missed();
        continue;
      }
      if (rows[0]) this.hot.sawHead(queue.target, rows[0].ticket);
      this.upkeep.removeExpired(rows);
      if (nowMonoMs < this.quiet.endsAtMonoMs) {
        queue.holdBack(QUIET, this.quiet.endsAtMonoMs);
        continue;
      }
      for (const own of queue.observe(rows, nowMonoMs)) {
        if (!enqueued.has(own)) this.upkeep.granted(own.claim.id, nowMonoMs);
      }
      if (queue.waiters.size === 0) this.awaited.delete(queue);
    }
    if (sweep) this.upkeep.swept(sweep, nowMonoMs);

    let dueAtMonoMs = this.unseen.size > 0 ? 0 : this.upkeep.dueAtMonoMs;
    for (const queue of this.awaited) dueAtMonoMs = Math.min(dueAtMonoMs, queue.pollAtMonoMs);
    this.host?.wake(dueAtMonoMs);
  }

  async inspect(target: LockTarget, withWaiters: boolean, limit?: number): Promise<LockState> {
    const { holders, waiters } = await this.readQueue(target, withWaiters, limit);
    return { holders: holders.map(toClaimInfo), waiters: withWaiters ? waiters.map(toClaimInfo) : [] };
  }

  async evict(target: LockTarget): Promise<ClaimInfo[]> {
    const { holders } = await this.readQueue(target, false);
    const ids = holders.map(({ id }) => id as string);
    if (ids.length === 0) return [];
    await this.runner.ask({ transaction: [this.sql.remove(ids)] });
    // Our own holders hear of it at once. Those of other processes find out when they renew.
    const queue = this.queues.get(queueName(target));
    for (const id of ids) queue?.claims.get(id)?.drop(EVICTED);
    queue?.pollAtOnce();
    this.host?.wake();
    return holders.map(toClaimInfo);
  }

  async list(prefix: string): Promise<LockTarget[]> {
    return (await this.runner.read(this.sql.selectTargets(prefix))).map(toTarget);
  }

  /** Stores a claim, since a database may answer reads while it takes no writes. */
  async ping(): Promise<void> {
    this.pings++;
    await this.runner.ask({}).finally(() => this.pings--);
    if (clockOf(this.context).now() < this.quiet.endsAtMonoMs) throw new LockBackendError(QUIET);
  }

  private get sql(): Statements {
    return new Statements(this.runner.dialect, this.runner.tables, this.context, this.hot);
  }

  private queueOf({ claim }: OwnClaim): LocalQueue | undefined {
    return this.queues.get(queueName(claim));
  }

  /** Any other new claim is most likely among the rows of its poll, which spares an uncontended lock a statement. */
  private needsLookup(own: OwnClaim): boolean {
    return own.claim.tryOnly || own.inDoubt || this.queueOf(own)?.isLong === true;
  }

  private queuesToPoll({ releases, enqueues, sentAtMonoMs }: ClaimRequest<Data>): LocalQueue[] {
    // The poll travels with the release, so the same round trip lets in a waiter of this process.
    for (const own of releases) this.queueOf(own)?.pollAtOnce();
    const due = [...this.awaited].filter((queue) => queue.isDue(sentAtMonoMs));
    due.sort((a, b) => a.pollAtMonoMs - b.pollAtMonoMs);
    const joined = [...this.unseen, ...enqueues].flatMap((own) => this.queueOf(own) ?? []);
    return [...new Set([...joined, ...due.slice(0, BATCH_SIZE)])];
  }

  private confirm(own: OwnClaim, row: ClaimRow | undefined, sentAtMonoMs: number, nowMonoMs: number): void {
    const queue = this.queueOf(own);
    if (own.state === 'ended' || !queue) return;
    this.unseen.delete(own);
    if (!own.data) {
      if (!row) return own.claim.tryOnly ? own.refuse() : own.drop();
      // Tickets have gone back. The poll has missed this claim and drops it, and its caller queues again.
      if (row.ticket < (this.hot.lowestTicket(own.claim) ?? 0n)) this.hot.clear();
      own.data = { ticket: row.ticket, keptUntilMonoMs: 0 };
      queue.addWaiter(own);
      this.awaited.add(queue);
    }
    if (!checkRow(own, row, nowMonoMs)) return;
    // What is left of the lease was read after sending, so it counts from then, whichever try wrote the row.
    const { leaseMs } = this.context;
    own.data = { ticket: row.ticket, keptUntilMonoMs: sentAtMonoMs + Math.min(row.remainingMs, leaseMs) };
    own.confirm(own.data.keptUntilMonoMs - leaseMs);
  }

  private async readQueue(
    target: LockTarget,
    whole: boolean,
    enough = Infinity,
  ): Promise<{ holders: Row[]; waiters: Row[] }> {
    for (let limit = whole ? ALL_ROWS : 16; ; limit *= 16) {
      const rows = await this.runner.read(this.sql.selectDetails(target, limit));
      const count = countHolders(rows.map(toClaimRow));
      if (count < limit || count >= enough) return { holders: rows.slice(0, count), waiters: rows.slice(count) };
    }
  }
}

import type { Claim, LockTarget, StoreContext } from '../../store/contract.js';
import type { Dialect } from '../../sql-schema/dialects.js';
import type { Tables } from '../../sql-schema/tables.js';
import type { HotQueues } from './hot-queues.js';
import { counterRow, drawTickets, slotOf } from './tickets.js';

/** A claim to store. */
export interface NewClaim {
  readonly claim: Pick<Claim, 'id' | 'key' | 'kind' | 'mode' | 'permits' | 'tryOnly' | 'label'>;
  /** An earlier try failed, and may have stored it. */
  readonly inDoubt: boolean;
}

/** What to read of a long or hot queue. `LocalQueue` describes the fields. */
export interface QueueHead {
  readonly target: LockTarget;
  readonly isLong: boolean;
  readonly limit: number;
  readonly permits: number;
  readonly lastGrantedTicket: bigint;
}

/** A table expression with the first `count` claims of a queue, and how many are `ahead` of each. */
function numbered(queue: string, count: number): string {
  const first = `SELECT id, ticket, mode, permits, expires_ms FROM ${queue} ORDER BY ticket LIMIT ${count}`;
  return `(SELECT head.*, ROW_NUMBER() OVER (ORDER BY ticket) - 1 AS ahead FROM (${first}) AS head) AS places`;
}

/** An id that was read from the table could have been written by any client, so only our own characters are kept. */
const idList = (ids: readonly string[]): string => ids.map((id) => `'${id.replace(/[^0-9a-z.]/g, '')}'`).join(', ');

/**
 * The SQL of the back end. A statement with parameters must travel alone, so values are written out: users' text as
 * hexadecimal, and the rest are numbers and our own words.
 */
export class Statements {
  private readonly claims: string;
  private readonly now: string;
  private readonly columns: string;

  constructor(
    private readonly dialect: Dialect,
    private readonly tables: Tables,
    private readonly context: Pick<StoreContext, 'owner' | 'leaseMs'>,
    private readonly hot?: HotQueues,
  ) {
    this.claims = tables.claims;
    this.now = dialect.nowMs;
    this.columns = `id, ticket, mode, permits, expires_ms - ${this.now} AS remaining_ms`;
  }

  /**
   * Locks the counters that the claims need, and stores the claims. A counter stays locked until the commit, so whoever
   * sees a claim also sees every claim of its key with a lower ticket. `slot` is the first of those counters.
   */
  enqueue(newClaims: readonly NewClaim[], backward: boolean): { locks: string[]; inserts: string[]; slot?: number } {
    const bySlot = new Map<number, NewClaim[]>();
    for (const newClaim of newClaims) {
      const slot = slotOf(newClaim.claim.key);
      const group = bySlot.get(slot) ?? [];
      group.push(newClaim);
      bySlot.set(slot, group);
    }
    // In one order, and before any row of claims, so that two processes never wait for each other.
    const slots = [...bySlot].sort(([a], [b]) => a - b);
    return {
      locks: slots.map(([slot, group]) => drawTickets(this.dialect, this.tables, slot, group.length, backward)),
      inserts: slots.flatMap(([slot, group]) =>
        group.map((each, i) => this.insert(each, slot, group.length - 1 - i, backward)),
      ),
      slot: slots[0]?.[0],
    };
  }

  /** Never revives a claim that has expired. */
  renew(ids: readonly string[]): string {
    const { claims, dialect, now, context } = this;
    const fresh = `${now} + ${context.leaseMs}`;
    // MySQL reads the clock before it waits for a row, so a renewal that was given up may finish after a later one.
    const expiry = dialect.name === 'mysql' ? dialect.greatest('expires_ms', fresh) : fresh;
    return `UPDATE ${claims} SET expires_ms = ${expiry} WHERE id IN (${idList(ids)}) AND expires_ms > ${now}`;
  }

  /** Records that the claims were granted `agoMs` ago. */
  markGranted(ids: readonly string[], agoMs: number): string {
    return `UPDATE ${this.claims} SET since_ms = ${this.now} - ${Math.floor(agoMs)} WHERE id IN (${idList(ids)})`;
  }

  remove(ids: readonly string[]): string {
    return `DELETE FROM ${this.claims} WHERE id IN (${idList(ids)})`;
  }

  /** Checks the expiry again under the row's lock, so that of this and a late renewal exactly one takes effect. */
  removeExpired(ids: readonly string[]): string {
    return `${this.remove(ids)} AND expires_ms <= ${this.now}`;
  }

  selectIds(ids: readonly string[]): string {
    return `SELECT id FROM ${this.claims} WHERE id IN (${idList(ids)})`;
  }

  selectClaims(ids: readonly string[]): string {
    return `SELECT ${this.columns} FROM ${this.claims} WHERE id IN (${idList(ids)})`;
  }

  selectExpired(limit: number): string {
    return `SELECT ${this.columns} FROM ${this.claims} WHERE expires_ms <= ${this.now} LIMIT ${limit}`;
  }

  /** The claims of the keys, of both kinds, one queue after another. */
  selectQueues(targets: readonly LockTarget[], limit: number): string {
    const keys = targets.map(({ key }) => this.dialect.bytes(key)).join(', ');
    const rest = `WHERE lock_key IN (${keys}) ORDER BY lock_key, kind, ticket LIMIT ${limit}`;
    return `SELECT lock_key, kind, ${this.columns} FROM ${this.claims} ${rest}`;
  }

  /**
   * The start of a queue. In a long one, thousands of claims may share the key with the first. Of those it keeps each
   * that could stop those behind it, each that has expired, and each of ours that has no grant yet.
   */
  selectHead({ target, isLong, limit, permits, lastGrantedTicket }: QueueHead): string {
    const queue = `${this.claims} WHERE ${this.fromHead(target)}`;
    const kept = `expires_ms <= ${this.now} OR (id LIKE '${this.context.owner.id}.%' AND ticket > ${lastGrantedTicket})`;
    const order = `ORDER BY ticket LIMIT ${limit}`;
    if (!isLong) return `SELECT ${this.columns} FROM ${queue} ${order}`;
    if (target.kind === 'lock') {
      const first = `SELECT CASE WHEN mode = 'read' THEN ticket END FROM ${queue} ORDER BY ticket LIMIT 1`;
      const isShown = `mode <> 'read' OR ${kept} OR ticket = COALESCE((${first}), ticket)`;
      return `SELECT ${this.columns} FROM ${queue} AND (${isShown}) ${order}`;
    }
    // None of ours can hold a permit from further back.
    const places = numbered(queue, permits + limit);
    return `SELECT ${this.columns}, ahead FROM ${places} WHERE ahead = 0 OR ahead >= permits OR ${kept} ${order}`;
  }

  /** The live claims of a queue, with what `inspect` shows. */
  selectDetails(target: LockTarget, limit: number): string {
    const live = `${this.claims} WHERE ${this.inQueue(target)} AND expires_ms > ${this.now}`;
    return `SELECT ${this.columns}, host, pid, label, since_ms FROM ${live} ORDER BY ticket LIMIT ${limit}`;
  }

  selectTargets(prefix: string): string {
    const matches = `SUBSTR(lock_key, 1, ${Buffer.byteLength(prefix)}) = ${this.dialect.bytes(prefix)}`;
    return `SELECT DISTINCT lock_key, kind FROM ${this.claims} WHERE expires_ms > ${this.now} AND ${matches}`;
  }

  private insert({ claim, inDoubt }: NewClaim, slot: number, drawnAfter: number, backward: boolean): string {
    const { dialect, now } = this;
    const { owner, leaseMs } = this.context;
    const id = idList([claim.id]);
    const label = claim.label === undefined ? 'NULL' : dialect.bytes(claim.label);
    const conditions = [
      '1 = 1',
      ...(inDoubt ? [`NOT EXISTS (SELECT 1 FROM ${this.claims} WHERE id = ${id})`] : []),
      ...(claim.tryOnly ? [this.looksFree(claim)] : []),
    ];
    return (
      `INSERT INTO ${this.claims} (id, lock_key, kind, ticket, mode, permits, expires_ms, since_ms, host, pid, label) ` +
      `SELECT ${id}, ${dialect.bytes(claim.key)}, '${claim.kind}', last_ticket - ${drawnAfter}, '${claim.mode}', ` +
      `${claim.permits}, ${now} + ${leaseMs}, ${now}, ${dialect.bytes(owner.host)}, ${owner.pid}, ${label} ` +
      `FROM ${counterRow(dialect, this.tables, slot, backward)} WHERE ${conditions.join(' AND ')}`
    );
  }

  /**
   * Keeps a try that would be refused out of the queue, where it would make the key look busy to the next try.
   * Exclusion does not rest on this: a try that is stored is still admitted by `countHolders`.
   */
  private looksFree(claim: NewClaim['claim']): string {
    const live = `${this.claims} WHERE ${this.fromHead(claim)} AND expires_ms > ${this.now}`;
    if (claim.mode === 'read') return `NOT EXISTS (SELECT 1 FROM ${live} AND mode <> 'read')`;
    if (claim.mode !== 'semaphore') return `NOT EXISTS (SELECT 1 FROM ${live})`;
    const places = numbered(live, claim.permits);
    return `NOT EXISTS (SELECT 1 FROM ${places} WHERE ahead >= permits OR ahead + 1 >= ${claim.permits})`;
  }

  private fromHead(target: LockTarget): string {
    const lowest = this.hot?.lowestTicket(target);
    return this.inQueue(target) + (lowest === undefined ? '' : ` AND ticket >= ${lowest}`);
  }

  private inQueue({ key, kind }: LockTarget): string {
    return `lock_key = ${this.dialect.bytes(key)} AND kind = '${kind}'`;
  }
}

import { takeFirst } from '../../store/client/collections.js';
import { toClaimRow, type ClaimRow } from './rows.js';
import { select, type Select } from './script.js';
import type { Statements } from './statements.js';

/** The most rows that one statement reads or writes. It bounds how long a request holds its row locks. */
export const BATCH_SIZE = 500;

/** A grant is recorded for `inspect` only if it lasts this long, which spares a quick hand-off a write. */
const RECORD_GRANT_AFTER_MS = 25;

/**
 * The work that no caller waits for: recording when a claim was granted, and removing expired claims. None of it is
 * sent again after a failure, since a later poll or sweep finds an expired claim again.
 */
export class Upkeep {
  private readonly grantedIds = new Set<string>();
  private readonly expiredIds = new Set<string>();
  private grantedAtMonoMs = 0;
  private sweepAtMonoMs = 0;

  constructor(private readonly leaseMs: number) {}

  /** The sweep asks for no request of its own, so that an idle process sends nothing. */
  get dueAtMonoMs(): number {
    if (this.expiredIds.size > 0) return 0;
    return this.grantedIds.size > 0 ? this.grantedAtMonoMs + RECORD_GRANT_AFTER_MS : Infinity;
  }

  granted(id: string, nowMonoMs: number): void {
    if (this.grantedIds.size === 0) this.grantedAtMonoMs = nowMonoMs;
    this.grantedIds.add(id);
  }

  ended(id: string): void {
    this.grantedIds.delete(id);
  }

  /** An expired claim counts until its row is gone, since a renewal that began in time may still commit. */
  removeExpired(rows: readonly ClaimRow[]): void {
    for (const { id, remainingMs } of rows) if (remainingMs <= 0) this.expiredIds.add(id);
  }

  takeWrites(sql: Statements, nowMonoMs: number): string[] {
    const grantedIds = takeFirst(this.grantedIds, BATCH_SIZE);
    const expiredIds = takeFirst(this.expiredIds, BATCH_SIZE);
    return [
      ...(grantedIds.length > 0 ? [sql.markGranted(grantedIds, nowMonoMs - this.grantedAtMonoMs)] : []),
      ...(expiredIds.length > 0 ? [sql.removeExpired(expiredIds)] : []),
    ];
  }

  /** Looks for the claims of dead processes on any key, twice a lease and after connecting. */
  sweepIfDue(sql: Statements, nowMonoMs: number): Select | undefined {
    return nowMonoMs >= this.sweepAtMonoMs ? select(sql.selectExpired(BATCH_SIZE)) : undefined;
  }

  swept({ rows }: Select, nowMonoMs: number): void {
    this.removeExpired(rows.map(toClaimRow));
    if (rows.length < BATCH_SIZE) this.sweepAtMonoMs = nowMonoMs + this.leaseMs / 2;
  }

  connected(): void {
    this.sweepAtMonoMs = 0;
  }
}

import type { Dialect, Row } from '../../sql-schema/dialects.js';
import { select, type Select } from './script.js';

export const QUIET =
  'the database was restarted or replaced and may have lost locks, so none is granted until the leases from before ' +
  'have run out';

/** `server` changes with a restart or a fail-over. That server has been running for at least `up_seconds`. */
const SELECT_SERVER: Partial<Record<Dialect['name'], string>> = {
  // After one of its processes has crashed, PostgreSQL recovers under its old start time, but resets its statistics.
  postgres:
    'SELECT extract(epoch FROM started)::text AS server, extract(epoch FROM now() - started)::text AS up_seconds ' +
    'FROM (SELECT GREATEST(pg_postmaster_start_time(), stats_reset) AS started FROM pg_stat_archiver) AS latest',
  // Bits 24 to 55 of UUID_SHORT() are the second in which the server started. Reading them needs no privilege.
  mysql:
    "SELECT CONCAT_WS(' ', @@hostname, @@port, UUID_SHORT() >> 24) AS server, " +
    'UNIX_TIMESTAMP() - CAST((UUID_SHORT() >> 24) & 4294967295 AS SIGNED) - 1 AS up_seconds',
};

/**
 * A server that has restarted or taken over may lack the latest claims and renewals, whose holders still believe in
 * their locks. A process that knew the server before it therefore takes no grant until those leases have run out.
 */
export class QuietPeriod {
  endsAtMonoMs = -Infinity;
  private server: unknown;
  private isKnown = false;
  private answeredAtMonoMs = -Infinity;

  constructor(
    private readonly dialect: Dialect,
    private readonly leaseMs: number,
  ) {}

  connected(): void {
    this.isKnown = false;
  }

  /** What to ask with a request, until this connection's server is known. */
  question(): Select | undefined {
    const sql = this.isKnown ? undefined : SELECT_SERVER[this.dialect.name];
    return sql === undefined ? undefined : select(sql);
  }

  /** Notes a reply, with the answer to `question` if it has one. */
  answered(row: Row | undefined, nowMonoMs: number): void {
    if (row && this.server !== undefined && row.server !== this.server) {
      const startedAtMonoMs = nowMonoMs - Number(row.up_seconds) * 1000;
      // One that ran beside the old server was its standby, and may have taken over only just now.
      const tookOverAtMonoMs = startedAtMonoMs > this.answeredAtMonoMs ? startedAtMonoMs : nowMonoMs;
      this.endsAtMonoMs = Math.min(tookOverAtMonoMs, nowMonoMs) + this.leaseMs;
    }
    if (row) [this.server, this.isKnown] = [row.server, true];
    if (this.isKnown) this.answeredAtMonoMs = nowMonoMs;
  }
}

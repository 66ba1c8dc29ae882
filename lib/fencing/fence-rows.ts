import { LockBackendError, LockDeadlockError, LockLostError, LockUsageError, quote } from '../common/errors.js';
import { codeOf, type Dialect, type Row } from '../sql-schema/dialects.js';
import type { FencedKey } from './fenced-keys.js';

/** The tokens that rows have, by the hexadecimal digits of their keys. */
type Tokens = Map<string, bigint>;

const ROW_WAIT_TIMEOUTS = new Set(['55P03', 'ER_LOCK_WAIT_TIMEOUT']);
const DEADLOCKS = new Set(['40P01', 'ER_LOCK_DEADLOCK']);
const STALE_SNAPSHOTS = new Set(['40001', 'ER_CHECKREAD', 'ER_TABLE_DEF_CHANGED', 'SQLITE_BUSY_SNAPSHOT']);
const LONGEST_POSTGRES_TIMEOUT_MS = 2 ** 31 - 1;

/** How long to wait for a live holder's transaction. The extra second lets a rival's default `wait` end first. */
const rowWaitMs = (leaseMs: number): number => Math.min(3 * leaseMs + 1000, LONGEST_POSTGRES_TIMEOUT_MS);

/** A setting of ours on PostgreSQL, which keeps the application's `lock_timeout` while the fence waits for a row. */
const OWN_BOUND = 'distributed_lock.lock_timeout';

/** The column that puts the application's bound back once a row is locked. */
const AFTER_ROW = `set_config('lock_timeout', current_setting('${OWN_BOUND}'), true) AS bound`;

const hexOf = (key: string): string => Buffer.from(key).toString('hex');

/** The transaction began to read before the last holder committed, or before the fence table was made. */
export class StaleSnapshotError extends LockUsageError {
  constructor(key: string, cause?: unknown) {
    const reason =
      codeOf(cause) === 'ER_TABLE_DEF_CHANGED'
        ? 'the fence table, which has just been created. Run it again, and have a migration create the table.'
        : "the last holder's commit, so it would read stale data. Take all locks before the first read, or use " +
          'READ COMMITTED.';
    super(`Cannot fence this transaction with ${quote(key)}: its snapshot is older than ${reason}`, { key, cause });
    this.name = LockUsageError.name;
  }
}

/** The error for a statement that failed while it locked the rows of `keys`. */
function explained(cause: unknown, keys: readonly FencedKey[]): unknown {
  const key = keys[0]?.key ?? '';
  if (STALE_SNAPSHOTS.has(codeOf(cause))) return new StaleSnapshotError(key, cause);
  if (DEADLOCKS.has(codeOf(cause))) {
    return new LockDeadlockError(
      `Cannot fence a transaction with ${quote(key)}: the database ended it, since it and another waited for each ` +
        'other. Run it again. If you nest fenced calls, keep them in one order.',
      { key, cause },
    );
  }
  if (!ROW_WAIT_TIMEOUTS.has(codeOf(cause))) return cause;
  return new LockBackendError(
    `Cannot fence a transaction with ${quote(key)}: another kept its fence row for too long, and may be waiting ` +
      'for this call. To join that one, pass it to fencedTransaction(), such as its EntityManager.',
    { key, cause },
  );
}

/** The statements on one fence table, inside one transaction. */
export class FenceRows {
  constructor(
    private readonly dialect: Dialect,
    private readonly table: string,
    private readonly query: (sql: string) => Promise<readonly Row[]>,
    /** PostgreSQL ends the transaction once it has been idle for this long, so that a frozen holder blocks nobody. */
    private readonly leaseMs: number,
  ) {}

  /**
   * Raises each key's row to its token, or throws a `LockLostError` if a higher one is there. The rows stay locked until
   * the transaction ends. With `checkSnapshot`, it also refuses a transaction that cannot see the last holder's writes.
   */
  async raise(keys: readonly FencedKey[], checkSnapshot: boolean): Promise<void> {
    const { dialect, table } = this;
    // In one order, so that two transactions never wait for each other's rows.
    const sorted = keys.toSorted((a, b) => (a.key < b.key ? -1 : 1));
    const valueOf = (token: bigint): string =>
      dialect.name === 'postgres' ? `CASE WHEN ${this.beforeRow} IS NOT NULL THEN ${token} END` : `${token}`;
    const values = sorted.map(({ key, token }) => `(${dialect.bytes(key)}, ${valueOf(token)})`).join(', ');
    const insert = `INSERT INTO ${table} (lock_key, token)`;
    const onConflict = `${dialect.onConflict('lock_key')} token =`;
    const highest = dialect.greatest(`${table}.token`, dialect.name === 'mysql' ? 'VALUES(token)' : 'excluded.token');
    try {
      if (dialect.name === 'postgres') {
        // PostgreSQL itself refuses to update a row that has changed since the snapshot.
        const upsert = `${insert} VALUES ${values} ${onConflict} ${highest} RETURNING ${this.columns}, ${AFTER_ROW}`;
        return this.refuseStale(keys, this.toTokens(await this.query(upsert)));
      }
      if (checkSnapshot && dialect.name === 'mysql') {
        // Locks the rows without writing them, so that a plain read still shows what the snapshot has.
        await this.query(`${insert} VALUES ${values} ${onConflict} token`);
        const [seen, latest] = [await this.select(keys), await this.select(keys, 'FOR UPDATE')];
        this.refuseStale(keys, latest);
        const changed = keys.find(({ key }) => seen.get(hexOf(key)) !== latest.get(hexOf(key)));
        if (changed) throw new StaleSnapshotError(changed.key);
      }
      const [outcome] = await this.query(`${insert} VALUES ${values} ${onConflict} ${highest}`);
      // MySQL counts a row twice only if the update changed it, so then no token was higher.
      if (dialect.name === 'mysql' && Number(outcome?.affectedRows) === 2 * keys.length) return;
      this.refuseStale(keys, await this.select(keys, dialect.name === 'mysql' ? 'FOR UPDATE' : ''));
    } catch (cause) {
      throw explained(cause, sorted);
    }
  }

  /** Locks the rows for sharing, which holds up a later holder's raise and not this holder's other transactions. */
  async share(keys: readonly FencedKey[]): Promise<void> {
    const { name } = this.dialect;
    try {
      if (name !== 'postgres') {
        return this.refuseStale(keys, await this.select(keys, name === 'mysql' ? 'LOCK IN SHARE MODE' : ''));
      }
      // A row that changes during the wait is evaluated twice, and a subquery only once. The sort locks all rows first.
      const rows = `SELECT * FROM ${this.table} WHERE (SELECT ${this.beforeRow}) IS NOT NULL AND ${this.among(keys)}`;
      const locked = `SELECT ${this.columns}, ${AFTER_ROW} FROM (${rows} FOR SHARE) AS locked ORDER BY hex`;
      this.refuseStale(keys, this.toTokens(await this.query(locked)));
    } catch (cause) {
      throw explained(cause, keys);
    }
  }

  /** Reads the rows without locking them, and gives the keys whose row has not been raised to their token yet. */
  async check(keys: readonly FencedKey[]): Promise<FencedKey[]> {
    const tokens = await this.select(keys);
    this.refuseStale(keys, tokens);
    return keys.filter(({ key, token }) => tokens.get(hexOf(key)) !== token);
  }

  private among(keys: readonly FencedKey[]): string {
    return `lock_key IN (${keys.map(({ key }) => this.dialect.bytes(key)).join(', ')})`;
  }

  /** As text, since drivers round a BIGINT, and data layers differ in how they give bytes. */
  private get columns(): string {
    if (this.dialect.name === 'postgres') return "encode(lock_key, 'hex') AS hex, token::text AS token";
    return `LOWER(HEX(lock_key)) AS hex, CAST(token AS ${this.dialect.name === 'mysql' ? 'CHAR' : 'TEXT'}) AS token`;
  }

  private async select(keys: readonly FencedKey[], lockClause = ''): Promise<Tokens> {
    return this.toTokens(
      await this.query(`SELECT ${this.columns} FROM ${this.table} WHERE ${this.among(keys)} ${lockClause}`),
    );
  }

  /**
   * What PostgreSQL evaluates before it locks a row. It sets the idle limit, and bounds the wait for the row unless the
   * application has bounded it. As part of a plain statement this takes half as long as with common table expressions.
   */
  private get beforeRow(): string {
    const own = `set_config('${OWN_BOUND}', current_setting('lock_timeout'), true)`;
    return (
      `set_config('idle_in_transaction_session_timeout', '${this.leaseMs}', true) || ` +
      `set_config('lock_timeout', COALESCE(NULLIF(${own}, '0'), '${rowWaitMs(this.leaseMs)}'), true)`
    );
  }

  private toTokens(rows: readonly Row[]): Tokens {
    return new Map(rows.map(({ hex, token }) => [String(hex), BigInt(String(token))]));
  }

  private refuseStale(keys: readonly FencedKey[], tokens: Tokens): void {
    for (const { key, token, role } of keys) {
      const highest = tokens.get(hexOf(key));
      if (highest === undefined && role === 'exclusive') {
        throw new LockUsageError(`The fence row of ${quote(key)} was not read back. The adapter must give the rows.`);
      }
      if (highest === undefined || highest <= token) continue;
      throw new LockLostError(
        `Lost the lock ${quote(key)}: a holder with the token ${highest} has written since this one got ${token}, so ` +
          `the transaction was rolled back. If the key has moved to another back end, delete its row from ${this.table}.`,
        { key },
      );
    }
  }
}

import { type ErrorRules, MYSQL_ERRORS, POSTGRES_ERRORS, SQLITE_ERRORS } from './errors.js';

export { codeOf } from './errors.js';

/** A row as a driver returns it. A `BIGINT` may come as a number, a bigint or text. */
export type Row = Readonly<Record<string, unknown>>;

/** Where the SQL of the three databases differs. */
export interface Dialect extends ErrorRules {
  readonly name: 'postgres' | 'mysql' | 'sqlite';
  /** The database's clock, in milliseconds since 1970. */
  readonly nowMs: string;
  /** The type of a column of bytes, which no collation folds or pads. */
  readonly bytesType: string;
  /** The same for up to a few megabytes. */
  readonly longBytesType: string;
  /** The type of a column of short ASCII words. */
  readonly wordType: string;
  quoteName(name: string): string;
  /** A literal for the UTF-8 bytes of `text`. It is hexadecimal, so that no text can be read as SQL. */
  bytes(text: string): string;
  greatest(first: string, second: string): string;
  /** What turns an `INSERT` into an update of the row that has the same `keyColumn`, up to the assignments. */
  onConflict(keyColumn: string): string;
}

/** What PostgreSQL and SQLite write alike. */
const COMMON_SYNTAX: Pick<Dialect, 'quoteName' | 'onConflict'> = {
  quoteName: (name) => `"${name.replaceAll('"', '""')}"`,
  onConflict: (keyColumn) => `ON CONFLICT (${keyColumn}) DO UPDATE SET`,
};

/** The digits of a `bytes` literal. */
function hex(text: string): string {
  return Buffer.from(text).toString('hex');
}

export const POSTGRES: Dialect = {
  ...COMMON_SYNTAX,
  ...POSTGRES_ERRORS,
  name: 'postgres',
  // Unlike now(), it moves on while a transaction waits for a row lock. EXTRACT would give a slower NUMERIC.
  nowMs: "(date_part('epoch', clock_timestamp()) * 1000)::bigint",
  bytesType: 'BYTEA',
  longBytesType: 'BYTEA',
  wordType: 'VARCHAR(40) COLLATE "C"',
  bytes: (text) => `E'\\\\x${hex(text)}'::bytea`,
  greatest: (first, second) => `GREATEST(${first}, ${second})`,
};

export const MYSQL: Dialect = {
  ...MYSQL_ERRORS,
  name: 'mysql',
  // The start of the statement, not of the transaction. UNIX_TIMESTAMP(NOW()) repeats an hour when summer time ends.
  nowMs: "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', UTC_TIMESTAMP(3)) DIV 1000)",
  bytesType: 'VARBINARY(512)',
  longBytesType: 'MEDIUMBLOB',
  wordType: 'VARCHAR(40) CHARACTER SET ascii COLLATE ascii_bin',
  quoteName: (name) => `\`${name.replaceAll('`', '``')}\``,
  bytes: (text) => `X'${hex(text)}'`,
  greatest: (first, second) => `GREATEST(${first}, ${second})`,
  onConflict: () => 'ON DUPLICATE KEY UPDATE',
};

export const SQLITE: Dialect = {
  ...COMMON_SYNTAX,
  ...SQLITE_ERRORS,
  name: 'sqlite',
  nowMs: "CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
  bytesType: 'BLOB',
  longBytesType: 'BLOB',
  wordType: 'TEXT',
  bytes: (text) => `X'${hex(text)}'`,
  greatest: (first, second) => `MAX(${first}, ${second})`,
};

/** MySQL counts its timeouts in whole seconds. */
export function toSeconds(ms: number): number {
  return Math.ceil(ms / 1000);
}

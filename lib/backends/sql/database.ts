/** A row as a driver returns it. A `BIGINT` may come as a number, a bigint or text. */
export type Row = Readonly<Record<string, unknown>>;

/**
 * What is sent in one round trip. The server runs it to its end without hearing from us again, so a process that
 * freezes or dies holds no row lock.
 */
export interface Script {
  /** Statements that run as one transaction, each seeing what others have committed before it starts. */
  readonly transaction?: readonly string[];
  /** Statements that run after the commit, so that a client that is slow to read their rows blocks nobody. */
  readonly after?: readonly string[];
}

/** A connection of our own, which no transaction or pool of the application can hold up. */
export interface Connection {
  /** Settles when the connection is open or has failed to open. */
  readonly opened: Promise<unknown>;
  /** Gives the rows of each `SELECT`, in order. A server waits at most `timeoutMs` for a row lock or for us. */
  run(script: Script, timeoutMs: number): Promise<Row[][]>;
  /** Closes it without waiting for the server, in any state. It is called after every failure. */
  close(): void;
}

/** Where the SQL of the three databases differs. */
export interface Dialect {
  readonly name: 'postgres' | 'mysql' | 'sqlite';
  /** The database's clock, in milliseconds since 1970. */
  readonly nowMs: string;
  /** The type of a column of bytes, which no collation folds or pads. */
  readonly bytesType: string;
  /** The type of a column of short ASCII words. */
  readonly wordType: string;
  quoteName(name: string): string;
  /** A literal for the UTF-8 bytes of `text`. It is hexadecimal, so that no text can be read as SQL. */
  bytes(text: string): string;
  greatest(first: string, second: string): string;
  /** What turns an `INSERT` into an update of the row that has the same `keyColumn`, up to the assignments. */
  onConflict(keyColumn: string): string;
  isMissingTable(error: unknown): boolean;
  /** Whether the database refused us for a reason that only an operator can remove. */
  isRefusal(error: unknown): boolean;
}

/** What PostgreSQL and SQLite write alike. */
export const COMMON_SYNTAX: Pick<Dialect, 'quoteName' | 'onConflict'> = {
  quoteName: (name) => `"${name.replaceAll('"', '""')}"`,
  onConflict: (keyColumn) => `ON CONFLICT (${keyColumn}) DO UPDATE SET`,
};

/** The database behind a `DataSource`. Its settings stay in closures, where logging an object cannot show them. */
export interface Database {
  readonly dialect: Dialect;
  readonly schema?: string;
  /** Something that an operator must know about these settings. */
  readonly warning?: string;
  connect(): Connection;
}

/** The digits of a `bytes` literal. */
export function hex(text: string): string {
  return Buffer.from(text).toString('hex');
}

/** A driver's code for an error. TypeORM copies it to its own errors. */
export function codeOf(error: unknown): string {
  const code = (error as { code?: unknown } | undefined)?.code;
  return typeof code === 'string' ? code : '';
}

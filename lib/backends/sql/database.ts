import type { Dialect, Row } from '../../sql-schema/dialects.js';

/** TCP keep-alive starts after this long without traffic, which is sooner than a NAT usually forgets a connection. */
export const KEEP_ALIVE_MS = 30_000;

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
  /** Gives the rows of each statement that has columns. A server waits at most `timeoutMs` for a row lock or for us. */
  run(script: Script, timeoutMs: number): Promise<Row[][]>;
  /** A `SELECT` for another connection, which gives a row while the server runs a script of this one. */
  selectIfRunning?(): string | undefined;
  /** Closes it without waiting for the server, in any state. It is called after every failure. */
  close(): void;
}

/** The database that a back end was given. Its settings stay in closures, where logging an object cannot show them. */
export interface Database {
  readonly dialect: Dialect;
  readonly schema?: string;
  /** Something that an operator must know about these settings. */
  readonly warning?: string;
  connect(): Connection;
}

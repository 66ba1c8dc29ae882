import type { Socket } from 'node:net';
import { promisify } from 'node:util';
import type { DataSource } from 'typeorm';
import { codeOf, hex, type Connection, type Database, type Dialect, type Row } from './database.js';

interface Client {
  readonly stream?: Socket;
  on(event: 'error', listener: () => void): void;
  query(sql: string, done: (error: Error | null, result: unknown) => void): void;
  end(done: () => void): void;
  destroy(): void;
}

interface Driver {
  readonly mysql: { createConnection(config: object): Client };
  createConnectionOptions(options: object, credentials: object): object;
}

const REFUSALS = new Set([
  'ER_ACCESS_DENIED_ERROR',
  'ER_DBACCESS_DENIED_ERROR',
  'ER_TABLEACCESS_DENIED_ERROR',
  'ER_BAD_DB_ERROR',
  'ER_NO_DB_ERROR',
]);

const dialect: Dialect = {
  name: 'mysql',
  // The start of the statement, not of the transaction. UNIX_TIMESTAMP(NOW()) repeats an hour when summer time ends.
  nowMs: "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', UTC_TIMESTAMP(3)) DIV 1000)",
  bytesType: 'VARBINARY(512)',
  wordType: 'VARCHAR(40) CHARACTER SET ascii COLLATE ascii_bin',
  quoteName: (name) => `\`${name.replaceAll('`', '``')}\``,
  bytes: (text) => `X'${hex(text)}'`,
  greatest: (first, second) => `GREATEST(${first}, ${second})`,
  onConflict: () => 'ON DUPLICATE KEY UPDATE',
  isMissingTable: (error) => codeOf(error) === 'ER_NO_SUCH_TABLE',
  isRefusal: (error) => REFUSALS.has(codeOf(error)),
};

/** MySQL counts its timeouts in whole seconds. */
export function toSeconds(ms: number): number {
  return Math.ceil(ms / 1000);
}

function connect(client: Client): Connection {
  // Without a listener the event would end the process. The running query, or else the next, fails as well.
  client.on('error', () => undefined);
  const query = promisify(client.query.bind(client));
  return {
    // READ COMMITTED takes no gap locks, on which the claims of unrelated keys would deadlock.
    opened: query('SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; SET SESSION autocommit = 1'),
    async run({ transaction = [], after = [] }, timeoutMs): Promise<Row[][]> {
      const seconds = toSeconds(timeoutMs);
      // An error skips the rest and leaves the transaction open. If we are frozen then, wait_timeout ends it.
      const begin = [`SET SESSION innodb_lock_wait_timeout = ${seconds}, wait_timeout = ${seconds}`, 'BEGIN'];
      const commit = ['COMMIT', 'SET SESSION wait_timeout = DEFAULT'];
      const statements = transaction.length > 0 ? [...begin, ...transaction, ...commit, ...after] : after;
      const result = await query(statements.join(';\n'));
      const results = statements.length > 1 ? (result as unknown[]) : [result];
      return results.filter((rows): rows is Row[] => Array.isArray(rows));
    },
    close(): void {
      // end() says goodbye if the connection is idle, which keeps "Aborted connection" out of the server's log.
      client.end(() => undefined);
      client.destroy();
      // destroy() only half-closes the socket, which a silent server would keep open.
      client.stream?.destroy();
    },
  };
}

/** Reaches the primary of a MySQL or MariaDB `DataSource` with the settings that TypeORM gives its own pool. */
export function mysqlDatabase(dataSource: DataSource): Database {
  const { options } = dataSource;
  const driver = dataSource.driver as unknown as Driver;
  const primary = (options as { replication?: { master: object } }).replication?.master ?? options;
  const config = {
    ...driver.createConnectionOptions(options, primary),
    multipleStatements: true,
    // The application's `extra` may reshape rows and queries.
    typeCast: true,
    rowsAsArray: false,
    nestTables: false,
    namedPlaceholders: false,
    queryFormat: undefined,
  };
  return { dialect, connect: () => connect(driver.mysql.createConnection(config)) };
}

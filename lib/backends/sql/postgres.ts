import { randomUUID } from 'node:crypto';
import type { Socket } from 'node:net';
import { codeOf, type Row } from '../../sql-schema/dialects.js';
import { KEEP_ALIVE_MS, type Connection } from './database.js';

interface Result {
  readonly fields: readonly unknown[];
  readonly rows: Row[];
}

interface Client {
  readonly connection?: { readonly stream: Socket };
  on(event: 'error', listener: () => void): void;
  connect(): Promise<unknown>;
  query(sql: string): Promise<Result | Result[]>;
  end(): Promise<void>;
}

/** The `Client` class of pg. */
export type PostgresClientClass = new (config: object) => Client;

/** Opens a connection with the settings of a pg pool. */
export function connectPostgres(Client: PostgresClientClass, config: object): Connection {
  const client = new Client({ keepAlive: true, keepAliveInitialDelayMillis: KEEP_ALIVE_MS, ...config });
  // Without a listener the event would end the process. The running query, or else the next, fails as well.
  client.on('error', () => undefined);
  // Behind a pooler the process id is not the server's, so scripts are known by a comment.
  const tag = `/* nestjs-distributed-lock ${randomUUID()} */`;
  return {
    opened: client.connect().catch((error: Error) => {
      // pg gives no code to a connection that the other side closed, so it would pass for a refused login.
      const socket = client.connection?.stream;
      throw socket?.destroyed || socket?.readableEnded
        ? Object.assign(error, { code: codeOf(error) || 'ECONNRESET' })
        : error;
    }),
    async run({ transaction = [], after = [] }, timeoutMs): Promise<Row[][]> {
      // Nothing is set on the session, which a transaction-mode pooler lends to others.
      const begin = ['BEGIN ISOLATION LEVEL READ COMMITTED', `SET LOCAL lock_timeout = ${timeoutMs}`];
      const statements = transaction.length > 0 ? [...begin, ...transaction, 'COMMIT', ...after] : after;
      const results = [await client.query(`${tag} ${statements.join(';\n')}`)].flat();
      return results.filter(({ fields }) => fields.length > 0).map(({ rows }) => rows);
    },
    selectIfRunning: () => `SELECT 1 FROM pg_stat_activity WHERE state = 'active' AND query LIKE '${tag}%'`,
    close(): void {
      client.end().catch(() => undefined);
      // end() waits for the server to hang up, which a silent one never does.
      client.connection?.stream.destroy();
    },
  };
}

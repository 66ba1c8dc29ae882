import { type Dialect, Kysely, MysqlDialect, PostgresDialect, sql } from 'kysely';
import { fencedTransaction } from 'nestjs-distributed-lock/kysely';
import type { Sql } from '../counters.js';
import type { Layer } from './updates.js';

const POOL_SIZE = 2;

function dialectOf(url: string): Dialect {
  return url.startsWith('postgres')
    ? new PostgresDialect({
        pool: async () => new (await import('pg')).Pool({ connectionString: url, max: POOL_SIZE }),
      })
    : new MysqlDialect({
        pool: async () => (await import('mysql2')).createPool({ uri: url, connectionLimit: POOL_SIZE }),
      });
}

function sqlOf(source: Kysely<unknown>): Sql {
  return async (text, ...values) => (await sql(text, ...values).execute(source)).rows;
}

/** The second data layer, on the same counters and fence table as TypeORM. */
export function openKysely(url: string): Layer & AsyncDisposable {
  const db = new Kysely<unknown>({ dialect: dialectOf(url) });
  return {
    sql: sqlOf(db),
    transaction: (work) => fencedTransaction(db, (trx) => work(sqlOf(trx))),
    [Symbol.asyncDispose]: () => db.destroy(),
  };
}

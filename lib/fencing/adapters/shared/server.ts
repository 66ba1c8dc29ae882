import { toError } from '../../../common/errors.js';
import { codeOf, type Row } from '../../../sql-schema/dialects.js';

export type ServerDialect = 'postgres' | 'mysql';

export type RunSql = (sql: string) => Promise<readonly Row[]>;

/** mysql2's names for the errors that the fence tells apart. mariadb has others, and Prisma keeps only the numbers. */
const MYSQL_CODES: Readonly<Record<string, string>> = {
  1020: 'ER_CHECKREAD',
  1146: 'ER_NO_SUCH_TABLE',
  1205: 'ER_LOCK_WAIT_TIMEOUT',
  1213: 'ER_LOCK_DEADLOCK',
  1412: 'ER_TABLE_DEF_CHANGED',
  1568: 'ER_CANT_CHANGE_TX_CHARACTERISTICS',
};

function driverCodeOf(error: unknown): string {
  return MYSQL_CODES[String((Object(error) as { errno?: unknown }).errno)] ?? codeOf(error);
}

/** The error with the driver's `code`. Data layers wrap the driver's error, and most keep it as `cause`. */
export function withDriverCode(
  error: unknown,
  code = driverCodeOf(error) || driverCodeOf(toError(error).cause),
): unknown {
  if (code === codeOf(error)) return error;
  return Object.assign(new Error(toError(error).message, { cause: error }), { code: MYSQL_CODES[code] ?? code });
}

/** Asks the server whether the connection is inside a transaction that can still commit. */
export async function isInTransaction(dialect: ServerDialect, query: RunSql): Promise<boolean> {
  if (dialect === 'postgres') {
    const [row] = await query('SELECT (now() <> statement_timestamp())::text AS inside');
    return row?.inside === 'true';
  }
  // The server refuses this inside a transaction, and does no harm by that. Only MariaDB has a variable to read.
  return await query('SET TRANSACTION READ WRITE').then(
    () => false,
    (error: unknown) => codeOf(withDriverCode(error)) === MYSQL_CODES[1568],
  );
}

const COMMIT = /^\s*(commit|end)\b|;\s*commit[\s;]*$/i;
const ROLLBACK = /^\s*(rollback|abort)\b(?!(\s+(work|transaction))?\s+to\b)/i;

/** Whether a statement ends its transaction, and how. */
export function endingOf(sql: string): 'commit' | 'rollBack' | undefined {
  return COMMIT.test(sql) ? 'commit' : ROLLBACK.test(sql) ? 'rollBack' : undefined;
}

import { LockError } from '../common/errors.js';
import { codeOf } from '../sql-schema/dialects.js';

/** Keeps a live holder's transaction from looking idle. */
export const KEEP_ALIVE = 'SELECT 1';

/** PostgreSQL's answer after an error in the transaction, which a rollback to a savepoint can still mend. */
const IN_FAILED_TRANSACTION = '25P02';

/** Whether the error of a keep-alive means that the connection is gone. Our own only say that the transaction is ending. */
export const isHangUp = (error: unknown): boolean =>
  !(error instanceof LockError) && codeOf(error) !== IN_FAILED_TRANSACTION;

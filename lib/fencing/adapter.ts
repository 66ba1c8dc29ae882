import type { Transaction } from '../core/holding/transaction.js';
import type { Lock } from '../core/types/lock.js';
import type { Row } from '../sql-schema/dialects.js';

export const ISOLATION_LEVELS = ['READ COMMITTED', 'REPEATABLE READ', 'SERIALIZABLE'] as const;

export type IsolationLevel = (typeof ISOLATION_LEVELS)[number];

/** An adapter's hold on one transaction. The adapter calls `Fence.beforeCommit` and `close`. */
export interface Supervision {
  readonly transaction: Transaction;
  /** Set if the work's statements go unseen. The layer may then refuse a keep-alive, as beside an open savepoint. */
  readonly isBlind?: boolean;
  /** Rolls back now, and refuses later statements with `failure`. Never rejects. */
  rollBack(failure: Error): Promise<void>;
  /** Called as a fenced call begins. The result offers its failure to a savepoint around it, and says if one took it. */
  enterCall?(): (failure: Error) => boolean;
  /**
   * Where the fence ends before the application's transaction does: watches `lock` for the rest of that. The result ends
   * with the database's transaction.
   */
  watchUntilEnd?(lock: Lock): Transaction;
}

/** What the fence needs of a data layer. `Tx` stands for one transaction, and is what the work is given. */
export interface FullAdapter<Tx> {
  /** Stands for the layer's pool. A fenced call joins the open transaction of one that has the same object here. */
  readonly database: object;
  readonly dialect: 'postgres' | 'mysql' | 'sqlite';
  /** The fence table's schema. Default: the connection's. */
  readonly schema?: string;
  /** For a call that names none. Default: `'READ COMMITTED'`. */
  readonly isolationLevel?: IsolationLevel;
  /** A transaction that the application has opened and will end. The fence then opens none. */
  readonly open?: Tx;
  /**
   * Runs `body` in a new transaction. Commits if it resolves, and rolls back if it rejects. The first statement in it is
   * always one of the fence's, so `BEGIN` may wait and travel with that.
   */
  transaction<T>(body: (tx: Tx) => Promise<T>, isolationLevel: IsolationLevel): Promise<T>;
  /**
   * Runs one statement, which has no parameters. Rejects with an error that has the driver's `code`. For a write on
   * MySQL, it may give one row with `affectedRows`, which saves a request.
   */
  query(tx: Tx, sql: string): Promise<readonly Row[]>;
  supervise(tx: Tx): Supervision;
  /** Runs statements as one transaction on a connection outside the pool, which may have none to spare. */
  runOutsidePool?(statements: readonly string[]): Promise<void>;
}

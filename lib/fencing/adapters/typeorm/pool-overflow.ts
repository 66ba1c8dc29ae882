import { currentScope, openLinks } from '../../../core/context/scope.js';
import { locksIn } from '../../../core/holding/held-lock.js';
import { type Transaction, transactionsIn } from '../../../core/holding/transaction.js';

/** A pool that has given out no connection for this long, while callers wait, counts as stalled. */
const STALLED_AFTER_MS = 25;

/** One kind of pool, with `Pooled` as what TypeORM's driver gives for a connection. */
export interface PoolAccess<Pooled> {
  /** The object that has the pool's size, and the name of that setting. */
  size(): [settings: Record<string, number>, name: string] | undefined;
  /** Whether the next caller is sure to be served at once. */
  hasSpare?(): boolean;
  release(connection: Pooled): void;
  /** Makes the connection close when it is released, and call `onClose`. */
  closeOnRelease(connection: Pooled, onClose: () => void): Pooled;
}

type PgPooled = [client: unknown, release: (destroy?: unknown) => void];
type MysqlPooled = { release(): void; destroy(): void };

export function pgAccess(anyDriver: object): PoolAccess<PgPooled> {
  const driver = anyDriver as { master?: { options: Record<string, number>; idleCount: number; waitingCount: number } };
  return {
    size: () => driver.master && [driver.master.options, 'max'],
    hasSpare: () => driver.master !== undefined && driver.master.idleCount > driver.master.waitingCount,
    release: ([, release]) => release(),
    closeOnRelease: ([client, release], onClose) => [client, () => (onClose(), release(true))],
  };
}

export function mysqlAccess(anyDriver: object): PoolAccess<MysqlPooled> {
  const driver = anyDriver as { pool?: { config: Record<string, number> } };
  return {
    size: () => driver.pool && [driver.pool.config, 'connectionLimit'],
    release: (connection) => connection.release(),
    closeOnRelease(connection, onClose) {
      let released = false;
      connection.release = (): void => {
        if (!released) onClose();
        released = true;
        connection.destroy();
      };
      return connection;
    },
  };
}

/**
 * Gives a lock's holder a connection beyond the pool's size when the pool may never have one for it: transactions that
 * wait for the holder keep their connections until it is done. There are at most as many extra ones as the pool has.
 */
export class PoolOverflow<Pooled> {
  private extra = 0;
  private servedAtMonoMs = 0;

  constructor(
    private readonly access: PoolAccess<Pooled>,
    /** The transactions that are open on this pool. */
    private readonly open: ReadonlyMap<Transaction, unknown>,
  ) {}

  async obtain(fromPool: () => Promise<Pooled>): Promise<Pooled> {
    const hasSpare = this.access.hasSpare?.();
    const regular = fromPool();
    if (
      !hasSpare &&
      this.open.size > 0 &&
      (this.heldKeys().length > 0 || (callerIsFenced() && this.callerHasConnection()))
    ) {
      for (const askedAtMonoMs = performance.now(); !(await settlesWithin(STALLED_AFTER_MS, regular));) {
        const stalled = performance.now() - Math.max(askedAtMonoMs, this.servedAtMonoMs) >= STALLED_AFTER_MS - 1;
        const extra = stalled && this.callerIsAwaited() ? this.obtainExtra(fromPool) : undefined;
        if (!extra) continue;
        regular.then(
          (connection) => this.access.release(connection),
          () => undefined,
        );
        return await extra;
      }
    }
    const connection = await regular;
    this.servedAtMonoMs = performance.now();
    return connection;
  }

  private heldKeys(): { key: string; waiters: Iterable<{ key: string }> }[] {
    const scope = currentScope();
    const kept = transactionsIn(scope).flatMap(({ keptLocks }) => keptLocks.map(({ frame }) => frame.hold));
    const holds = [...locksIn(scope).flatMap((lock) => lock.holds), ...kept];
    return holds.map(({ key, call }) => ({ key, waiters: call.connection.runtime.waiters }));
  }

  private callerHasConnection(): boolean {
    return transactionsIn(currentScope()).some((transaction) => this.open.has(transaction));
  }

  /** Whether one of the pool's transactions may be waiting for the running call. */
  private callerIsAwaited(): boolean {
    if (this.callerHasConnection()) return true;
    if (![...this.open.keys()].some(({ lockWaits }) => lockWaits.size > 0)) return false;
    return this.heldKeys().some(({ key, waiters }) => [...waiters].some((waiter) => waiter.key === key));
  }

  /** Both pools connect at once, ahead of their queue, if they are below their size at the moment of the call. */
  private obtainExtra(fromPool: () => Promise<Pooled>): Promise<Pooled> | undefined {
    const [settings, name = ''] = this.access.size() ?? [];
    const size = settings?.[name];
    if (!settings || !size || this.extra >= size) return undefined;
    const onClose = (): void => void this.extra--;
    this.extra++;
    settings[name] = Infinity;
    try {
      return fromPool().then(
        (connection) => this.access.closeOnRelease(connection, onClose),
        (error: unknown) => (onClose(), Promise.reject(error)),
      );
    } finally {
      settings[name] = size;
    }
  }
}

/** Whether the running call is fenced work or the fence itself. With a reservation, that is inside no lock. */
function callerIsFenced(): boolean {
  return openLinks(currentScope()).some(({ enclosure: { kind } }) => kind === 'fenced call' || kind === 'statement');
}

function settlesWithin(ms: number, work: Promise<unknown>): Promise<boolean> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, ms, false);
    const settled = (): void => (clearTimeout(timer), resolve(true));
    work.then(settled, settled);
  });
}

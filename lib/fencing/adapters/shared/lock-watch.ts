import { toError } from '../../../common/errors.js';
import { isStandIn, Transaction } from '../../../core/holding/transaction.js';
import { type Lock, lossOf } from '../../../core/types/lock.js';
import { isHangUp, KEEP_ALIVE } from '../../keep-alive.js';

/** What the watch needs of a `StatementGate`. */
interface Watched {
  readonly state: string;
  readonly failure: Error | undefined;
  query(sql: string): Promise<unknown>;
  fail(failure: Error): Promise<void>;
}

/**
 * Takes over from the fence in a transaction that the application opened, which goes on after its fenced calls. It keeps
 * that from looking idle, and undoes it if a lock is lost.
 */
export class LockWatch {
  /** Ends with the database's transaction, and not with a fenced call. */
  readonly whole = new Transaction();
  private readonly locks = new Map<AbortSignal, Lock>();
  private readonly timer: NodeJS.Timeout;

  constructor(
    private readonly gate: Watched,
    leaseMs: number,
  ) {
    this.timer = setTimeout(() => void this.beat(), leaseMs / 4).unref();
  }

  /** A reservation runs out without a signal, so it has to be asked. A lock may rightly have been released by now. */
  get loss(): Error | undefined {
    return [...this.locks.values()].filter(isStandIn).map(lossOf).find(Boolean);
  }

  add(lock: Lock): void {
    this.locks.set(lock.signal, lock);
    lock.signal.addEventListener('abort', this.onAbort);
  }

  stop(): void {
    clearTimeout(this.timer);
    for (const signal of this.locks.keys()) signal.removeEventListener('abort', this.onAbort);
  }

  private readonly onAbort = ({ target }: Event): void => void this.gate.fail(toError((target as AbortSignal).reason));

  private async beat(): Promise<void> {
    const { gate, loss } = this;
    if (loss) return await gate.fail(loss);
    await gate.query(KEEP_ALIVE).catch((error: unknown) => (isHangUp(error) ? gate.fail(toError(error)) : undefined));
    if (gate.state === 'open' && !gate.failure) this.timer.refresh();
  }
}

import type { Timer } from '../../store/clock.js';
import type { ServerConnection } from './connection.js';
import type { Session } from './session.js';

export const QUIET = 'ZooKeeper may have lost locks, and none is granted until the leases from before have run out';

const epochOf = (zxid: bigint): bigint => zxid >> 32n;

/**
 * An ensemble that has lost its data knows nothing of holders who still believe in their locks. It shows as an expired
 * session whose transaction ids do not carry on, and this process then makes no claim for a lease.
 */
export class QuietPeriod {
  private timer: Timer | undefined;
  private last: ServerConnection | undefined;
  private hasExpired = false;

  /** Make it before the observers that make claims. `onEnd` is called when claims may be made again. */
  constructor(
    private readonly session: Session,
    private readonly onEnd?: () => void,
  ) {
    session.observe({
      expired: () => (this.hasExpired = true),
      connected: (connection) => {
        if (this.hasExpired && this.last) this.compare(this.last.latestZxid, connection.latestZxid);
        this.last = connection;
        this.hasExpired = false;
      },
    });
  }

  get isOn(): boolean {
    return this.timer !== undefined;
  }

  private compare(before: bigint, now: bigint): void {
    const { clock, context, timeoutMs } = this.session;
    // An election starts an epoch too, but it seldom coincides with the end of a session.
    if (now >= before && epochOf(now) === epochOf(before)) return;
    context.warn(
      now >= before
        ? `${QUIET}.`
        : 'ZooKeeper has lost its data, and fencing tokens have started again from a lower number. Fenced writes are ' +
            `refused until it is started in a later epoch than before, or the stored tokens are deleted.`,
    );
    clock.clearTimeout(this.timer);
    const end = (): void => {
      this.timer = undefined;
      this.onEnd?.();
    };
    this.timer = clock.setTimeout(end, timeoutMs).unref();
  }
}

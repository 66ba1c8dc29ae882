import { type Clock, clockOf, type Timer } from '../clock.js';
import type { StoreContext } from '../contract.js';
import { Backoff, longestPauseMs } from './backoff.js';
import type { DriverOptions, FailureKind } from './driver.js';

/** What a `Reconnector` needs of its user. */
export interface Reconnectable {
  /** Starts an attempt. Its outcome is reported through `connected` or `failed`. */
  connect(): void;
  /** Whether a caller is waiting for the store. */
  hasWork(): boolean;
}

interface Listener {
  readonly needsAnswer: boolean;
  /** How many attempts had begun when it came. */
  readonly attemptsBefore: number;
  readonly resolve: () => void;
  readonly reject: (cause: Error) => void;
}

/** Decides when to connect again after a failure, and when to report an outage and its end. */
export class Reconnector {
  /**
   * `connected` until the first answer, and `working` from then on. `paused` between two attempts, and `stopped` if no
   * attempt is planned.
   */
  state: 'connecting' | 'connected' | 'working' | 'paused' | 'stopped' | 'closed' = 'stopped';
  private readonly clock: Clock;
  private readonly backoff: Backoff;
  private readonly listeners = new Set<Listener>();
  private attempts = 0;
  private cause = new Error('the back end has not connected yet');
  private timer: Timer | undefined;

  constructor(
    private readonly context: StoreContext,
    private readonly options: Pick<DriverOptions, 'backoff' | 'part'>,
    private readonly user: Reconnectable,
  ) {
    this.clock = clockOf(context);
    this.backoff = new Backoff(this.clock, { longestMs: longestPauseMs(context.leaseMs), ...options.backoff });
  }

  get isConnected(): boolean {
    return this.state === 'working' || this.state === 'connected';
  }

  /** Whether no attempt will come, however long a caller waits. */
  get isHopeless(): boolean {
    return this.state === 'closed' || (this.state === 'stopped' && this.options.backoff === false);
  }

  /** Starts an attempt, unless there is a connection or an attempt. */
  connectNow(): void {
    if (this.state !== 'paused' && this.state !== 'stopped') return;
    this.clock.clearTimeout(this.timer);
    this.state = 'connecting';
    this.attempts++;
    this.user.connect();
  }

  /** A caller needs the store. That never shortens a pause. */
  demand(): void {
    if (this.state === 'paused') this.timer?.ref();
    else if (!this.isHopeless) this.connectNow();
  }

  /** Resolves once there is a connection, or one that has answered. Rejects if the next attempt finds an outage. */
  until(needsAnswer: boolean): Promise<void> {
    return new Promise((resolve, reject) => {
      if (this.isHopeless) return reject(this.cause);
      if (needsAnswer ? this.state === 'working' : this.isConnected) return resolve();
      this.listeners.add({ needsAnswer, attemptsBefore: this.attempts, resolve, reject });
      this.demand();
    });
  }

  connected(): void {
    this.state = 'connected';
    for (const each of this.listeners) if (!each.needsAnswer && this.listeners.delete(each)) each.resolve();
  }

  /** Cheap enough to call on every reply. */
  answered(): void {
    if (this.state !== 'connected') return;
    this.state = 'working';
    this.backoff.succeeded();
    this.context.reportRecovery(this.options.part);
    for (const listener of this.listeners) listener.resolve();
    this.listeners.clear();
  }

  /** Plans the next attempt. Gives whether the failure counts as an outage. */
  failed(cause: Error, kind: FailureKind): boolean {
    const pauseMs = this.backoff.failed();
    this.cause = cause;
    const triesAgain = this.options.backoff !== false;
    this.state = triesAgain ? 'paused' : 'stopped';
    if (triesAgain) {
      this.timer = this.clock.setTimeout(() => {
        // A wrong password is tried again only for a caller, since a stream of failed logins can lock an account.
        if (kind !== 'permanent' || this.isNeeded) this.connectNow();
        else this.state = 'stopped';
      }, pauseMs);
      if (!this.isNeeded) this.timer.unref();
    }
    if (triesAgain && kind === 'broken' && this.backoff.failures === 1) return false;
    this.context.reportOutage(cause, this.options.part, kind === 'permanent');
    // The cause of a permanent error may have been mended since the attempt began.
    this.rejectListeners(cause, triesAgain && kind === 'permanent' ? this.attempts : Infinity);
    return true;
  }

  close(): void {
    this.clock.clearTimeout(this.timer);
    this.state = 'closed';
    this.cause = new Error('the back end is closed');
    this.rejectListeners(this.cause, Infinity);
  }

  private get isNeeded(): boolean {
    return this.listeners.size > 0 || this.user.hasWork();
  }

  private rejectListeners(cause: Error, attempts: number): void {
    for (const each of this.listeners) {
      if (each.attemptsBefore < attempts && this.listeners.delete(each)) each.reject(cause);
    }
  }
}

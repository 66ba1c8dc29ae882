import { LockBackendError, toError } from '../../common/errors.js';
import { type Clock, clockOf, type Timer } from '../clock.js';
import type { StoreContext } from '../contract.js';
import { ClaimTracker } from './claim-tracker.js';
import type { ClaimRequest, DriverHost, DriverOptions, FailureKind, StoreDriver } from './driver.js';
import { Reconnector } from './reconnector.js';
import { SHORTEST_SILENCE_MS, SilenceWatch } from './silence-watch.js';
import type { TrackedClaim } from './tracked-claim.js';

/**
 * A holder has 0.65 leases left when an outage begins just before a renewal. An attempt to connect that begins at the end
 * of a third of a lease may never be answered, and must be given up in time for another.
 */
const SILENCE_SHARE = 0.25;

/** Sends a driver the work that is due, in a bounded number of requests at a time, and again after a failure. */
export class RequestLoop<Reply, Data> implements DriverHost<Data> {
  readonly tracker: ClaimTracker<Data>;
  readonly reconnector: Reconnector;
  private readonly clock: Clock;
  private readonly silence: SilenceWatch;
  private readonly inFlight: ClaimRequest<Data>[] = [];
  /** Rises with each attempt to connect, each reply and each failure. */
  private progress = 0;
  /** How many claims there had been when the last request or attempt to connect began. */
  private claimsTried = 0;
  /** How many of the requests that left together on connecting are unanswered. One may work while another fails. */
  private onTrial: number | undefined;
  private isScheduled = false;
  private wakeAtMonoMs = Infinity;
  private wakeTimer: Timer | undefined;

  constructor(
    context: StoreContext,
    private readonly driver: StoreDriver<Reply, Data>,
    private readonly options: DriverOptions,
  ) {
    this.clock = clockOf(context);
    this.tracker = new ClaimTracker(context, driver, () => this.schedule());
    this.reconnector = new Reconnector(context, options, {
      connect: () => this.connect(),
      hasWork: () => !this.tracker.isIdle,
    });
    this.silence = new SilenceWatch(
      this.clock,
      options.silenceMs ?? Math.max(context.leaseMs * SILENCE_SHARE, SHORTEST_SILENCE_MS),
      () => (this.inFlight.length > 0 || this.reconnector.state === 'connecting' ? this.progress : undefined),
      (cause) => this.fail(cause, 'outage'),
    );
  }

  get claims(): ReadonlyMap<string, TrackedClaim<Data>> {
    return this.tracker.claims.current;
  }

  wake(atMonoMs = 0): void {
    if (atMonoMs >= this.wakeAtMonoMs || !this.reconnector.isConnected) return;
    this.clock.clearTimeout(this.wakeTimer);
    const delayMs = atMonoMs === 0 ? 0 : Math.ceil(atMonoMs - this.clock.now());
    this.wakeAtMonoMs = delayMs > 0 ? atMonoMs : 0;
    this.wakeTimer = delayMs > 0 ? this.clock.setTimeout(() => this.wake(), delayMs) : undefined;
    if (delayMs <= 0) this.schedule();
    else if (this.tracker.isIdle) this.wakeTimer?.unref();
  }

  fail(cause: Error, kind = this.classify(cause)): void {
    if (!this.reconnector.isConnected && this.reconnector.state !== 'connecting') return;
    const { tracker, claimsTried } = this;
    this.abandonRequests();
    if (this.reconnector.failed(cause, kind)) tracker.releases.failed();
    this.driver.disconnect?.(cause, kind);
    if (kind === 'permanent') tracker.failOldest(claimsTried, cause);
  }

  reconnect(): void {
    this.reconnector.connectNow();
  }

  close(): void {
    this.reconnector.close();
    this.abandonRequests();
    this.tracker.releases.settleAll();
  }

  private classify(error: Error): FailureKind {
    return this.driver.classify?.(error) ?? (error instanceof LockBackendError ? 'permanent' : 'broken');
  }

  private connect(): void {
    const attempt = ++this.progress;
    this.claimsTried = this.tracker.count;
    const succeed = (): void => {
      if (attempt !== this.progress) return;
      this.progress++;
      // The first request starts it anew, and so is given up after exactly the limit.
      this.silence.stop();
      // Before the state changes, so that no request leaves until the claims are back in their order.
      this.tracker.renewAll(true);
      this.reconnector.connected();
      this.wake();
    };
    const fail = (error: unknown): void => void (attempt === this.progress && this.fail(toError(error)));
    this.silence.start();
    try {
      const connecting = this.driver.connect?.(this);
      if (connecting) connecting.then(succeed, fail);
      else succeed();
    } catch (error) {
      fail(error);
    }
  }

  private schedule(): void {
    if (!this.reconnector.isConnected) return this.reconnector.demand();
    if (this.isScheduled) return;
    this.isScheduled = true;
    const { gather } = this.options;
    if (gather === 'none' || (gather === 'burst' && this.isAlone)) this.flush();
    else if (gather === 'tick' || gather === 'burst') this.clock.nextTick(this.flush);
    else this.clock.setImmediate(this.flush);
  }

  private get isAlone(): boolean {
    return this.inFlight.length === 0 && this.wakeAtMonoMs !== 0 && this.claims.size + this.tracker.releases.size === 1;
  }

  private get canSend(): boolean {
    const { sentAlone } = this.driver;
    if (sentAlone && this.inFlight.includes(sentAlone)) return false;
    const hasRoom = this.reconnector.isConnected && this.inFlight.length < (this.options.maxInFlight ?? 1);
    return hasRoom && (this.wakeAtMonoMs === 0 || this.tracker.hasDue);
  }

  private readonly flush = (): void => {
    const { maxPerRequest = 500, maxEnqueues = 100 } = this.options;
    while (this.canSend) this.send(this.tracker.take(maxPerRequest, maxEnqueues));
    this.isScheduled = false;
  };

  private send(request: ClaimRequest<Data>): void {
    this.cancelWake();
    this.inFlight.push(request);
    this.claimsTried = this.tracker.count;
    this.silence.start();
    const fail = (error: unknown): void => void (this.inFlight.includes(request) && this.fail(toError(error)));
    try {
      const reply = this.driver.send(request);
      if (isThenable(reply)) reply.then((answer) => this.receive(answer, request), fail);
      else this.receive(reply, request);
    } catch (error) {
      fail(error);
    }
  }

  private receive(reply: Reply, request: ClaimRequest<Data>): void {
    if (!this.inFlight.includes(request)) return;
    try {
      this.driver.receive?.(reply, request);
    } catch (error) {
      this.fail(toError(error));
    }
    // The driver may have found a failure in the reply.
    const place = this.inFlight.indexOf(request);
    if (place < 0) return;
    this.inFlight.splice(place, 1);
    this.progress++;
    this.silence.answered();
    this.onTrial = this.onTrial === undefined ? this.inFlight.length : Math.max(0, this.onTrial - 1);
    if (this.onTrial === 0) this.reconnector.answered();
    this.tracker.answered(request);
    if (this.canSend) this.schedule();
  }

  private abandonRequests(): void {
    this.progress++;
    this.silence.stop();
    this.cancelWake();
    for (const request of this.inFlight.splice(0)) this.tracker.unanswered(request);
    this.onTrial = undefined;
  }

  private cancelWake(): void {
    if (this.wakeTimer) this.clock.clearTimeout(this.wakeTimer);
    this.wakeTimer = undefined;
    this.wakeAtMonoMs = Infinity;
  }
}

/** `instanceof Promise` is false for a promise from another realm, as under Jest. */
function isThenable<T>(value: T | Promise<T>): value is Promise<T> {
  return typeof (value as Partial<Promise<T>> | undefined)?.then === 'function';
}

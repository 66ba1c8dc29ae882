import type { Clock, Timer } from '../clock.js';

/**
 * Repeats a step, such as renewing claims, for as long as the step says that there is work. A busy process thus has one
 * timer for all of its claims, and an idle one has none. It never keeps the process alive.
 */
export class Ticker {
  private timer: Timer | undefined;

  constructor(
    private readonly clock: Clock,
    /** With `Infinity` it never runs. */
    private readonly everyMs: number,
    /** Gives whether to go on. */
    private readonly step: () => boolean,
  ) {}

  get isRunning(): boolean {
    return this.timer !== undefined;
  }

  /** Does nothing while it is running, so call it whenever work arrives. */
  start(): void {
    if (this.timer || this.everyMs === Infinity) return;
    this.timer = this.clock.setTimeout(() => this.tick(), this.everyMs).unref();
  }

  stop(): void {
    this.clock.clearTimeout(this.timer);
    this.timer = undefined;
  }

  private tick(): void {
    this.timer = undefined;
    // Before the step, so that a `stop` inside it holds.
    this.start();
    if (!this.step()) this.stop();
  }
}

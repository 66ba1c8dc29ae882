import type { Clock } from '../clock.js';
import { Ticker } from './ticker.js';

/** With a limit below this, a busy machine would be taken for a silent store. */
export const SHORTEST_SILENCE_MS = 500;

const LOOKS_PER_LIMIT = 4;

/** How many times the limit a server gets at most, after it was taken for silent several times in a row. */
const MOST_PATIENCE = 4;

/**
 * Notices a server that owes an answer and sends nothing. It counts looks and not time: sockets are read between two
 * looks, so a stall of this process is never blamed on the server. It also needs no timer per request.
 */
export class SilenceWatch {
  private readonly ticker: Ticker;
  private lastProgress: number | undefined;
  private looks = 0;
  private silences = 0;

  constructor(
    clock: Clock,
    private readonly limitMs: number,
    /** A count that changes whenever the server sends something, such as bytes read. `undefined` if it owes nothing. */
    private readonly progress: () => number | undefined,
    private readonly onSilence: (cause: Error) => void,
  ) {
    this.ticker = new Ticker(clock, limitMs / LOOKS_PER_LIMIT, () => this.look());
  }

  /** Call it with each request. The watch stops by itself when nothing is owed. */
  start(): void {
    // Otherwise the first look would only learn the count, and add a quarter to the limit.
    if (!this.ticker.isRunning) [this.looks, this.lastProgress] = [0, this.progress()];
    this.ticker.start();
  }

  /** The server has answered a request, so it gets the plain limit again. */
  answered(): void {
    this.silences = 0;
  }

  stop(): void {
    this.ticker.stop();
  }

  private look(): boolean {
    const progress = this.progress();
    this.looks = progress === this.lastProgress ? this.looks + 1 : 0;
    this.lastProgress = progress;
    if (progress === undefined) return false;
    // A server that seems silent again and again may only be slow, and each reconnect adds to its load.
    const patience = Math.min(Math.max(this.silences, 1), MOST_PATIENCE);
    if (this.looks < LOOKS_PER_LIMIT * patience) return true;
    this.silences++;
    this.stop();
    this.onSilence(new Error(`it did not answer for ${Math.round(this.limitMs * patience)} ms`));
    // The listener may have started the watch again.
    return true;
  }
}

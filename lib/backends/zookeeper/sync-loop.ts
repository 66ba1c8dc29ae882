import type { Timer } from '../../store/clock.js';
import type { ZooKeeperClaim } from './claim.js';
import type { HolderWatch } from './holder-watch.js';
import { toError } from '../../common/errors.js';
import type { ServerConnection } from './connection.js';
import { isPermanent } from './error.js';
import type { NodeBudget } from './node-budget.js';
import type { OwnNodes } from './own-nodes.js';
import type { Containers } from './parents.js';
import type { QuietPeriod } from './quiet-period.js';
import type { Session } from './session.js';
import type { RetryPolicy } from './settings.js';

/** What the queues of one store share. */
export interface StoreParts {
  readonly session: Session;
  readonly budget: NodeBudget;
  readonly nodes: OwnNodes;
  readonly containers: Containers;
  readonly holders: HolderWatch;
  readonly quiet: QuietPeriod;
  readonly retry: RetryPolicy;
}

const LONGEST_PAUSE_MS = 60_000;

/**
 * Runs a step that brings one queue up to date, whenever it is woken and there is a connection. Steps never overlap,
 * so any number of events during one cost a single further step.
 */
export class SyncLoop {
  private isDue = false;
  private isRunning = false;
  private pause: Timer | undefined;

  constructor(
    private readonly parts: StoreParts,
    private readonly step: (connection: ServerConnection) => Promise<void>,
    private readonly onError: (error: Error) => void,
  ) {}

  /** While this is set, the step must not make a node. */
  get isBackingOff(): boolean {
    return this.pause !== undefined;
  }

  wake(): void {
    this.isDue = true;
    if (!this.isRunning) void this.run();
  }

  /** Counts a failed request against those whom it was for. Fails those who are out of retries, and pauses for the rest. */
  backOff(error: Error, affected: readonly ZooKeeperClaim[]): void {
    const { baseDelayMs, maxRetries } = this.parts.retry;
    let mostFailures = 0;
    for (const each of affected) {
      if (++each.failures > maxRetries || isPermanent(error)) each.fail(error);
      else mostFailures = Math.max(mostFailures, each.failures);
    }
    if (mostFailures === 0) return this.wake();
    const delayMs = Math.min(
      baseDelayMs * 2 ** Math.min(mostFailures - 1, 30),
      Math.max(baseDelayMs, LONGEST_PAUSE_MS),
    );
    this.stop();
    const { clock } = this.parts.session;
    this.pause = clock
      .setTimeout(
        () => {
          this.pause = undefined;
          this.wake();
        },
        // Spread out, since a failed server fails all of its clients at the same moment.
        delayMs + clock.random() * Math.min(delayMs / 4, 1000),
      )
      .unref();
  }

  /** Ends a pause. */
  stop(): void {
    this.parts.session.clock.clearTimeout(this.pause);
    this.pause = undefined;
  }

  private async run(): Promise<void> {
    const { session, nodes } = this.parts;
    this.isRunning = true;
    while (this.isDue && session.connection) {
      if (nodes.clearing) {
        await nodes.clearing;
        continue;
      }
      this.isDue = false;
      try {
        await this.step(session.connection);
      } catch (error) {
        this.onError(toError(error));
      }
    }
    this.isRunning = false;
  }
}

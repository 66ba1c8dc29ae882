import { availableParallelism } from 'node:os';
import { Throttle } from '../../lib/store/client/throttle.js';
import { launch } from './launch.js';
import type { RunOptions, RunResult } from './run.js';
import type { Step } from './schedule.js';

/** Waits for a turn, and gives the way to end it. `ends` gets a promise of that end at once. */
function turnAt(throttle: Throttle, ends: Promise<void>[] = []): Promise<() => void> {
  return new Promise((resolve) => ends.push(throttle.run(() => new Promise((end) => resolve(end)))));
}

/** Launches runs that share a machine, so that the start of one does not pass for a slow recovery in another. */
export class Launcher {
  /** Starting takes all the CPU that it can get. So few runs start at once, and those that have wait for the others. */
  private readonly starting = new Throttle(2 * availableParallelism());
  /** A worker's first calls cost many times what later ones do, so few runs begin to work at once. */
  private readonly warming = new Throttle(availableParallelism());
  private readonly starts: Promise<void>[] = [];

  async launch(prepare: () => Promise<RunOptions>, onStep?: (step: Step) => void): Promise<RunResult> {
    const started = await turnAt(this.starting, this.starts);
    let warmedUp = () => {};
    const onReady = async () => {
      started();
      await Promise.all(this.starts);
      warmedUp = await turnAt(this.warming);
    };
    try {
      return await launch(await prepare(), { onReady, onStep: (step) => (warmedUp(), onStep?.(step)) });
    } finally {
      started();
      warmedUp();
    }
  }
}

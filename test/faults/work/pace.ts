// Many workers must fit on a small machine. So they take locks seldom, except when a fault is about to strike or has ended.
import { setTimeout as sleep } from 'node:timers/promises';
import { isWorking, job, leases, random, toldToRest } from './process.js';

/** `hurry` ends the loop's pause, or its next one if it is in a step. */
const loops: { key: string; hurry: AbortController }[] = [];

/** Hurries the loops on `keys`, and one other, each at some moment within `withinMs`. */
export function hurry(keys: readonly string[] | 'all', withinMs = 0): void {
  const other = random.pick(loops);
  for (const loop of loops) {
    if (keys !== 'all' && !keys.includes(loop.key) && loop !== other) continue;
    setTimeout(() => loop.hurry.abort(), random.between(0.1, 1) * withinMs);
  }
}

/** Repeats `step` until the process is told to rest. A step tells whether all of its calls succeeded. */
export async function repeat(key: string, step: () => Promise<boolean>): Promise<void> {
  const loop = { key, hurry: new AbortController() };
  loops.push(loop);
  void toldToRest.then(() => loop.hurry.abort());
  while (isWorking()) {
    loop.hurry = new AbortController();
    // A long pause after a failure would count as a slow recovery.
    const pauseMs = leases((await step()) ? random.between(0.8, 1.6) * (job.pauses ?? 1) : random.between(0.1, 0.2));
    await sleep(pauseMs, undefined, { signal: loop.hurry.signal }).catch(() => {});
  }
}

import type { Lock } from '../../../lib/core/types/lock.js';
import { LockDeadlockError } from '../../../lib/common/errors.js';
import type { EntryOf, RecipeName } from '../history.js';
import type { Worker } from '../worker.js';

/** One step of each kind of work. */
export type Workloads = Record<string, (worker: Worker) => Promise<unknown>>;

export const failureOf = (error: any) => ({
  code: error instanceof LockDeadlockError ? 'DEADLOCK' : String(error?.code),
  message: String(error?.message),
});

/** Some waits end just as the grant is on its way, some in the middle of a fault, and some outlast it. */
export function someWait({ world, stage }: Worker): number {
  const { leaseMs } = stage.setup;
  return Math.round(world.random.pick([0, world.random.between(1, 60), leaseMs / 2, 2 * leaseMs, 3 * leaseMs]));
}

/** Most holders are quick. Some need renewals. */
export function someStay(worker: Worker): number {
  return worker.random() * worker.stage.setup.leaseMs * worker.world.random.pick([0.001, 0.01, 0.01, 0.05, 0.2, 1.5]);
}

/** Callers that start together, or nearly, share a batch. */
export function burst(worker: Worker, one: () => Promise<void>): Promise<unknown> {
  const length = worker.world.random.pick([1, 1, 2, 4]);
  const pauseMs = () => worker.random() * worker.world.random.pick([0, 15, 300]);
  return Promise.all(Array.from({ length }, () => worker.sleep(pauseMs()).then(one)));
}

/** Records a hold that a recipe has taken, so that the checks of locks judge it too. */
export async function lead(worker: Worker, lock: Lock): Promise<void> {
  const call = worker.nextCall();
  worker.world.record({ type: 'asked', call, worker: worker.name, keys: [lock.key], mode: 'exclusive' });
  try {
    await worker.stay(call, lock, someStay(worker));
  } finally {
    worker.world.record({ type: 'ended', call });
  }
}

/** Records one call of a recipe, and what became of it. */
export async function use(
  worker: Worker,
  recipe: RecipeName,
  key: string,
  run: (call: string) => Promise<string | void>,
  details: Pick<EntryOf<'began'>, 'cost' | 'token'> = {},
): Promise<void> {
  const { world } = worker;
  const call = worker.nextCall();
  world.record({ type: 'began', call, worker: worker.name, recipe, key, ...details });
  try {
    world.record({ type: 'returned', call, value: (await run(call)) ?? undefined });
  } catch (error) {
    world.record({ type: 'returned', call, ...failureOf(error) });
  }
}

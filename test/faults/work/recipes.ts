// The workers meet in rounds, which they count on the machine's monotonic clock. Each round is for one recipe.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Lock } from 'nestjs-distributed-lock';
import { RecipeLocker } from '../../../lib/recipes/recipe-locker.js';
import { targetOf } from '../../../lib/recipes/shared/target.js';
import { runTick } from '../../../lib/recipes/ticks/once-per-tick.js';
import type { CronTick } from '../../../lib/recipes/ticks/tick-log.js';
import { RATE } from '../checks/recipes/rate-limit.js';
import { LATCH_COUNT, PARTIES } from '../checks/recipes/shared-rules.js';
import { monoMs } from '../history.js';
import { ask, whileHolding } from './holder.js';
import { chance, inBackground, isWorking, job, journal, leases, pause, random, someWait, together } from './process.js';
import { reserveAndResume } from './reservations.js';
import { use } from './use.js';

export class Locks extends RecipeLocker {
  /** What `@OncePerTick` does when its timer fires. */
  tick(key: string, tick: CronTick, work: (lock: Lock) => unknown): Promise<unknown> {
    return runTick(this.startCall(targetOf('tick', key), { wait: leases(3) }), tick, work, { repeatIfLost: false });
  }
}

/** Each recipe has one round in this time. */
const CYCLE_MS = leases(2 * (job.pauses ?? 1));

/** The cycle after the last fault. It has keys of its own and no short waits, so each recipe must succeed in it. */
const LAST = 0;

const waitForOthers = () => (isWorking() ? leases(random.pick([0.02, 0.25, 0.5, 1])) : leases(3));

/** Records the hold that a recipe takes as a call, so that the checks of locks judge it too. */
async function recordHold<T>(key: string, run: (stay: (lock: Lock) => Promise<void>) => Promise<T>): Promise<T> {
  const call = ask({ keys: [`\0recipe\0${key}`], mode: 'exclusive' });
  const stayMs = isWorking() ? leases(random.pick([0.01, 0.1, 0.4])) : 0;
  try {
    return await run((lock) => whileHolding({ call, lock }, () => sleep(stayMs)));
  } finally {
    journal.record({ type: 'ended', call });
  }
}

async function once(locks: Locks, key: string): Promise<void> {
  await use({ recipe: 'once', key }, (call) =>
    recordHold(`once:${key}`, (stay) => {
      const work = async (lock: Lock) => {
        const before = monoMs();
        lock.assertHeld();
        journal.record({ type: 'worked', call, before });
        await stay(lock);
        return call;
      };
      return locks.once(key, work, { wait: someWait() });
    }),
  );
}

async function tick(locks: Locks, name: string, cycle: number): Promise<void> {
  const dueAt = cycle * CYCLE_MS;
  await use({ recipe: 'tick', key: `tick${cycle}`, dueAt }, async (call) => {
    await recordHold(`tick:${name}`, (stay) =>
      locks.tick(name, { atMs: dueAt, nextAtMs: dueAt + CYCLE_MS }, (lock) => {
        journal.record({ type: 'worked', call });
        return stay(lock);
      }),
    );
  });
}

/** Only a call that does not wait shows closely when it was granted, so most do not. */
async function rateLimit(locks: Locks, key: string): Promise<void> {
  const wait = isWorking() && chance(0.25) ? leases(1) : 0;
  await use({ recipe: 'rate-limit', key }, (call) =>
    locks.withRateLimit(key, { ...RATE, wait }, () => void journal.record({ type: 'worked', call })),
  );
}

/** A process has two ids, and so cannot open the latch alone. It may count one of them twice. */
async function latch(locks: Locks, key: string): Promise<void> {
  const gate = locks.latch(key, LATCH_COUNT, { wait: waitForOthers() });
  for (const part of isWorking() ? random.pick(['a', 'aa', 'ab']) : 'ab') {
    const id = `${job.name}/${part}`;
    await use({ recipe: 'latch count', key, id }, async () => String(await gate.countDown(id)));
  }
  await use({ recipe: 'latch wait', key }, () => gate.wait());
}

async function barrier(locks: Locks, key: string): Promise<void> {
  await together(isWorking() ? random.pick([1, 2]) : PARTIES, () =>
    use({ recipe: 'barrier', key }, () => locks.barrier(key, PARTIES, { wait: waitForOthers() })),
  );
}

/** A process whose clock is behind comes late. */
const maybeEarlier = (cycle: number) => (cycle !== LAST && chance(0.15) ? cycle - 1 : cycle);
const lasting = (key: string, cycle: number) => (cycle === LAST ? `last-${key}` : key);

/** A tick is due at the start of its cycle. */
const ROUNDS: ((locks: Locks, cycle: number) => Promise<unknown>)[] = [
  (locks, cycle) => tick(locks, lasting('job', cycle), maybeEarlier(cycle)),
  (locks, cycle) => once(locks, `work${maybeEarlier(cycle)}`),
  (locks, cycle) => together(random.pick([1, 2, 3]), () => rateLimit(locks, lasting('api', cycle))),
  (locks, cycle) => reserveAndResume(locks, lasting('seat', cycle)),
  (locks, cycle) => latch(locks, `latch${cycle}`),
  (locks, cycle) => barrier(locks, `barrier${cycle}`),
];

export async function useRecipes(locks: Locks): Promise<void> {
  const roundMs = CYCLE_MS / ROUNDS.length;
  for (;;) {
    const round = Math.floor(monoMs() / roundMs) + 1;
    await pause(round * roundMs - monoMs() + random.between(2, 30));
    if (!isWorking()) break;
    inBackground(ROUNDS[round % ROUNDS.length]!(locks, Math.floor(round / ROUNDS.length)));
  }
  await Promise.all(ROUNDS.map((round) => round(locks, LAST)));
}

import type { Lock } from '../../lib/core/types/lock.js';
import { RecipeLocker } from '../../lib/recipes/recipe-locker.js';
import type { Reservation } from '../../lib/recipes/reservation.js';
import { targetOf } from '../../lib/recipes/shared/target.js';
import { awaitInterval, runTick } from '../../lib/recipes/ticks/once-per-tick.js';
import type { CronTick } from '../../lib/recipes/ticks/tick-log.js';
import { DriverStore } from '../../lib/store/client/driver-store.js';
import type { LockBackend } from '../../lib/store/contract.js';
import { SimulatedDriver } from './driver.js';
import type { Setup } from './history.js';
import { Link } from './network.js';
import type { Server } from './server.js';
import { Machine, type World } from './world.js';

/** What the processes of a run share. */
export interface Stage {
  world: World;
  server: Server;
  setup: Setup;
  /** Those who are inside a lock. */
  inside: Set<{ worker: Worker; call: string; lock: Lock }>;
  /** The reservations that were made, for any process to resume. */
  tickets: Pick<Reservation, 'ticket' | 'token'>[];
  isWorking: boolean;
}

/** Whoever is inside one of these keys looks at its lock at once, so that even the shortest overlap shows. */
export function questionHolders({ world, inside }: Stage, keys: readonly string[]): void {
  for (const stay of inside) {
    const { worker, call, lock } = stay;
    if (worker.isDead) inside.delete(stay);
    else if (lock.keys.some((key) => keys.includes(key))) {
      // One that is awake must have been told by its signal, without having to ask.
      const isAwake = !worker.backlog;
      world.after(0.001, () => inside.has(stay) && worker.look(call, lock, isAwake), worker);
    }
  }
}

class Locks extends RecipeLocker {
  /** What Nest's shutdown hooks do. Calls are still served, and the store is closed whenever it is idle. */
  drain(): Promise<void> {
    return this.shutdown.finish();
  }

  /** What `@OncePerTick` does when its timer fires, for a tick of `@Cron` or the milliseconds of `@Interval`. */
  async tick(key: string, when: CronTick | number, wait: number, work: (lock: Lock) => unknown): Promise<unknown> {
    const start = () => this.startCall(targetOf('tick', key), { wait });
    const tick = typeof when === 'number' ? await awaitInterval(start(), when) : when;
    return await runTick(start(), tick, work, { repeatIfLost: false });
  }
}

/** One process: the real library, on a clock and a link of its own. */
export class Worker extends Machine {
  readonly link: Link;
  /** That of the store that was opened last. */
  driver!: SimulatedDriver;
  readonly locks: Locks;
  isClosing = false;
  isDraining = false;
  /** How many of its loops have not ended. */
  loops = 0;
  private calls = 0;

  constructor(
    readonly stage: Stage,
    pid: number,
  ) {
    super(stage.world, pid);
    const { leaseMs, batchWindowMs, latencyMs, maxInFlight } = stage.setup;
    this.link = new Link(this, latencyMs * stage.world.random.pick([1, 1, 0.1]));
    const backend: LockBackend = {
      type: 'simulated',
      open: (context) => {
        this.driver = new SimulatedDriver(stage.server, this.link, leaseMs);
        return new DriverStore(context, this.driver, { maxInFlight });
      },
    };
    const options = { backend, lease: leaseMs, batchWindow: batchWindowMs, shutdownTimeout: leaseMs / 2 };
    this.locks = new Locks(options, { log() {}, warn() {} }, this);
  }

  get isWorking(): boolean {
    return this.stage.isWorking && !this.isClosing;
  }

  nextCall(): string {
    return `${this.name}.${++this.calls}`;
  }

  /** Repeats `step`, with pauses of up to `pauseMs`, for as long as the process has work. */
  repeat(pauseMs: number, step: () => Promise<unknown>): void {
    const loop = async () => {
      for (await this.sleep(this.random() * pauseMs); this.isWorking; await this.sleep(this.random() * pauseMs)) {
        await step();
      }
    };
    this.loops++;
    loop().then(
      () => this.loops--,
      (error) => this.world.record({ type: 'crashed', worker: this.name, output: String(error) }),
    );
  }

  /** Stays inside `lock` for `ms`, as a careless user would: it notes what `assertHeld()` says, and goes on. */
  async stay(call: string, lock: Lock, ms: number, inner?: () => Promise<unknown>): Promise<void> {
    const { world, inside } = this.stage;
    const tokens = Object.fromEntries(lock.keys.map((key) => [key, String(lock.tokenFor(key))]));
    const before = world.now;
    lock.assertHeld();
    world.record({ type: 'entered', call, before, tokens, leftMs: this.stage.server.leftMs(lock.token / 64n) });
    questionHolders(this.stage, lock.keys);
    const stay = { worker: this, call, lock };
    inside.add(stay);
    await this.sleep(ms);
    await inner?.();
    inside.delete(stay);
    this.look(call, lock);
  }

  /** Notes it if the holder believes that it has its lock. */
  look(call: string, lock: Lock, bySignal = false): void {
    try {
      if (bySignal && !lock.signal.aborted) return this.world.record({ type: 'held', call, before: this.world.now });
      lock.assertHeld();
    } catch {
      return;
    }
    this.world.record({ type: 'held', call, before: this.world.now });
  }
}

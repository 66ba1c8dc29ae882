import { check } from './checker.js';
import { replaceGlobals } from './globals.js';
import type { Entry, Finding, Setup } from './history.js';
import type { Trouble } from './network.js';
import { FastRandom } from './random.js';
import { Server } from './server.js';
import { questionHolders, type Stage, Worker } from './worker.js';
import { WORKLOADS } from './workloads/index.js';
import { World } from './world.js';

export const FAULT_KINDS = [
  ...['cut', 'silent', 'lost replies', 'slow', 'duplicates', 'freeze', 'kill', 'shutdown', 'drain', 'eviction'],
  ...['restart', 'forget', 'forget and pause'],
];

/** For how many leases faults strike. */
const STORM_LEASES = 8;

export interface Outcome {
  setup: Setup;
  history: Entry[];
  violations: Finding[];
  excused: Finding[];
}

/** The processes of one run, and the faults that strike them. */
class Story {
  private readonly workers: Worker[] = [];
  private readonly workloads: string[];
  private started = 0;
  private storeDownUntil = 0;

  constructor(
    private readonly stage: Stage,
    only: string | undefined,
  ) {
    const { random } = stage.world;
    const names = Object.keys(WORKLOADS);
    this.workloads = Array.from({ length: random.pick([1, 2, 3]) }, () => only ?? random.pick(names));
  }

  async tell(): Promise<void> {
    const { world, server, setup } = this.stage;
    const { random } = world;
    for (let left = random.pick([2, 3, 4]); left > 0; left--) this.start();
    // Few kinds at a time reach states that all kinds together would keep breaking up.
    const kinds = Array.from({ length: random.pick([1, 2, 4, 12]) }, () => random.pick([...FAULT_KINDS, 'freeze']));
    const gapMs = setup.leaseMs * random.pick([0.05, 0.2, 1, 4]);
    await world.sleep(setup.leaseMs / 2);
    while (world.now < STORM_LEASES * setup.leaseMs) {
      this.aim(random.pick(kinds), gapMs);
      await world.sleep(random.between(0, gapMs));
    }
    await world.sleep(2 * setup.leaseMs);
    this.stage.isWorking = false;
    for (let left = 30; left > 0 && this.workers.some(({ loops }) => loops > 0); left--)
      await world.sleep(setup.leaseMs);
    // The processes still run, so they would go on renewing a claim that they had failed to release.
    await world.sleep(3 * setup.leaseMs);
    for (const name of server.queues.keys()) world.record({ type: 'leftover', what: `a claim on ${name}` });
    for (const worker of [...this.workers]) this.shutDown(worker);
    await world.sleep(3 * setup.leaseMs);
    for (const { name } of this.workers) world.record({ type: 'leftover', what: `${name}, which did not close,` });
  }

  private start(): void {
    const { world, setup } = this.stage;
    const worker = new Worker(this.stage, ++this.started);
    if (this.storeDownUntil > world.now) worker.link.suffer('cut', this.storeDownUntil - world.now);
    this.workers.push(worker);
    for (const name of this.workloads) worker.repeat(setup.leaseMs, () => WORKLOADS[name]!(worker));
  }

  private end(worker: Worker): void {
    worker.isDead = true;
    this.workers.splice(this.workers.indexOf(worker), 1);
    this.stage.world.record({ type: 'killed', worker: worker.name });
  }

  private shutDown(worker: Worker): void {
    const { world, isWorking } = this.stage;
    const close = async () => {
      await worker.locks.close();
      if (!isWorking && worker.loops + worker.timers.size + worker.driver.watches.size > 0) {
        world.record({ type: 'leftover', what: `a call, timer or watch of ${worker.name}` });
      }
      // Work that outlasts close() goes on for a while.
      await worker.sleep(this.stage.setup.leaseMs);
      this.end(worker);
    };
    if (worker.isClosing) return;
    worker.isClosing = true;
    world.after(0, () => void close(), worker);
  }

  /** Half of the faults are aimed at a holder, and half wait until their victim has a request on its way. */
  private aim(kind: string, gapMs: number): void {
    const { world, setup, inside } = this.stage;
    const { random } = world;
    const running = this.workers.filter(({ isClosing }) => !isClosing);
    const holders = [...inside].map(({ worker }) => worker).filter((worker) => running.includes(worker));
    const worker = random.pick(holders.length > 0 && random.between(0, 1) < 0.5 ? holders : running);
    const strike = () => {
      if (!worker.isDead && !worker.isClosing && this.stage.isWorking) this.strike(kind, worker, gapMs);
    };
    if (random.between(0, 1) < 0.5) strike();
    else worker.link.onRequest.push(() => world.after(random.between(0, setup.latencyMs), strike));
  }

  private strike(kind: string, worker: Worker, gapMs: number): void {
    const { world, server, setup, inside } = this.stage;
    const { random } = world;
    // Some end just short of a third of a lease, which is the longest outage that must lose nothing.
    const leases = random.pick([
      ...[0.05, 0.33, 1, 1.5].map((most) => random.between(0, most)),
      random.between(0.3, 0.333),
    ]);
    const longMs = leases * setup.leaseMs;
    // When faults come fast, most are short, or nothing would ever get done.
    const ms = random.between(0, 1) < 0.1 ? longMs : Math.min(longMs, 2 * gapMs);
    const record = (victim: string, lastsMs = ms) => world.record({ type: 'fault', kind, victim, ms: lastsMs });
    if (kind === 'freeze') {
      if (worker.backlog) return;
      // Only a freeze of about a lease tests what a process still believes when it wakes.
      const frozenMs = random.between(0, 1) < 0.25 ? random.between(0.7, 1.3) * setup.leaseMs : ms;
      record(worker.name, frozenMs);
      worker.freeze(frozenMs);
    } else if (kind === 'kill' || kind === 'shutdown') {
      record(worker.name, 1e9);
      if (kind === 'kill') this.end(worker);
      else this.shutDown(worker);
      this.start();
    } else if (kind === 'drain') {
      if (worker.isDraining) return;
      worker.isDraining = true;
      record(worker.name, 0);
      world.after(0, () => void worker.locks.drain(), worker);
    } else if (kind === 'eviction') {
      const lock = inside.size > 0 ? random.pick([...inside]).lock : undefined;
      if (!lock) return;
      record('store', 0);
      server.evict({ key: lock.key, kind: lock.mode === 'semaphore' ? 'semaphore' : 'lock' });
    } else if (kind === 'restart' || kind.startsWith('forget')) {
      record('store', kind === 'forget and pause' ? Math.max(ms, setup.leaseMs) : ms);
      this.storeDownUntil = Math.max(this.storeDownUntil, world.now + ms);
      for (const { link } of this.workers) link.suffer('cut', ms);
      if (kind !== 'restart') server.forget(kind === 'forget and pause');
    } else {
      // The last message that a slow link delays arrives that much later.
      record(worker.name, kind === 'slow' ? 2 * ms : ms);
      worker.link.suffer(kind as Trouble, ms);
    }
  }
}

/** Runs and judges the history of one seed. Runs must not overlap, as each replaces Node's globals. */
export async function simulate(seed: number, only?: string): Promise<Outcome> {
  const random = new FastRandom(`simulation/${seed}`);
  const world = new World(random);
  const setup: Setup = {
    leaseMs: random.pick([4000, 10_000]),
    batchWindowMs: random.pick([0, 10, 10, 200]),
    latencyMs: random.pick([0.5, 5, 20]),
    maxInFlight: random.pick([1, 4]),
  };
  const inside: Stage['inside'] = new Set();
  const server = new Server(world, setup.leaseMs, (key) => questionHolders(stage, [key]));
  const stage: Stage = { world, setup, server, inside, tickets: [], isWorking: true };
  const onRejection = (error: unknown) => world.record({ type: 'crashed', worker: 'a process', output: String(error) });
  process.on('unhandledRejection', onRejection);
  const restoreGlobals = replaceGlobals(world);
  await world.run(() => new Story(stage, only).tell()).catch(onRejection);
  restoreGlobals();
  // Node reports unhandled rejections only now.
  await new Promise(setImmediate);
  process.off('unhandledRejection', onRejection);
  const findings = check(world.history, setup);
  const [violations, excused] = [findings.filter(({ excuse }) => !excuse), findings.filter(({ excuse }) => excuse)];
  return { setup, history: world.history, violations, excused };
}

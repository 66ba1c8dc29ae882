import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '../support/index.js';
import { callsOf } from './checks/calls.js';
import { recoveryOf, unmetKeys } from './checks/progress.js';
import type { Crew, Worker } from './crew.js';
import { entriesOf, type Entry, type HistoryReader, type Journal, monoMs } from './history.js';
import type { Step, StoreFault } from './schedule.js';
import { openLocker, type RunningTarget } from './targets/target.js';
import type { Aim } from './worker.js';
import { COUNTERS, GOALS, POINTS } from './workload.js';

export interface Stage {
  target: RunningTarget;
  crew: Crew;
  journal: Journal;
  reader: HistoryReader;
  historyDir: string;
  leaseMs: number;
}

/** Far past the two leases that the checker allows, so that it can say how long recovery did take. */
const PATIENCE_LEASES = 10;

/** Records that nothing stands in the way of these workers, and waits for them to get on with their work. */
export async function awaitProgress({ journal, reader, leaseMs }: Stage, step: number, workers: Worker[]) {
  const clear = journal.record({ type: 'clear', step, workers: workers.map(({ name }) => name) });
  // Each must get some lock, and one is enough for all kinds of lock.
  const busiest = workers[step % workers.length]!;
  for (const worker of workers) worker.order({ hurry: worker === busiest ? 'all' : [] });
  // Far enough back to include the calls that were already waiting.
  const start = reader.entries.findLastIndex(({ at }) => at < clear.at - 5 * leaseMs) + 1;
  let hurriedAt = clear.at;
  const hasRecovered = () => {
    const calls = callsOf(reader.read(start));
    if (recoveryOf(clear, calls, GOALS).ms < Infinity) return true;
    // A call may succeed and meet no goal, as when its holder throws on purpose. Its pause must not count as recovery.
    if (monoMs() - hurriedAt < 0.4 * leaseMs) return false;
    hurriedAt = monoMs();
    busiest.order({ hurry: unmetKeys(clear, calls, GOALS) });
    return false;
  };
  await until(hasRecovered, { what: 'progress', timeoutMs: PATIENCE_LEASES * leaseMs, intervalMs: 150 });
}

/** Injects one fault, ends it, and waits until all is well again. */
export class Injection {
  private readonly victim: Worker;
  private readonly others: Worker[];
  private readonly gate: string;
  private struckAt = 0;
  /** How much of the history had been read when the fault was aimed. */
  private start = 0;

  constructor(
    private readonly stage: Stage,
    private readonly step: Step,
  ) {
    const { workers } = stage.crew;
    this.victim = workers[Math.floor(step.victim * workers.length)]!;
    this.others = workers.filter((worker) => worker !== this.victim);
    this.gate = join(stage.historyDir, `gate-${step.number}`);
  }

  async run(): Promise<void> {
    const { crew, target } = this.stage;
    const { kind, besides } = this.step;
    const kills = kind === 'kill -9' || kind === 'unseen restart' || besides === 'kill -9';
    const spare = kills ? await crew.prepare(kind === 'unseen restart' ? this.others[0] : this.victim) : undefined;
    await target.prepare?.(kind);
    try {
      await this.inject(spare);
    } finally {
      this.letGo();
      this.victim.child.resume();
      await Promise.all(crew.workers.flatMap(({ proxies }) => proxies.map((proxy) => proxy.heal())));
    }
    if (spare && !crew.workers.includes(spare)) crew.join(spare);
    await awaitProgress(this.stage, this.step.number, crew.workers);
  }

  private inject(spare: Worker | undefined): Promise<void> {
    const { kind } = this.step;
    switch (kind) {
      case 'kill -9':
        return this.kill();
      case 'freeze':
      case 'freeze before a write':
      case 'stall':
        return this.halt();
      case 'cut link':
      case 'silent link':
      case 'lost replies':
        return this.breakLink();
      case 'clock jump':
        return this.jumpClock();
      case 'eviction':
        return this.evict();
      case 'unseen restart':
        return this.restartUnseen(spare!);
      case 'slow store':
        return this.slowDown();
      case 'cut-off primary':
        return this.cutPrimaryOff();
      default:
        return this.breakStore(kind);
    }
  }

  private async kill(): Promise<void> {
    await this.strike(this.step.point === 'anywhere' ? undefined : 'block');
    await this.stage.crew.kill(this.victim);
    await this.othersGoOn();
  }

  private async halt(): Promise<void> {
    const { kind, point, leases } = this.step;
    const freezesAnywhere = kind !== 'stall' && point === 'anywhere';
    await this.strike(freezesAnywhere ? undefined : 'block');
    if (kind !== 'stall') this.victim.child.pause();
    if (leases > 1 && !(freezesAnywhere && this.stage.target.embedded)) await this.othersGoOn();
    await this.lastOut();
  }

  private async breakLink(): Promise<void> {
    const { kind, leases } = this.step;
    await this.strike('linger');
    for (const proxy of this.victim.proxies) {
      proxy[kind === 'cut link' ? 'cut' : kind === 'silent link' ? 'silence' : 'dropReplies']();
    }
    // While its requests arrive, the store has no reason to think the victim dead.
    if (leases > 1 && kind !== 'lost replies') await this.othersGoOn();
    await this.lastOut();
  }

  /** The clocks stay where they were put, so later faults meet workers that disagree about the time. */
  private async jumpClock(): Promise<void> {
    const { clockOffsetMs = 0 } = this.step;
    await this.strike('linger');
    this.victim.order({ clockOffsetMs });
    this.others[0]!.order({ clockOffsetMs: -clockOffsetMs });
    await this.lastOut();
  }

  private async evict(): Promise<void> {
    await using operator = await openLocker(this.stage.target.spec, this.stage.leaseMs);
    // After the step before, a shard of a Cluster that no worker has needed yet may still be in its quiet period.
    await until(() => operator.locks.ping().then(() => true), { timeoutMs: 4 * this.stage.leaseMs });
    await this.strike('linger');
    if (this.step.besides) for (const proxy of this.victim.proxies) proxy.silence();
    const from = monoMs();
    await operator.locks.forceRelease(COUNTERS[0]);
    this.stage.journal.record({ type: 'evicted', key: COUNTERS[0], from });
    await this.lastOut();
    await this.victimGoesOn();
  }

  /** The worst case for a store that forgets: nobody who knew it before can tell it, and a new process arrives. */
  private async restartUnseen(newcomer: Worker): Promise<void> {
    const { crew } = this.stage;
    await this.strike('linger');
    await crew.kill(this.others[0]!);
    for (const { proxies } of crew.workers) for (const proxy of proxies) proxy.silence();
    await this.hitStore('unseen restart', 0);
    crew.join(newcomer);
    await this.lastOut();
    await this.victimGoesOn();
  }

  /** The victim stays for half of the time, so that both a long hold and a hand-off meet the slow store. */
  private async slowDown(): Promise<void> {
    const downMs = this.step.leases * this.stage.leaseMs;
    await this.strike('linger');
    const slowness = this.hitStore('slow store', downMs);
    for (const worker of this.stage.crew.workers) worker.order({ hurry: 'all' });
    await Promise.all([slowness, sleep(downMs / 2).then(() => this.letGo())]);
  }

  /** The victim is on the old primary's side, and stays for as long as it believes in its lock. */
  private async cutPrimaryOff(): Promise<void> {
    await this.strike('linger');
    await this.hitStore('cut-off primary', 0);
    // It must not be granted anything there either.
    this.victim.order({ hurry: 'all' });
    await this.othersGoOn();
    await this.stage.target.mend?.();
  }

  private async breakStore(kind: StoreFault): Promise<void> {
    const { crew, leaseMs, target } = this.stage;
    const { besides, leases } = this.step;
    await this.strike(besides === 'freeze' || besides === 'kill -9' ? 'block' : 'linger');
    if (besides === 'silent link') for (const proxy of this.victim.proxies) proxy.silence();
    if (besides === 'freeze') this.victim.child.pause();
    if (besides === 'kill -9') await crew.kill(this.victim);
    await this.hitStore(kind, leases * leaseMs);
    // A holder that has come through stays a little, to show that nobody is let in beside it.
    const leaves = besides ? undefined : sleep(leaseMs / 5).then(() => this.letGo());
    await Promise.all([
      leaves,
      besides ? this.othersGoOn() : awaitProgress(this.stage, this.step.number, crew.workers),
    ]);
    await target.mend?.();
  }

  private hitStore(kind: StoreFault, downMs: number): Promise<void> {
    const { target, crew, journal, leaseMs } = this.stage;
    const struckAt = monoMs();
    return target.faults[kind]!({
      key: POINTS[this.step.point as keyof typeof POINTS],
      proxies: this.victim.proxies,
      allProxies: crew.workers.flatMap(({ proxies }) => proxies),
      answerMs: (this.step.answerLeases ?? 0) * leaseMs,
      stayDown: () => sleep(downMs),
      forgot: (from = struckAt) => void journal.record({ type: 'forgot', from }),
    });
  }

  /** Waits until the victim is at the step's point, if `how` says how to keep it there. */
  private async strike(how: Aim['how'] | undefined): Promise<void> {
    const { journal, reader, leaseMs } = this.stage;
    const { gate, victim, step } = this;
    if (how) {
      this.start = reader.entries.length;
      writeFileSync(gate, '');
      victim.order({ aim: { point: step.point, gate, how } });
      // So that the fault meets their calls too, and they queue behind the victim.
      for (const other of this.others) other.order({ hurry: step.point === 'anywhere' ? [] : [POINTS[step.point]] });
      await until(() => reader.read(this.start).some(({ type }) => type === 'aimed'), {
        what: `${victim.name} to be ${step.point}`,
        timeoutMs: PATIENCE_LEASES * leaseMs,
        intervalMs: 40,
      });
    }
    this.struckAt = journal.record({ type: 'fault', step: step.number, kind: step.kind, victim: victim.name }).at;
  }

  private letGo(): void {
    rmSync(this.gate, { force: true });
  }

  /** Lets the victim finish its work before it can hear the news, so that only its token can stop a write. */
  private async victimGoesOn(): Promise<void> {
    const { reader, leaseMs } = this.stage;
    const [aimed] = entriesOf(reader.read(this.start), 'aimed');
    const isOutcome = (entry: Entry) =>
      ['acknowledged', 'refused', 'ended'].includes(entry.type) && 'call' in entry && entry.call === aimed!.call;
    this.letGo();
    await until(() => reader.read(this.start).some(isOutcome), {
      what: `${aimed!.call} to end`,
      timeoutMs: PATIENCE_LEASES * leaseMs,
    });
  }

  private othersGoOn(): Promise<void> {
    return awaitProgress(this.stage, this.step.number, this.others);
  }

  private lastOut(): Promise<void> {
    return sleep(Math.max(0, this.struckAt + this.step.leases * this.stage.leaseMs - monoMs()));
  }
}

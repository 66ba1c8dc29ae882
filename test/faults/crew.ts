import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { type Child, type FaultProxy, ROOT, startChild, tempDir } from '../support/index.js';
import { bundleWorker, type Program } from './bundle.js';
import type { HistoryReader, Journal } from './history.js';
import type { RunningTarget } from './targets/target.js';
import { WORK_KINDS } from './work-kinds.js';
import type { Job, Order } from './worker.js';

/** A worker is mostly idle, and V8 would use that time for collections that cost more than its work. */
const NODE_ARGS = ['--no-memory-reducer'];

/** A worker process, with links to the store that no other shares. */
export interface Worker {
  name: string;
  /** It runs the released version, and not today's code. */
  isReleased: boolean;
  child: Child<string>;
  proxies: FaultProxy[];
  order(order: Order): void;
}

/** The worker processes of one run. */
export class Crew implements AsyncDisposable {
  readonly workers: Worker[] = [];
  private readonly all: Worker[] = [];
  private readonly dir = tempDir('workers');
  private readonly bundles: Partial<Record<Program, Promise<string>>> = {};

  constructor(
    private readonly target: RunningTarget,
    private readonly job: Omit<Job, 'name' | 'spec'> & { releasedDir?: string },
    private readonly journal: Journal,
    private readonly reader: HistoryReader,
    private readonly driver?: string,
  ) {
    const kinds = [...WORK_KINDS.current, ...(job.releasedDir ? WORK_KINDS.released : [])];
    if (!this.isControl) journal.record({ type: 'planned', kinds });
  }

  private get isControl(): boolean {
    return !this.job.fenced || this.driver !== undefined;
  }

  /**
   * A process that is loaded and has yet to meet the lock store, so that it can join in an instant. In a mixed run it has
   * the version of the worker that it `replaces`, or else every second one is the released version.
   */
  async prepare(replaces?: Worker): Promise<Worker> {
    const { spec, proxies } = await this.target.route();
    const name = `w${this.all.length + 1}`;
    const job: Job = { ...this.job, name, spec: this.driver ? { ...spec, driver: this.driver, options: spec } : spec };
    const { releasedDir } = this.job;
    const isReleased = replaces?.isReleased ?? (releasedDir !== undefined && this.all.length % 2 === 1);
    const program = isReleased ? 'released' : this.isControl ? 'control' : 'current';
    const drivers = [...new Set([job.spec.driver, spec.driver])];
    const file = await (this.bundles[program] ??= bundleWorker(this.dir.path, program, drivers, releasedDir));
    const env = { NODE_PATH: join(ROOT, 'node_modules') };
    const child = startChild<string>(file, { args: [JSON.stringify(job)], env, nodeArgs: NODE_ARGS });
    const worker = { name, isReleased, child, proxies, order: (order: Order) => child.send(order) };
    this.all.push(worker);
    await child.next((message) => message === 'ready', 90_000);
    return worker;
  }

  join(worker: Worker): void {
    this.workers.push(worker);
    worker.order('start');
  }

  async kill(worker: Worker): Promise<void> {
    if (!worker.child.running) return;
    this.workers.splice(this.workers.indexOf(worker), 1);
    await worker.child.kill();
    this.journal.record({ type: 'killed', worker: worker.name });
    this.reader.finish(worker.name);
    await Promise.all(worker.proxies.map((proxy) => proxy.stop()));
  }

  /** Lets the calls that have begun end. One that does not is for the checker to find. */
  async rest(): Promise<void> {
    for (const worker of this.workers) worker.order('rest');
    const rested = ({ child }: Worker) => child.next((message) => message === 'resting', 6 * this.job.leaseMs);
    await Promise.allSettled(this.workers.map(rested));
  }

  /** Has each worker shut down, and records those that had crashed or do not end by themselves. */
  async dismiss(): Promise<void> {
    for (const worker of this.workers) worker.order('exit');
    const timeUp = sleep(30_000, undefined, { ref: false });
    for (const { name, child } of this.workers) {
      const exit = await Promise.race([child.exited, timeUp]);
      if (exit?.code === 0) continue;
      this.journal.record({ type: 'crashed', worker: name, output: exit ? child.output : 'it is still running' });
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all(this.all.map(({ child }) => child.kill()));
    await Promise.all(this.all.flatMap(({ proxies }) => proxies.map((proxy) => proxy.stop())));
    this.dir.remove();
  }
}

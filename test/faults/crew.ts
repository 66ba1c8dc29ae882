import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { type Child, type FaultProxy, startChild } from '../support/index.js';
import type { HistoryReader, Journal } from './history.js';
import type { RunningTarget } from './targets/target.js';
import type { Job, Order } from './worker.js';

/** A worker process, with links to the store that no other shares. */
export interface Worker {
  name: string;
  child: Child<string>;
  proxies: FaultProxy[];
  order(order: Order): void;
}

/** The worker processes of one run. */
export class Crew implements AsyncDisposable {
  readonly workers: Worker[] = [];
  private readonly all: Worker[] = [];

  constructor(
    private readonly target: RunningTarget,
    private readonly job: Omit<Job, 'name' | 'spec'>,
    private readonly journal: Journal,
    private readonly reader: HistoryReader,
    private readonly driver?: string,
  ) {}

  /** A process that is loaded and has yet to meet the lock store, so that it can join in an instant. */
  async prepare(): Promise<Worker> {
    const { spec, proxies } = await this.target.route();
    const name = `w${this.all.length + 1}`;
    const job: Job = { ...this.job, name, spec: this.driver ? { ...spec, driver: this.driver, options: spec } : spec };
    const child = startChild<string>(join(__dirname, 'worker.ts'), { args: [JSON.stringify(job)] });
    const worker = { name, child, proxies, order: (order: Order) => child.send(order) };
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
  }
}

import type { Clock, Timer } from '../../lib/store/clock.js';
import type { Random } from '../faults/random.js';
import type { Entry, Fact } from './history.js';

/** What `Date.now()` and the store's clock show when a run begins. */
export const EPOCH_MS = 1_800_000_000_000;

/** The name of every process's host. */
export const HOST = 'simulated';

/** A timer fires up to this late. */
export const LATENESS_MS = 2;

/** A process's clock runs up to this much faster or slower than the store's. */
export const DRIFT = 0.05;

/** The longest true time that a process can take for `ms` by its clock, with a few timers in a row. */
export const stretched = (ms: number) => ms / (1 - DRIFT) + 5 * LATENESS_MS;

/** Orders the facts of one instant. */
const STEP_MS = 1e-6;

/** A run that needs more events than this is spinning. */
const MAX_EVENTS = 2_000_000;

class Event implements Timer {
  constructor(
    readonly at: number,
    readonly order: number,
    public run: (() => void) | undefined,
    readonly machine: Machine | undefined,
  ) {}

  ref(): this {
    return this;
  }

  unref(): this {
    return this;
  }
}

const isBefore = (a: Event, b: Event) => a.at < b.at || (a.at === b.at && a.order < b.order);

/** True time, the events to come, and the history. Nothing else decides what runs next. */
export class World {
  now = 0;
  events = 0;
  /** The process whose event is running. The promises that the event settles belong to it too. */
  current: Machine | undefined;
  readonly history: Entry[] = [];
  private readonly heap: Event[] = [];
  private scheduled = 0;

  constructor(readonly random: Random) {}

  record(fact: Fact): void {
    this.history.push(Object.assign(fact, { at: (this.now += STEP_MS) }));
  }

  /** An event of a `machine` waits while that is frozen, and is dropped if it has died. */
  after(ms: number, run: () => void, machine?: Machine): Event {
    const { heap } = this;
    const event = new Event(this.now + ms, this.scheduled++, run, machine);
    let at = heap.length;
    for (; at > 0 && isBefore(event, heap[(at - 1) >> 1]!); at = (at - 1) >> 1) heap[at] = heap[(at - 1) >> 1]!;
    return (heap[at] = event);
  }

  sleep(ms: number): Promise<void> {
    return new Promise((resolve) => this.after(ms, resolve));
  }

  /** Runs events until `story` ends. After each, all promises that can settle do, as in Node's event loop. */
  run(story: () => Promise<void>): Promise<void> {
    return new Promise((resolve, reject) => {
      let ended = false;
      // A tick that is queued from a microtask runs once no microtask is left.
      const settled = Promise.resolve();
      const queueStep = () => process.nextTick(step);
      const step = () => {
        if (ended) return resolve();
        if (this.events++ > MAX_EVENTS) return reject(new Error(`The run took over ${MAX_EVENTS} events.`));
        try {
          while (!this.runNext());
          void settled.then(queueStep);
        } catch (error) {
          reject(error);
        }
      };
      this.after(0, () => void story().then(() => (ended = true), reject));
      void settled.then(queueStep);
    });
  }

  private runNext(): boolean {
    const event = this.pop();
    const { run, machine } = event;
    if (!run || machine?.isDead) return false;
    this.now = Math.max(this.now, event.at);
    if (machine?.backlog) return !machine.backlog.push(event);
    this.current = machine;
    run();
    return true;
  }

  private pop(): Event {
    const { heap } = this;
    const [first, last] = [heap[0], heap.pop()];
    if (!first || !last) throw new Error('The run is stuck: no event is left.');
    if (first === last) return first;
    let at = 0;
    for (let child = 1; child < heap.length; at = child, child = 2 * at + 1) {
      if (child + 1 < heap.length && isBefore(heap[child + 1]!, heap[child]!)) child++;
      if (!isBefore(heap[child]!, last)) break;
      heap[at] = heap[child]!;
    }
    heap[at] = last;
    return first;
  }
}

/** Where one process runs. It is the `Clock` that the library gets. */
export class Machine implements Clock {
  readonly name: string;
  isDead = false;
  /** While it is frozen, the events that have come due. */
  backlog: Event[] | undefined;
  /** The timers that have neither fired nor been cleared. */
  readonly timers = new Set<Timer>();
  private readonly rate: number;
  private readonly offsetMs: number;

  constructor(
    readonly world: World,
    readonly pid: number,
  ) {
    this.name = `p${pid}`;
    this.rate = 1 + DRIFT * world.random.pick([-1, 0, 1, world.random.between(-1, 1)]);
    this.offsetMs = world.random.between(0, 1e6);
  }

  now(): number {
    return this.offsetMs + this.world.now * this.rate;
  }

  random(): number {
    return this.world.random.between(0, 1);
  }

  setTimeout(callback: () => void, ms: number): Timer {
    const delayMs = Math.max(1, ms) / this.rate + this.random() * LATENESS_MS;
    const timer: Timer = this.world.after(delayMs, () => (this.timers.delete(timer), callback()), this);
    this.timers.add(timer);
    return timer;
  }

  clearTimeout(timer: Timer | undefined): void {
    if (timer && this.timers.delete(timer)) (timer as Event).run = undefined;
  }

  setImmediate(callback: () => void): void {
    this.world.after(0.01, callback, this);
  }

  nextTick(callback: () => void): void {
    this.world.after(0, callback, this);
  }

  sleep(ms: number): Promise<void> {
    return new Promise((resolve) => this.world.after(ms, resolve, this));
  }

  /** On waking, either the timers or the sockets come first, as it depends on where the event loop stood. */
  freeze(ms: number): void {
    const backlog = (this.backlog = [] as Event[]);
    const timersFirst = this.random() < 0.5;
    this.world.after(ms, () => {
      this.backlog = undefined;
      const rank = (event: Event) => Number(this.timers.has(event) !== timersFirst);
      for (const event of backlog.sort((a, b) => rank(a) - rank(b))) this.world.after(0, () => event.run?.(), this);
    });
  }
}

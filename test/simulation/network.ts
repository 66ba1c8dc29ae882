import type { Machine } from './world.js';

export type Trouble = 'cut' | 'silent' | 'lost replies' | 'slow' | 'duplicates';

/** One process's way to the store. */
export class Link {
  /** Until when each trouble lasts, in true time. */
  private readonly until: Record<Trouble, number> = { cut: 0, silent: 0, 'lost replies': 0, slow: 0, duplicates: 0 };
  /** Each is called once, when the next request has left. */
  readonly onRequest: (() => void)[] = [];
  /** Two, while a process that has drained closes one store and opens the next. */
  readonly sockets = new Set<Socket>();
  private slowMs = 0;

  constructor(
    readonly machine: Machine,
    private readonly latencyMs: number,
  ) {}

  has(trouble: Trouble): boolean {
    return this.machine.world.now < this.until[trouble];
  }

  /** A slow link delays each message by up to the time that the trouble lasts. */
  suffer(trouble: Trouble, ms: number): void {
    this.until[trouble] = Math.max(this.until[trouble], this.machine.world.now + ms);
    if (trouble === 'slow') this.slowMs = ms * this.machine.random();
    if (trouble === 'cut') for (const socket of this.sockets) socket.reset();
  }

  delayMs(): number {
    return (this.latencyMs + (this.has('slow') ? this.slowMs : 0)) * (0.1 + 0.9 * this.machine.random());
  }

  open(onReset: (cause: Error) => void): Socket {
    const socket = new Socket(this, onReset);
    this.sockets.add(socket);
    if (this.has('cut')) socket.reset();
    return socket;
  }
}

/**
 * A connection. Like TCP, it keeps the order in each direction, and passes nothing after a message that it has lost.
 * A request that is on its way still arrives after the connection has closed, perhaps after those of the next one.
 */
export class Socket {
  private isOpen = true;
  private answers = 0;
  private readonly lastArrival = { out: 0, back: 0 };
  private readonly isBroken = { out: false, back: false };
  private readonly pending = new Set<(cause: Error) => void>();

  constructor(
    private readonly link: Link,
    private readonly onReset: (cause: Error) => void,
  ) {}

  /** How many answers have come, or `undefined` if none is owed. */
  get progress(): number | undefined {
    return this.pending.size > 0 ? this.answers : undefined;
  }

  /** Runs `serve` in the store. If the request is duplicated, the answer is that of the first run or of the last. */
  request<T>(serve: () => T, answersLast = false): Promise<T> {
    return new Promise((resolve, reject) => {
      if (!this.isOpen) return reject(new Error('the connection is closed'));
      this.pending.add(reject);
      for (const listener of this.link.onRequest.splice(0)) listener();
      const isDuplicated = this.link.has('duplicates') && this.link.machine.random() < 0.3;
      this.carry('out', () => {
        const first = serve();
        const last = isDuplicated ? serve() : first;
        this.push(() => (this.answers++, this.pending.delete(reject), resolve(answersLast ? last : first)));
      });
    });
  }

  push(receive: () => void): void {
    if (this.isOpen) this.carry('back', () => this.isOpen && receive());
  }

  reset(): void {
    this.isBroken.out = this.isBroken.back = true;
    const { machine } = this.link;
    const notice = () => this.isOpen && this.onReset(new Error('the connection was reset'));
    machine.world.after(this.link.delayMs(), notice, machine);
  }

  close(cause: Error): void {
    this.isOpen = false;
    this.link.sockets.delete(this);
    for (const reject of this.pending) reject(cause);
    this.pending.clear();
  }

  private carry(way: 'out' | 'back', arrive: () => unknown): void {
    const { link } = this;
    const { world } = link.machine;
    this.isBroken[way] ||= link.has('silent') || (way === 'back' && link.has('lost replies'));
    if (this.isBroken[way]) return;
    this.lastArrival[way] = Math.max(this.lastArrival[way] + 0.001, world.now + link.delayMs());
    world.after(this.lastArrival[way] - world.now, arrive, way === 'back' ? link.machine : undefined);
  }
}

interface Turn {
  readonly start: () => void;
  next?: Turn;
}

/** A linked list, since taking the first of 100,000 members of an array or a set, one by one, takes seconds. */
class Turns {
  private first: Turn | undefined;
  private last: Turn | undefined;

  add(turn: Turn): void {
    if (this.first && this.last) this.last.next = turn;
    else this.first = turn;
    this.last = turn;
  }

  take(): Turn | undefined {
    const { first } = this;
    this.first = first?.next;
    return first;
  }
}

/** Bounds how many requests are in flight. The others wait their turn, urgent ones first. */
export class Throttle {
  private running = 0;
  private readonly urgent = new Turns();
  private readonly ordinary = new Turns();

  constructor(private readonly limit: number) {}

  /** Starts `request` at once if there is room. Mark renewals and releases as urgent, so that no new work delays them. */
  async run<T>(request: () => Promise<T>, isUrgent = false): Promise<T> {
    if (this.running < this.limit) this.running++;
    else await new Promise<void>((start) => (isUrgent ? this.urgent : this.ordinary).add({ start }));
    try {
      return await request();
    } finally {
      const next = this.urgent.take() ?? this.ordinary.take();
      if (next) next.start();
      else this.running--;
    }
  }
}

import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { freePort, LOOPBACK } from '../system/ports.js';

export interface Address {
  host: string;
  port: number;
}

const DEFAULT_PORTS: Record<string, number> = {
  'redis:': 6379,
  'postgres:': 5432,
  'postgresql:': 5432,
  'mysql:': 3306,
};

/** The address in a URL, or the first one in ZooKeeper's `host:port,host:port/chroot`. */
export function addressOf(url: string): Address {
  const { hostname, port, protocol } = new URL(url.includes('://') ? url : `zk://${url.replace(/,[^/]*/, '').trim()}`);
  return { host: hostname, port: Number(port) || (DEFAULT_PORTS[protocol] ?? 2181) };
}

/** Starts a proxy on a free loopback port, in front of a URL, a ZooKeeper connect string or a loopback port. */
export async function startProxy(target: string | number): Promise<FaultProxy> {
  const proxy = new FaultProxy(typeof target === 'number' ? `${LOOPBACK}:${target}` : target, await freePort());
  await proxy.heal();
  return proxy;
}

/** One direction of one connection. `null` in the queue is the end of the stream. */
interface Flow {
  readonly to: Socket;
  readonly isReply: boolean;
  readonly queue: { chunk: Buffer | null; dueMonoMs: number }[];
  timer?: NodeJS.Timeout;
  /** Bytes were dropped, so nothing that follows would make sense. */
  torn?: boolean;
}

/** A TCP link that can fail. Faults apply to open and to new connections, until `heal`. */
export class FaultProxy implements AsyncDisposable {
  /** The target, with the proxy's address in place of its own. */
  readonly url: string;
  /** Connections accepted so far. */
  accepted = 0;
  /** Bytes that clients have sent so far, and that the server has, whether or not they were passed on. */
  readonly bytes = { requests: 0, replies: 0 };
  /** Sees each chunk from a client before it is passed on, so that a fault can start at a chosen request. */
  onRequest?: (chunk: Buffer) => void;
  /** The same for each chunk from the server. */
  onReply?: (chunk: Buffer) => void;

  private readonly server = createServer({ allowHalfOpen: true, noDelay: true }, (client) => this.accept(client));
  private readonly flows = new Set<Flow>();
  private fault?: 'silent' | 'dropping replies';
  private delayMs = 0;

  constructor(
    /** Where new connections go. */
    public target: string,
    readonly port: number,
  ) {
    this.url = target.replace(/^(\w+:\/\/(?:[^/]*@)?)?[^/?]*/, `$1${LOOPBACK}:${port}`);
  }

  /** Connections that the client has not closed. */
  get connections(): number {
    return [...this.flows].filter((flow) => flow.isReply && !flow.to.readableEnded).length;
  }

  /** Closes the open connections. New ones are accepted. */
  disconnect(): void {
    for (const flow of this.flows) flow.to.destroy();
  }

  /** Closes the open connections and refuses new ones. */
  cut(): void {
    if (this.server.listening) this.server.close();
    this.disconnect();
  }

  /** A black hole: nothing passes either way, not even a close. As in TCP, what was sent arrives after `heal`. */
  silence(): void {
    this.fault = 'silent';
  }

  /** Requests reach the server, and replies are lost. `heal` closes the connections that lost one. */
  dropReplies(): void {
    this.fault = 'dropping replies';
  }

  /** Holds everything for this long in each direction, in order. */
  delay(oneWayMs: number): void {
    this.delayMs = oneWayMs;
  }

  /** Ends every fault. */
  async heal(): Promise<void> {
    this.fault = undefined;
    this.delayMs = 0;
    for (const flow of this.flows) {
      if (flow.torn) flow.to.destroy();
      else this.drain(flow);
    }
    if (!this.server.listening) await once(this.server.listen(this.port, LOOPBACK), 'listening');
  }

  async stop(): Promise<void> {
    const closing = [...this.flows].map(({ to }) => new Promise((resolve) => to.once('close', resolve)));
    this.cut();
    await Promise.all(closing);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }

  private accept(client: Socket): void {
    this.accepted++;
    const upstream = connect({ ...addressOf(this.target), allowHalfOpen: true, noDelay: true });
    this.forward(client, { to: upstream, isReply: false, queue: [] });
    this.forward(upstream, { to: client, isReply: true, queue: [] });
  }

  private forward(from: Socket, flow: Flow): void {
    const enqueue = (chunk: Buffer | null): void => {
      flow.queue.push({ chunk, dueMonoMs: performance.now() + this.delayMs });
      this.drain(flow);
    };
    this.flows.add(flow);
    flow.to.once('close', () => {
      clearTimeout(flow.timer);
      this.flows.delete(flow);
    });
    from.on('data', (chunk) => {
      this.bytes[flow.isReply ? 'replies' : 'requests'] += chunk.length;
      (flow.isReply ? this.onReply : this.onRequest)?.(chunk);
      if (flow.isReply && this.fault === 'dropping replies') flow.torn = true;
      if (!flow.torn) enqueue(chunk);
    });
    // An error is followed by 'close', which passes it on.
    from.on('error', () => undefined);
    from.on('end', () => enqueue(null));
    from.on('close', () => enqueue(null));
  }

  private drain(flow: Flow): void {
    clearTimeout(flow.timer);
    while (this.fault !== 'silent' && !flow.to.destroyed && flow.queue[0]) {
      const { chunk, dueMonoMs } = flow.queue[0];
      const waitMs = dueMonoMs - performance.now();
      if (waitMs > 0) {
        flow.timer = setTimeout(() => this.drain(flow), waitMs);
        return;
      }
      flow.queue.shift();
      if (chunk) flow.to.write(chunk);
      else flow.to.end();
    }
  }
}

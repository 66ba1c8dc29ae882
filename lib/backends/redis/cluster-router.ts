import { inspect } from 'node:util';
import { Redis, type Cluster } from 'ioredis';
import { discoveryMs, isCluster, isRefusal, redact, type Template } from './clients.js';
import { Link, type LinkSettings } from './link.js';
import { closedError, SingleRouter, type Router } from './router.js';
import { SocketErrors } from './socket-errors.js';

const SLOTS = 16384;

/** The Cluster's own rule: CRC-16/XMODEM of the hash tag, or of the whole key if it has none. */
export function slotOf(key: string | Buffer): number {
  const bytes = Buffer.from(key).toString('latin1');
  const tag = /^[^{]*\{([^}]*)\}/.exec(bytes)?.[1];
  let crc = 0;
  for (const byte of Buffer.from(tag || bytes, 'latin1')) {
    crc ^= byte << 8;
    for (let bit = 0; bit < 8; bit++) crc = ((crc << 1) ^ (crc & 0x8000 ? 0x1021 : 0)) & 0xffff;
  }
  return crc % SLOTS;
}

function splitAddress(address: string): { host: string; port: number } {
  const colon = address.lastIndexOf(':');
  return { host: address.slice(0, colon), port: Number(address.slice(colon + 1)) };
}

/**
 * For a Cluster. ioredis only tells us which node has which slot. Its own routing resends and reorders commands, and
 * cannot keep a WAIT beside the write that it is about.
 */
class ClusterRouter implements Router {
  readonly sharded = true;
  private readonly links = new Map<string, Link>();
  /** Each slot's nodes, primary first. */
  private slots: Promise<string[][]> | undefined;
  private asking: Cluster | undefined;
  private knownNodes: string[] = [];
  private misses = 0;
  private discoveredAtMonoMs = 0;
  private failed: { readonly cause: Error; readonly untilMonoMs: number } | undefined;
  private closed = false;

  constructor(
    private readonly template: Cluster,
    private readonly settings: LinkSettings,
  ) {}

  async linkFor(key: string | Buffer): Promise<Link> {
    const slot = slotOf(key);
    const address = (await this.currentSlots())[slot]?.[0];
    if (address !== undefined) return await this.linkTo(address);
    this.suspect();
    throw new Error(`no node of the cluster serves slot ${slot}`);
  }

  async allLinks(): Promise<Link[]> {
    // An idle process has not heard of a new primary.
    if (performance.now() - this.discoveredAtMonoMs > this.settings.silenceMs) this.suspect();
    const primaries = new Set((await this.currentSlots()).flatMap((nodes) => nodes.slice(0, 1)));
    return await Promise.all([...primaries].map((address) => this.linkTo(address)));
  }

  /** The link stays, since the node's other slots may be fine. */
  suspect(link?: Link, cause?: Error): void {
    // A slot that is on the move has not changed its owner yet. Once it has, the answer is MOVED.
    if (!this.asking && !/^(ASK|TRYAGAIN) /.test(cause?.message ?? '')) this.slots = undefined;
    if (cause?.message.startsWith('NOSCRIPT')) link?.fail(cause);
  }

  explain(thrown: unknown): Error {
    return redact(thrown);
  }

  /** The driver's options hold the password. */
  [inspect.custom](): string {
    return '[Redis connections]';
  }

  close(): void {
    this.closed = true;
    this.asking?.disconnect();
    for (const link of this.links.values()) link.fail(closedError());
  }

  private currentSlots(): Promise<string[][]> {
    if (this.closed) return Promise.reject(closedError());
    if (this.failed && performance.now() < this.failed.untilMonoMs) return Promise.reject(this.failed.cause);
    return (this.slots ??= this.discover());
  }

  private linkTo(address: string): Promise<Link> {
    if (this.closed) return Promise.reject(closedError());
    const known = this.links.get(address);
    if (known && !known.spent) return known.ready;
    const node = { ...this.template.options.redisOptions, ...splitAddress(address) };
    const link = new Link((options) => new Redis({ ...node, ...options }), this.settings);
    link.watchers.add({ onLinkDown: () => this.suspect() });
    this.links.set(address, link);
    return link.ready;
  }

  private async discover(): Promise<string[][]> {
    // Given no nodes, ioredis starts from the application's. Either list may be out of date, so they take turns.
    const cluster = this.template.duplicate(this.misses % 2 === 0 ? this.knownNodes.map(splitAddress) : [], {
      lazyConnect: true,
      enableReadyCheck: false,
      shardedSubscribers: false,
      clusterRetryStrategy: null,
      slotsRefreshTimeout: discoveryMs(this.misses, this.settings.silenceMs),
    });
    const socketErrors = new SocketErrors();
    socketErrors.followCluster(cluster);
    let nodeError: Error | undefined;
    cluster.on('error', () => undefined);
    cluster.on('node error', (error: Error) => (nodeError = error));
    this.asking = cluster;
    try {
      await cluster.connect();
      this.knownNodes = [...new Set([...new Set(cluster.slots)].flat())].filter(Boolean);
      this.misses = 0;
      this.discoveredAtMonoMs = performance.now();
      return cluster.slots;
    } catch (error) {
      this.misses++;
      this.slots = undefined;
      const cause = redact(socketErrors.explain(nodeError ?? error));
      if (!isRefusal(cause)) this.failed = { cause, untilMonoMs: performance.now() + this.settings.reconnectMs };
      throw cause;
    } finally {
      this.asking = undefined;
      cluster.disconnect();
    }
  }
}

/** The router that fits the application's client. */
export function makeRouter(template: Template, settings: LinkSettings): Router {
  return isCluster(template) ? new ClusterRouter(template, settings) : new SingleRouter(template, settings);
}

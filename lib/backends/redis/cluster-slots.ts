import { type Cluster, Redis, type RedisOptions } from 'ioredis';
import { type ConnectionSettings, discoveryMs } from './connection.js';
import { closedError, readError } from './errors.js';
import type { Voter } from './primary-check.js';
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

const primariesIn = (slots: string[][]): string[] => [...new Set(slots.flatMap((nodes) => nodes.slice(0, 1)))];

function splitAddress(address: string): { host: string; port: number } {
  const colon = address.lastIndexOf(':');
  return { host: address.slice(0, colon), port: Number(address.slice(colon + 1)) };
}

/**
 * Which node of a Cluster has which slot. That is all we ask of ioredis's Cluster: its own routing resends and reorders
 * commands, and cannot keep a WAIT beside the write that it is about.
 */
export class ClusterSlots {
  /** Each slot's nodes, primary first. */
  lastKnown: string[][] = [];
  /** Unset while `lastKnown` may be out of date. */
  private current: Promise<string[][]> | undefined;
  /** Set from the start of a discovery to its end. */
  private cancel: (() => void) | undefined;
  /** What a startup node says besides its address, as in `redis://:password@host`. It holds for every node. */
  private login: RedisOptions | undefined;
  private misses = 0;
  private askedAtMonoMs = -Infinity;

  constructor(
    private readonly base: Cluster,
    private readonly settings: ConnectionSettings,
  ) {}

  async primaryOf(key: string | Buffer): Promise<string> {
    const address = (await (this.current ??= this.discover()))[slotOf(key)]?.[0];
    if (address !== undefined) return address;
    this.forget();
    throw new Error(`no node of the cluster serves slot ${slotOf(key)}`);
  }

  async primaries(): Promise<string[]> {
    // An idle process has not heard of a new primary.
    if (this.settings.clock.now() - this.askedAtMonoMs > this.settings.silenceMs) this.forget();
    return primariesIn(await (this.current ??= this.discover()));
  }

  clientOf(address: string, options: RedisOptions): Redis {
    return new Redis({ ...this.base.options.redisOptions, ...this.login, ...splitAddress(address), ...options });
  }

  /** One voter for each primary, on whether the node at `address` is one too. */
  votersOn(address: string): Voter[] {
    return primariesIn(this.lastKnown).map((voter) => async (signal) => {
      if (voter === address) return true;
      const cluster = this.clusterFrom([voter], 2 * this.settings.silenceMs);
      signal.addEventListener('abort', () => cluster.disconnect());
      await cluster.connect();
      return primariesIn(cluster.slots).includes(address);
    });
  }

  /** Has the next caller ask the Cluster again. */
  forget(): void {
    if (!this.cancel) this.current = undefined;
  }

  close(): void {
    this.cancel?.();
  }

  /** A client that reads the slots from one of these nodes when it connects. */
  private clusterFrom(nodes: string[], timeoutMs: number): Cluster {
    const cluster = this.base.duplicate(nodes.map(splitAddress), {
      redisOptions: { ...this.base.options.redisOptions, ...this.login },
      lazyConnect: true,
      enableReadyCheck: false,
      shardedSubscribers: false,
      clusterRetryStrategy: null,
      slotsRefreshTimeout: timeoutMs,
    });
    return cluster.on('error', () => undefined);
  }

  private async discover(): Promise<string[][]> {
    const { clock, silenceMs } = this.settings;
    // Each of the 64 shards reconnects by itself. Those that come during this pause share one discovery.
    await new Promise<void>((resolve, reject) => {
      const timer = clock.setTimeout(
        resolve,
        Math.max(this.askedAtMonoMs + Math.min(silenceMs / 8, 250) - clock.now(), 0),
      );
      this.cancel = () => (clock.clearTimeout(timer), reject(closedError()));
    });
    this.askedAtMonoMs = clock.now();
    const knownNodes = [...new Set([...new Set(this.lastKnown)].flat())].filter(Boolean);
    // Given no nodes, ioredis starts from the application's. Either list may be out of date, so they take turns.
    const cluster = this.clusterFrom(this.misses % 2 === 0 ? knownNodes : [], discoveryMs(this.misses, silenceMs));
    const socketErrors = new SocketErrors();
    socketErrors.followCluster(cluster);
    cluster.once(
      '+node',
      ({ options: { username, password, tls } }: Redis) => (this.login ??= { username, password, tls }),
    );
    let nodeError: Error | undefined;
    cluster.on('node error', (error: Error) => (nodeError = error));
    this.cancel = () => cluster.disconnect();
    try {
      await cluster.connect();
      this.misses = 0;
      return (this.lastKnown = cluster.slots);
    } catch (error) {
      this.misses++;
      this.current = undefined;
      throw readError(socketErrors.explain(nodeError ?? error), true);
    } finally {
      this.cancel = undefined;
      cluster.disconnect();
    }
  }
}

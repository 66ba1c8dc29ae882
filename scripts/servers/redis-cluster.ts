import { freePort, LOOPBACK } from '../system/ports.js';
import { until } from '../system/until.js';
import { ClusterBus } from './cluster-bus.js';
import type { ManagedServer } from './managed.js';
import {
  admitPeers,
  command,
  PEER_USER,
  QUICK_SYNC,
  type RedisGroupOptions,
  shutPeersOut,
  untilReplicated,
} from './redis-sentinel.js';
import { startRedis } from './redis.js';

const SLOT_RANGES = [
  [0, 5460],
  [5461, 10922],
  [10923, 16383],
] as const;

/** Three primaries, each with a replica. */
export class RedisCluster implements AsyncDisposable {
  readonly nodes: ManagedServer[] = [];
  readonly bus = new ClusterBus();
  private cutOffNode: ManagedServer | undefined;

  /** For `new Cluster()`. */
  get startupNodes(): { host: string; port: number }[] {
    return this.nodes.map(({ port }) => ({ host: LOOPBACK, port }));
  }

  /** The primaries on which the running nodes agree. */
  async primaries(): Promise<ManagedServer[]> {
    return [...new Set((await this.ranges()).map(({ primary }) => primary))];
  }

  /** The primary that serves a Redis key. */
  async primaryOf(key: string): Promise<ManagedServer> {
    const slot = await this.slotOf(key);
    return (await this.ranges()).find(({ first, last }) => first <= slot && slot <= last)!.primary;
  }

  replicaOf(primary: ManagedServer): Promise<ManagedServer> {
    return until(async () => {
      const [, , replicas] = await command<[string, number, string[][]]>(primary, 'ROLE');
      return this.nodes.find(({ port }) => port === Number(replicas[0]?.[1]));
    });
  }

  /** Kills a primary, or has its replica replace it while it runs. Resolves once the replica has taken over. */
  async failOver(
    how: 'kill' | 'manual' = 'kill',
    primary?: ManagedServer,
  ): Promise<{ old: ManagedServer; promoted: ManagedServer }> {
    const old = primary ?? (await this.primaries())[0]!;
    const promoted = await this.replicaOf(old);
    if (how === 'kill') await old.kill();
    else await command(promoted, 'CLUSTER', 'FAILOVER');
    await until(async () => (await this.primaries()).includes(promoted), { timeoutMs: 40_000, intervalMs: 100 });
    return { old, promoted };
  }

  /** Parts a primary from all other nodes until `heal`. Resolves once its replica has taken over. */
  async cutOff(primary: ManagedServer): Promise<void> {
    this.bus.cutOffId = await command(primary, 'CLUSTER', 'MYID');
    await shutPeersOut((this.cutOffNode = primary));
    await until(async () => !(await this.primaries()).includes(primary), { timeoutMs: 40_000, intervalMs: 100 });
  }

  /** Moves the slot of a Redis key to another primary, one key at a time. `between` runs before and after each. */
  async moveSlot(key: string, between?: () => Promise<void>): Promise<void> {
    const [slot, from, primaries] = [await this.slotOf(key), await this.primaryOf(key), await this.primaries()];
    const to = primaries.find((primary) => primary !== from)!;
    const toId = await command(to, 'CLUSTER', 'MYID');
    await command(to, 'CLUSTER', 'SETSLOT', slot, 'IMPORTING', await command(from, 'CLUSTER', 'MYID'));
    await command(from, 'CLUSTER', 'SETSLOT', slot, 'MIGRATING', toId);
    for (;;) {
      await between?.();
      const [next] = await command<string[]>(from, 'CLUSTER', 'GETKEYSINSLOT', slot, 1);
      if (next === undefined) break;
      await command(from, 'MIGRATE', LOOPBACK, to.port, next, 0, 5_000);
    }
    for (const node of new Set([to, from, ...primaries])) await command(node, 'CLUSTER', 'SETSLOT', slot, 'NODE', toId);
  }

  /** Ends every fault, and waits until another fail-over is possible. */
  async heal(): Promise<void> {
    if (this.cutOffNode) await admitPeers(this.cutOffNode);
    this.cutOffNode = this.bus.cutOffId = undefined;
    for (const node of this.nodes) {
      if (node.running) node.resume();
      else await node.restart();
    }
    await until(
      async () => {
        for (const node of this.nodes) {
          const view: string = await command(node, 'CLUSTER', 'NODES');
          if (view.includes('fail') || view.match(/slave /g)?.length !== 3) return false;
          if (!(await command(node, 'CLUSTER', 'INFO')).includes('cluster_state:ok')) return false;
        }
        return true;
      },
      { what: 'three primaries and three replicas that all nodes know', timeoutMs: 60_000, intervalMs: 100 },
    );
    await Promise.all((await this.primaries()).map(untilReplicated));
  }

  async stop(): Promise<void> {
    await Promise.all(this.nodes.map((node) => node.stop()));
    this.bus.stop();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }

  private slotOf(key: string): Promise<number> {
    return command(
      this.nodes.find((node) => node.running)!,
      'CLUSTER',
      'KEYSLOT',
      key,
    );
  }

  private ranges(): Promise<{ first: number; last: number; primary: ManagedServer }[]> {
    return until(async () => {
      const running = this.nodes.filter((node) => node.running && node !== this.cutOffNode);
      const views: number[][][] = await Promise.all(
        running.map(async (node) =>
          (await command<[number, number, [string, number]][]>(node, 'CLUSTER', 'SLOTS')).map(
            ([first, last, [, port]]) => [first, last, port],
          ),
        ),
      );
      if (new Set(views.map(String)).size > 1) return undefined;
      return views[0]!.map(([first, last, port]) => ({
        first: first!,
        last: last!,
        primary: this.nodes.find((node) => node.port === port)!,
      }));
    });
  }
}

/** Starts a Redis Cluster without persistence, and waits until it can fail over. */
export async function startRedisCluster(options: RedisGroupOptions = {}): Promise<RedisCluster> {
  const { downAfterMs = 1000, canCutOff } = options;
  const cluster = new RedisCluster();
  const { nodes } = cluster;
  try {
    const [busPorts, ids]: [number[], string[]] = [[], []];
    for (let index = 0; index < 6; index++) {
      const busPort = await freePort();
      busPorts.push(canCutOff ? await cluster.bus.relayTo(busPort, () => ids[index]) : busPort);
      const settings = {
        'cluster-enabled': 'yes',
        'cluster-port': busPort,
        'cluster-announce-bus-port': busPorts[index],
        // Nodes gossip once in half this time, so it is short until they know each other.
        'cluster-node-timeout': 1000,
        'cluster-replica-validity-factor': 0,
        'cluster-allow-replica-migration': 'no',
      };
      const args = Object.entries(settings).flatMap(([name, value]) => [`--${name}`, String(value)]);
      const node = await startRedis({ args: [...args, ...QUICK_SYNC, ...(canCutOff ? PEER_USER : [])] });
      nodes.push(node);
      ids.push(await command(node, 'CLUSTER', 'MYID'));
      await command(node, 'CLUSTER', 'SET-CONFIG-EPOCH', index + 1);
      const range = SLOT_RANGES[index];
      if (range) await command(node, 'CLUSTER', 'ADDSLOTSRANGE', ...range);
      // Meeting every other node spares the wait for gossip.
      for (let other = 0; other < index; other++) {
        await command(node, 'CLUSTER', 'MEET', LOOPBACK, nodes[other]!.port, busPorts[other]!);
      }
    }
    for (const [index, replica] of nodes.slice(3).entries()) {
      await until(() => command(replica, 'CLUSTER', 'REPLICATE', ids[index]!));
    }
    await cluster.heal();
    for (const node of nodes) await command(node, 'CONFIG', 'SET', 'cluster-node-timeout', downAfterMs);
    return cluster;
  } catch (error) {
    await cluster.stop();
    throw error;
  }
}

import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { demand } from '../system/needs.js';
import { LOOPBACK } from '../system/ports.js';
import { until } from '../system/until.js';
import { type ManagedServer, startServer } from './managed.js';
import { startRedis } from './redis.js';

export interface RedisGroupOptions {
  /** How long a primary may be silent before it is replaced. Default: 1000. */
  downAfterMs?: number;
  /** Lets `cutOff` part a primary from its peers. */
  canCutOff?: boolean;
}

/** Makes a replica's first copy start at once, and gives it something to acknowledge soon after. */
export const QUICK_SYNC = ['--repl-diskless-sync-delay', '0', '--repl-ping-replica-period', '1'];

/** Has replicas and sentinels log in as a user of their own, so that a server can shut them out and keep its clients. */
export const PEER_USER = '--user peer on nopass ~* &* +@all --masteruser peer --masterauth unused'.split(' ');

/** Runs one command on a connection of its own. It rejects if the server is down or paused. */
export async function command<Reply = string>(
  server: ManagedServer,
  name: string,
  ...args: (string | number)[]
): Promise<Reply> {
  const options = { lazyConnect: true, retryStrategy: null, enableReadyCheck: false, commandTimeout: 5_000 };
  const client = new Redis(server.url, { ...options, protocol: 2, disconnectTimeout: 0 }).on('error', () => {});
  try {
    return (await client.call(name, ...args)) as Reply;
  } finally {
    client.disconnect();
  }
}

/** Ends the connections of the `PEER_USER`, and refuses its commands until `admitPeers`. */
export async function shutPeersOut(server: ManagedServer): Promise<void> {
  await command(server, 'ACL', 'SETUSER', 'peer', '-@all');
  await command(server, 'CLIENT', 'KILL', 'USER', 'peer');
}

export async function admitPeers(server: ManagedServer): Promise<void> {
  await command(server, 'ACL', 'SETUSER', 'peer', '+@all');
  // A sentinel whose SUBSCRIBE was refused does not send it again.
  await command(server, 'CLIENT', 'KILL', 'USER', 'peer');
}

/** Waits until the primary has a replica that acknowledges its writes. */
export async function untilReplicated(primary: ManagedServer): Promise<void> {
  // A new replica is listed as online, but gets no writes until its first acknowledgement, up to a second later.
  await until(async () => /state=online,offset=[1-9]/.test(await command(primary, 'INFO', 'replication')));
}

/** A primary, a replica and three sentinels. */
export class RedisSentinel implements AsyncDisposable {
  /** The name under which the sentinels know the primary. */
  readonly name = 'locks';
  /** The two data servers. Either may be the primary. */
  readonly nodes: ManagedServer[] = [];
  readonly sentinels: ManagedServer[] = [];
  private cutOffNode: ManagedServer | undefined;

  /** For `new Redis()` or `redisBackend()`. */
  get options(): { name: string; sentinels: { host: string; port: number }[] } {
    return { name: this.name, sentinels: this.sentinels.map(({ port }) => ({ host: LOOPBACK, port })) };
  }

  /** The primary on which the running sentinels agree. */
  primary(): Promise<ManagedServer> {
    return until(async () => {
      const running = this.sentinels.filter((sentinel) => sentinel.running);
      const answers = await Promise.all(
        running.map((sentinel) => command<string[]>(sentinel, 'SENTINEL', 'get-master-addr-by-name', this.name)),
      );
      return this.nodes.find((node) => answers.every(([, port]) => Number(port) === node.port));
    });
  }

  async replica(): Promise<ManagedServer> {
    const primary = await this.primary();
    return this.nodes.find((node) => node !== primary)!;
  }

  /** Kills the primary, or asks a sentinel to replace it while it runs. Resolves once the replica has taken over. */
  async failOver(how: 'kill' | 'manual' = 'kill'): Promise<{ old: ManagedServer; promoted: ManagedServer }> {
    const [old, promoted] = [await this.primary(), await this.replica()];
    if (how === 'kill') await old.kill();
    else await until(() => command(this.sentinels[0]!, 'SENTINEL', 'failover', this.name));
    await until(async () => (await this.primary()) === promoted, { timeoutMs: 40_000 });
    return { old, promoted };
  }

  /** Parts the primary from the replica and the sentinels until `heal`. Resolves once the replica has taken over. */
  async cutOff(primary: ManagedServer): Promise<void> {
    await shutPeersOut((this.cutOffNode = primary));
    await until(async () => (await this.primary()) !== primary, { timeoutMs: 40_000, intervalMs: 100 });
  }

  /** Ends every fault, and waits until another fail-over is possible. */
  async heal(): Promise<void> {
    if (this.cutOffNode) await admitPeers(this.cutOffNode);
    this.cutOffNode = undefined;
    for (const server of [...this.nodes, ...this.sentinels]) {
      if (server.running) server.resume();
      else await server.restart();
    }
    await until(
      async () => {
        const [primary, replica] = [await this.primary(), await this.replica()];
        for (const sentinel of this.sentinels) {
          const about = (await command<string[]>(sentinel, 'SENTINEL', 'master', this.name)).join(' ');
          const replicas = (await command<string[][]>(sentinel, 'SENTINEL', 'replicas', this.name)).flat().join(' ');
          if (!/ flags master .* num-other-sentinels 2 /.test(about)) return false;
          if (!new RegExp(` port ${replica.port} .* flags slave .* master-link-status ok `).test(replicas))
            return false;
        }
        await untilReplicated(primary);
        return true;
      },
      { what: 'a primary and a replica that all sentinels know', timeoutMs: 60_000, intervalMs: 100 },
    );
  }

  async stop(): Promise<void> {
    await Promise.all([...this.sentinels, ...this.nodes].map((server) => server.stop()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }
}

/** Starts one sentinel, which finds the others through the primary. */
export function startSentinel(
  name: string,
  primary: ManagedServer,
  options: RedisGroupOptions = {},
): Promise<ManagedServer> {
  const { downAfterMs = 1000, canCutOff } = options;
  const lines = [
    `sentinel monitor ${name} ${LOOPBACK} ${primary.port} 2`,
    `sentinel down-after-milliseconds ${name} ${downAfterMs}`,
    `sentinel failover-timeout ${name} 2000`,
    ...(canCutOff ? [`sentinel auth-user ${name} peer`, `sentinel auth-pass ${name} unused`] : []),
  ];
  // Sentinel's own periods would add many seconds to each fail-over, and 30 to one on a busy machine.
  const periods = ['info-period', 250, 'ping-period', 200, 'publish-period', 250, 'tilt-period', 500];
  return startServer({
    name: 'redis-sentinel',
    url: ({ port }) => `redis://${LOOPBACK}:${port}`,
    prepare: ({ dir }) => writeFileSync(join(dir, 'sentinel.conf'), `${lines.join('\n')}\n`),
    command: ({ port }) => ['redis-server', 'sentinel.conf', '--sentinel', '--bind', LOOPBACK, '--port', String(port)],
    ready: async (server) => (await command(server, 'SENTINEL', 'debug', ...periods)) === 'OK',
  });
}

/** Starts Redis under Sentinel, without persistence, and waits until it can fail over. */
export async function startRedisSentinel(options: RedisGroupOptions = {}): Promise<RedisSentinel> {
  demand('redis-server');
  const group = new RedisSentinel();
  try {
    const args = [...QUICK_SYNC, ...(options.canCutOff ? PEER_USER : [])];
    const [primary, replica] = await Promise.all([startRedis({ args }), startRedis({ args })]);
    group.nodes.push(primary, replica);
    await command(replica, 'REPLICAOF', LOOPBACK, primary.port);
    group.sentinels.push(...(await Promise.all([1, 2, 3].map(() => startSentinel(group.name, primary, options)))));
    await group.heal();
    return group;
  } catch (error) {
    await group.stop();
    throw error;
  }
}

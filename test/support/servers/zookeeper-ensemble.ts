import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { ask, freePort, LOOPBACK } from '../ports.js';
import { type FaultProxy, startProxy } from '../proxy.js';
import { until } from '../until.js';
import type { ManagedServer } from './managed.js';
import { startZooKeeper, type ZooKeeperServerOptions } from './zookeeper.js';

const IDS = [1, 2, 3];

/**
 * Passes connections on to a port as soon as that listens. A follower retries a new leader that refuses it, but gives up
 * on one that accepts and hangs up, as a plain proxy does, and the election then stalls for initLimit ticks.
 */
async function startPatientRelay(target: number): Promise<{ port: number; stop(): void }> {
  const clients = new Set<Socket>();
  const dial = (client: Socket, triesLeft: number): void => {
    if (client.destroyed || triesLeft === 0) return void client.destroy();
    const upstream = connect({ host: LOOPBACK, port: target, noDelay: true }, () => {
      triesLeft = 1;
      client.once('close', () => upstream.destroy());
      client.pipe(upstream).pipe(client);
    });
    upstream.on('error', () => undefined).on('close', () => setTimeout(dial, 20, client, triesLeft - 1));
  };
  const relay = createServer({ noDelay: true }, (client) => {
    clients.add(client.on('error', () => undefined).on('close', () => clients.delete(client)));
    dial(client, 200);
  });
  const port = await freePort();
  await once(relay.listen(port, LOOPBACK), 'listening');
  const stop = (): void => {
    relay.close();
    for (const client of clients) client.destroy();
  };
  return { port, stop };
}

/** Three ZooKeeper servers whose links to each other can fail, while clients still reach all of them. */
export class ZooKeeperEnsemble implements AsyncDisposable {
  constructor(
    readonly members: ManagedServer[],
    private readonly links: { between: [number, number]; proxy: FaultProxy }[],
    private readonly relays: { stop(): void }[],
  ) {}

  /** The connect string with all members. */
  get url(): string {
    return this.members.map((member) => member.url).join(',');
  }

  /** Waits until these members serve, with one of them as the leader. */
  roles(
    among = this.members.filter((member) => member.running),
  ): Promise<{ leader: ManagedServer; followers: ManagedServer[] }> {
    return until(
      async () => {
        const modes = await Promise.all(
          among.map(async ({ port }) => /Mode: (\w+)/.exec(await ask(port, 'srvr'))?.[1]),
        );
        const leader = among[modes.indexOf('leader')];
        const followers = among.filter((_, index) => modes[index] === 'follower');
        return leader && followers.length === among.length - 1 && { leader, followers };
      },
      { what: 'a leader and its followers', timeoutMs: 60_000 },
    );
  }

  /** Silences the links between this member and the others, until `heal`. */
  isolate(member: ManagedServer): void {
    const id = this.members.indexOf(member) + 1;
    for (const { between, proxy } of this.links) if (between.includes(id)) proxy.silence();
  }

  /** Mends the links, starts the members that were killed, and waits until all serve. */
  async heal(): Promise<void> {
    await Promise.all(this.links.map(({ proxy }) => proxy.heal()));
    await Promise.all(this.members.filter((member) => !member.running).map((member) => member.restart()));
    await this.roles();
  }

  async stop(): Promise<void> {
    await Promise.all(this.members.map((member) => member.stop()));
    await Promise.all(this.links.map(({ proxy }) => proxy.stop()));
    for (const relay of this.relays) relay.stop();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }
}

/** Starts an ensemble. The links between its members run through this process, so they stall when it does. */
export async function startZooKeeperEnsemble(
  options: Pick<ZooKeeperServerOptions, 'config' | 'jvmArgs'> = {},
): Promise<ZooKeeperEnsemble> {
  const links: ConstructorParameters<typeof ZooKeeperEnsemble>[1] = [];
  const ports = await Promise.all(IDS.map(async () => [await freePort(), await freePort()]));
  const relays = await Promise.all(ports.map(([quorumPort]) => startPatientRelay(quorumPort!)));
  /** The quorum and election ports of `to`, as `from` sees them. */
  const route = async (from: number, to: number): Promise<number[]> => {
    if (from === to) return ports[to - 1]!;
    const proxies = await Promise.all([relays[to - 1]!.port, ports[to - 1]![1]!].map(startProxy));
    for (const proxy of proxies) links.push({ between: [from, to], proxy });
    return proxies.map(({ port }) => port);
  };
  const starts = await Promise.allSettled(
    IDS.map(async (myid) => {
      const config: Record<string, string | number> = { initLimit: 50, syncLimit: 15 };
      for (const id of IDS) config[`server.${id}`] = [LOOPBACK, ...(await route(myid, id))].join(':');
      return await startZooKeeper({ myid, jvmArgs: options.jvmArgs, config: { ...config, ...options.config } });
    }),
  );
  const ensemble = new ZooKeeperEnsemble(
    starts.flatMap((start) => (start.status === 'fulfilled' ? [start.value] : [])),
    links,
    relays,
  );
  const failed = starts.find((start) => start.status === 'rejected');
  if (!failed) return ensemble;
  await ensemble.stop();
  throw failed.reason;
}

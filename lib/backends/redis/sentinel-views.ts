import type { Redis, SentinelAddress } from 'ioredis';
import { timeLimit } from '../../store/clock.js';
import { type ConnectionSettings, RedisConnection, SINGLE_USE } from './connection.js';
import type { ServerFacts } from './server-facts.js';

/** What one sentinel thinks of the primary: the fields of `SENTINEL master`. */
export type View = Readonly<Record<string, string | undefined>>;

/** What `askSentinels` needs of its link. */
interface AskingLink {
  readonly settings: ConnectionSettings;
  readonly onFailure: Set<(cause: Error) => void>;
}

/** How long the other sentinels get once half have answered. One may have died with the last primary. */
const STRAGGLER_MS = 100;

/** From these steps of a fail-over on, the sentinel that leads it names the new primary, but still describes the old. */
const PROMOTED = /^(reconf_slaves|update_config)$/;

function connectTo(base: Redis, address: Partial<SentinelAddress>, settings: ConnectionSettings): RedisConnection {
  const { host, port = 26379, family = base.options.family } = address;
  const { sentinelUsername: username, sentinelPassword: password, sentinelTLS: tls } = base.options;
  const target = { sentinels: undefined, host, port, family, username, password, tls, db: 0 };
  const plain = { protocol: 2, replyMapping: 'legacy', connectTimeout: 2 * settings.silenceMs } as const;
  const client = base.duplicate({ ...SINGLE_USE, ...target, ...plain });
  const connection: RedisConnection = new RedisConnection(client, settings, () => connection.close());
  return connection;
}

/** The views of the sentinels that `base` lists, without those that are down or slow, or refuse the command. */
export async function askSentinels(base: Redis, { settings, onFailure }: AskingLink): Promise<View[]> {
  const connections = (base.options.sentinels ?? []).map((address) => connectTo(base, address, settings));
  const close = (): void => connections.forEach((connection) => connection.close());
  onFailure.add(close);
  const views: View[] = [];
  const ask = async (connection: RedisConnection): Promise<void> => {
    await connection.connect();
    const fields = await connection.call<string[]>('sentinel', ['master', base.options.name ?? '']);
    views.push(Object.fromEntries(fields.flatMap((field, i) => (i % 2 ? [] : [[field, fields[i + 1]]]))));
  };
  let all: Promise<unknown> = Promise.resolve();
  await new Promise((resolve) => {
    const count = (): unknown => 2 * views.length >= connections.length && resolve(undefined);
    all = Promise.allSettled(connections.map((connection) => ask(connection).then(count))).then(resolve);
  });
  await timeLimit(settings.clock, STRAGGLER_MS, all);
  onFailure.delete(close);
  close();
  return views;
}

/**
 * Whether the sentinels are replacing the server, or enough of them may miss it to begin. They go on naming it until its
 * successor has been promoted, and what it is told meanwhile is lost.
 */
export function isBeingReplaced(views: readonly View[], server: ServerFacts, silenceMs: number): boolean {
  // A sentinel that has missed a fail-over still watches the primary before this one.
  const epoch = Math.max(...views.map((view) => Number(view['config-epoch'])));
  const current = views.filter((view) => Number(view['config-epoch']) === epoch && view['num-slaves'] !== '0');
  // A sentinel calls it down only after `down-after-milliseconds`, which is often longer than a lease.
  const misses = (view: View): boolean =>
    /s_down|disconnected/.test(view.flags ?? '') || Number(view['last-ping-sent']) > silenceMs;
  const content = current.filter((view) => !misses(view)).length;
  return current.some((view) => {
    const step = view['failover-state'];
    if (PROMOTED.test(step ?? '')) return server.named && view.runid?.startsWith(server.identity.slice(0, 16));
    // Those that were not heard may miss it too.
    const mayMiss = Number(view['num-other-sentinels']) + 1 - content;
    return step !== undefined || (misses(view) && mayMiss >= Number(view.quorum));
  });
}

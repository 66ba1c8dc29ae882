import type { Redis, SentinelAddress } from 'ioredis';
import { timeLimit } from '../../store/clock.js';
import { type ConnectionSettings, RedisConnection, SINGLE_USE } from './connection.js';

/** What one sentinel thinks of the primary: the fields of `SENTINEL master`. */
type View = ReadonlyMap<string, string | undefined>;

/** From these steps of a fail-over on, the sentinel that leads it names the new primary, but still describes the old. */
const PROMOTED = /^(reconf_slaves|update_config)$/;

/** Gives `undefined` for a sentinel that is down or slow, or refuses the command. */
async function viewOf(
  base: Redis,
  { host, port = 26379, family }: Partial<SentinelAddress>,
  settings: ConnectionSettings,
): Promise<View | undefined> {
  const { name = '', sentinelUsername: username, sentinelPassword: password, sentinelTLS: tls } = base.options;
  const target = { sentinels: undefined, host, port, family: family ?? base.options.family, username, password, tls };
  const client = base.duplicate({ ...SINGLE_USE, ...target, db: 0, enableReadyCheck: false, protocol: 2 });
  const connection: RedisConnection = new RedisConnection(client, settings, () => connection.close());
  const asking = connection.connect().then(() => connection.call<string[]>('sentinel', ['master', name]));
  const fields = await timeLimit(settings.clock, settings.silenceMs / 4, asking).catch(() => undefined);
  connection.close();
  return fields && new Map(fields.flatMap((field, index) => (index % 2 ? [] : [[field, fields[index + 1]]])));
}

/**
 * Whether the sentinels are replacing the primary, or enough of them miss it to begin. They go on naming it until its
 * successor has been promoted, and what it is told meanwhile is lost.
 */
export async function isBeingReplaced(base: Redis, settings: ConnectionSettings): Promise<boolean> {
  const answers = await Promise.all((base.options.sentinels ?? []).map((each) => viewOf(base, each, settings)));
  const views = answers.filter((view): view is View => !!view && !PROMOTED.test(view.get('failover-state') ?? ''));
  // A sentinel calls it down only after `down-after-milliseconds`, which is often longer than a lease.
  const missing = views.filter(
    (view) =>
      /s_down|disconnected/.test(view.get('flags') ?? '') || Number(view.get('last-ping-sent')) > settings.silenceMs,
  );
  return views.some((view) => view.has('failover-state') || missing.length >= Number(view.get('quorum')));
}

import { inspect } from 'node:util';
import type { Redis, RedisOptions } from 'ioredis';
import { clockOf } from '../../store/clock.js';
import type { StoreContext } from '../../store/contract.js';
import { ClusterSlots, slotOf } from './cluster-slots.js';
import { discoveryMs } from './connection.js';
import { closedError } from './errors.js';
import { CutOffError, type Voter } from './primary-check.js';
import { askSentinels } from './sentinel-views.js';
import { sentinelVoters } from './sentinel-voters.js';
import { type LinkSettings, ServerLink } from './server-link.js';
import { type BaseClient, isCluster } from './source.js';

/** Stands for the address of a primary that is not in a Cluster. ioredis finds it, by DNS or through the sentinels. */
const ONLY_PRIMARY = '';

/** Finds the server that has a key, and keeps one link to each. Its users pace their attempts. */
export class Router {
  private readonly settings: LinkSettings;
  private readonly links = new Map<string, ServerLink>();
  private readonly cluster: ClusterSlots | undefined;
  private sentinelMisses = 0;
  /** In the order in which the next link asks them. */
  private sentinels: RedisOptions['sentinels'];
  private closed = false;

  constructor(
    private readonly base: BaseClient,
    context: StoreContext,
    options: Pick<LinkSettings, 'prefix' | 'news' | 'replicas'>,
  ) {
    // Less than half a second is ordinary on a busy machine.
    const silenceMs = Math.max(context.renewEveryMs, 500);
    this.settings = { ...options, context, silenceMs, clock: clockOf(context), isCluster: isCluster(base) };
    this.cluster = isCluster(base) ? new ClusterSlots(base, this.settings) : undefined;
    this.sentinels = isCluster(base) ? undefined : base.options.sentinels;
  }

  /** A ready link to the primary that serves `key`. */
  async linkFor(key: string | Buffer): Promise<ServerLink> {
    return this.linkTo(this.cluster && !this.closed ? await this.cluster.primaryOf(key) : ONLY_PRIMARY);
  }

  /** The link that `linkFor` last gave for `key`, which may have failed since. It never connects. */
  existingLinkFor(key: string | Buffer): ServerLink | undefined {
    return this.links.get(this.cluster?.lastKnown[slotOf(key)]?.[0] ?? ONLY_PRIMARY);
  }

  /** The keys of a type that match `pattern`, on every primary. */
  async scan(pattern: string, type: 'hash' | 'string'): Promise<string[]> {
    const found = new Set<string>();
    const scanOne = async (address: string): Promise<void> => {
      const { commands } = await this.linkTo(address);
      let [cursor, keys] = ['0', [] as string[]];
      do {
        const args = [cursor, 'MATCH', pattern, 'COUNT', 1000, 'TYPE', type];
        [cursor, keys] = await commands.call<[string, string[]]>('scan', args);
        for (const key of keys) found.add(key);
      } while (cursor !== '0');
    };
    await Promise.all((this.cluster && !this.closed ? await this.cluster.primaries() : [ONLY_PRIMARY]).map(scanOne));
    return [...found];
  }

  /** A request on `link` has failed, perhaps because its server is no longer the place for the key. */
  suspect(link: ServerLink, cause: Error): void {
    // A slot that is on the move has not changed its owner yet. Once it has, the answer is MOVED.
    if (!/^(ASK|TRYAGAIN) /.test(cause.message)) this.cluster?.forget();
    // A new connection asks DNS or the sentinels again. A Cluster node's link stays, as its other slots may be fine.
    if (!this.cluster || cause.message.startsWith('NOSCRIPT')) link.fail(cause);
  }

  close(): void {
    this.closed = true;
    this.cluster?.close();
    for (const link of this.links.values()) link.fail(closedError());
  }

  /** The driver's options hold the password. */
  [inspect.custom](): string {
    return '[Redis connections]';
  }

  private linkTo(address: string): Promise<ServerLink> {
    if (this.closed) return Promise.reject(closedError());
    const known = this.links.get(address);
    if (known && !known.failure) return known.ready;
    const { base, cluster } = this;
    const noSentinel = known?.failure?.message.startsWith('All sentinels are unreachable');
    this.sentinelMisses = noSentinel ? this.sentinelMisses + 1 : 0;
    const sentinelCommandTimeout = discoveryMs(this.sentinelMisses, this.settings.silenceMs);
    // The first sentinel may be cut off together with the old primary.
    if (known?.failure instanceof CutOffError) {
      this.sentinels &&= [...this.sentinels.slice(1), ...this.sentinels.slice(0, 1)];
    }
    const { sentinels, settings } = this;
    const votersOn = (link: ServerLink): Voter[] =>
      cluster?.votersOn(address) ?? sentinelVoters(base as Redis, link.commands.address, settings);
    const link = new ServerLink(
      (options) =>
        cluster?.clientOf(address, options) ??
        (base as Redis).duplicate({ ...options, ...(sentinels && { sentinels }), sentinelCommandTimeout }),
      settings,
      cluster || sentinels ? votersOn : undefined,
      sentinels && ((asking) => askSentinels(base as Redis, asking)),
    );
    link.onFailure.add(() => cluster?.forget());
    this.links.set(address, link);
    return link.ready;
  }
}

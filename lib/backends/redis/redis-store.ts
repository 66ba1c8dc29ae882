import { LockBackendError } from '../../common/errors.js';
import { DriverStore } from '../../store/client/driver-store.js';
import type { Claim, ClaimInfo, LockState, LockStore, LockTarget, StoreContext } from '../../store/contract.js';
import type { ClaimData } from './key-claims.js';
import { bucketOf, BUCKETS, Layout } from './layout.js';
import type { Reply } from './protocol.js';
import { type RecordHost, RedisRecords } from './records.js';
import type { ReplicaPolicy } from './replication.js';
import { Router } from './router.js';
import type { ServerLink } from './server-link.js';
import { SHARD_OPTIONS, ShardDriver, type ShardHost } from './shard-driver.js';
import { type BaseClient, isCluster } from './source.js';

interface Shard {
  readonly store: DriverStore<Reply, ClaimData>;
  readonly driver: ShardDriver;
}

/** Repeats a read once, since a reconnect usually mends a failure at once. */
function tryTwice<T>(read: () => Promise<T>): Promise<T> {
  return read().catch((error: unknown) => (error instanceof LockBackendError ? Promise.reject(error) : read()));
}

/** One application's fair locks on Redis. It passes each request to the shard of its key. */
export class RedisStore implements LockStore, ShardHost, RecordHost {
  readonly records = new RedisRecords(this);
  readonly layout: Layout;
  readonly router: Router;
  /** One per bucket where the keys of a script must share a slot. Elsewhere one, so that any keys share a call. */
  private readonly shards: Shard[] = [];
  private knowsShards: boolean;
  private usesRecords = false;

  constructor(
    base: BaseClient,
    prefix: string,
    replicas: ReplicaPolicy,
    readonly context: StoreContext,
  ) {
    this.layout = new Layout(prefix);
    const news = { channel: this.layout.channels + context.owner.id, onMessage: this.onMessage };
    this.router = new Router(base, context, { prefix, news, replicas });
    this.knowsShards = isCluster(base);
    // Connected from boot on, a process can tell later that the server has lost its data.
    this.addShards(isCluster(base) ? BUCKETS : 1);
  }

  enqueue(claim: Claim): void {
    this.shardOf(claim.key).store.enqueue(claim);
  }

  release(claim: Claim): Promise<void> {
    return this.shardOf(claim.key).store.release(claim);
  }

  inspect(target: LockTarget, withWaiters: boolean, limit?: number): Promise<LockState> {
    return tryTwice(() => this.query(target.key, (driver) => driver.inspect(target, withWaiters, limit)));
  }

  /** Never repeated, since a second eviction would hit the next holder. */
  evict(target: LockTarget): Promise<ClaimInfo[]> {
    return this.query(target.key, (driver) => driver.evict(target));
  }

  list(prefix: string): Promise<LockTarget[]> {
    return this.query('', async (driver) => {
      // A dead process's queue that has no Redis expiry would still be found.
      await Promise.all(this.shards.map((shard) => shard.driver.sweep()));
      return driver.list(prefix);
    });
  }

  async ping(): Promise<void> {
    if (!this.knowsShards) await this.query('', () => Promise.resolve());
    await Promise.all(this.shards.map(({ store }) => tryTwice(() => store.ping())));
  }

  async close(): Promise<void> {
    this.knowsShards = true;
    await Promise.all(this.shards.map(({ store }) => store.close()));
    this.router.close();
  }

  query<T>(key: string, request: (driver: ShardDriver) => Promise<T>): Promise<T> {
    const { store, driver } = this.shardOf(key);
    // The first link may show that the key belongs to another shard.
    return store.query(() => (driver === this.driverOf(key) ? request(driver) : this.query(key, request)));
  }

  driverOf(key: string): ShardDriver {
    return this.shardOf(key).driver;
  }

  startSweeping(): void {
    if (this.usesRecords) return;
    this.usesRecords = true;
    for (const { driver } of this.shards) driver.useIndex();
  }

  /** Behind the one address of Redis Enterprise or ElastiCache Serverless there may be many slots, as in a Cluster. */
  async beforeUse(link: ServerLink): Promise<void> {
    if (this.knowsShards) return;
    const { layout } = this;
    const metaKey = layout.metaKey(0);
    const hasSlots = await link.separates(metaKey, layout.metaKey(1));
    layout.escapesBraces = hasSlots && (await link.separates(metaKey, `${metaKey}{1}`));
    if (this.knowsShards) return;
    this.knowsShards = true;
    if (!hasSlots) return;
    // Nothing has been sent yet, so the first shard only forgets these.
    const claims = [...this.driverOf('').host.claims.values()].map(({ claim }) => claim);
    for (const claim of claims) void this.release(claim);
    this.addShards(BUCKETS);
    for (const claim of claims) this.enqueue(claim);
  }

  mayHaveMissedPushes(driver: ShardDriver): void {
    this.records.resume(driver);
  }

  wakeShardsOn(link: ServerLink): void {
    for (const { driver } of this.shards) if (driver.link === link) driver.host.wake();
  }

  private addShards(count: number): void {
    while (this.shards.length < count) {
      const driver = new ShardDriver(this, this.shards.length);
      const part = ({ key }: LockTarget): boolean => this.driverOf(key) === driver;
      const options = count === 1 ? SHARD_OPTIONS : { ...SHARD_OPTIONS, part };
      this.shards.push({ driver, store: new DriverStore(this.context, driver, options) });
      if (this.usesRecords) driver.useIndex();
    }
  }

  private shardOf(key: string): Shard {
    return this.shards[this.shards.length === 1 ? 0 : bucketOf(key)] as Shard;
  }

  private readonly onMessage = (channel: string, message: string): void => {
    if (message === '') return this.records.pushed(channel);
    const [born = '', subject = '', token = ''] = message.split(' ');
    for (const { driver } of this.shards) driver.pushed(born, subject, token);
  };
}

import { LockBackendError } from '../../common/errors.js';
import { BusyMap } from '../../store/client/collections.js';
import type { ClaimRequest, DriverHost, DriverOptions, StoreDriver } from '../../store/client/driver.js';
import { Ticker } from '../../store/client/ticker.js';
import { type Clock, clockOf, timeLimit } from '../../store/clock.js';
import { type ClaimInfo, EVICTED, type LockState, type LockTarget, type StoreContext } from '../../store/contract.js';
import { Grants } from './grants.js';
import { type ClaimData, dataOf, KeyClaims, type KeyHost, QUIET, type RedisClaim } from './key-claims.js';
import type { Layout } from './layout.js';
import { OperationQueue } from './operation-queue.js';
import {
  errorOf,
  isForeign,
  type Operation,
  OPERATIONS,
  readState,
  type Reply,
  type Result,
  resultsOf,
} from './protocol.js';
import { UNREPLICATED } from './replication.js';
import type { Router } from './router.js';
import type { ServerLink } from './server-link.js';
import { ShardHistory } from './shard-history.js';
import { ShardSender } from './shard-sender.js';
import { Sweeper } from './sweeper.js';

/** With a burst in several calls, the server works on one while we handle the answer to another. */
export const SHARD_OPTIONS = {
  gather: 'burst',
  maxInFlight: 32,
  maxPerRequest: 128,
  maxEnqueues: 32,
  // Each connection has a limit of its own.
  silenceMs: Infinity,
} satisfies DriverOptions;

/** How long `close` waits for the last call. On a slow link it still arrives, and its answer is not needed. */
const LAST_CALL_MS = 100;

/** What a shard needs of its store. */
export interface ShardHost {
  readonly context: StoreContext;
  readonly router: Router;
  readonly layout: Layout;
  /** Runs before the shard sends anything on a link. */
  beforeUse(link: ServerLink): Promise<void>;
  mayHaveMissedPushes(driver: ShardDriver): void;
  /** Has each shard on the link make a call, since a shard's quiet period starts only with the call that notices. */
  wakeShardsOn(link: ServerLink): void;
}

/** The keys that share a meta hash, and so one call of the script: all keys on one server, or a bucket of a Cluster. */
export class ShardDriver implements StoreDriver<Reply, ClaimData>, KeyHost {
  readonly context: StoreContext;
  readonly clock: Clock;
  readonly router: Router;
  readonly layout: Layout;
  readonly metaKey: string;
  readonly indexKey: string;
  host!: DriverHost<ClaimData>;
  link: ServerLink | undefined;
  private readonly history: ShardHistory;
  private readonly keys = new BusyMap<string, KeyClaims>();
  private readonly operations = new OperationQueue();
  private readonly sender: ShardSender;
  private readonly grants: Grants;
  private readonly sweeper = new Sweeper(this);
  /** Runs once a lease, and only for a process that has something to sweep or to ask. */
  private readonly upkeep: Ticker;
  private readonly onLinkFailure = (cause: Error): void => {
    this.host.fail(cause);
    // A store that has closed ignores failures, and may still have queries to reject.
    this.disconnect(cause);
  };

  constructor(
    private readonly store: ShardHost,
    bucket: number,
  ) {
    ({ context: this.context, router: this.router, layout: this.layout } = store);
    this.clock = clockOf(this.context);
    this.metaKey = this.layout.metaKey(bucket);
    this.indexKey = this.layout.indexKey(bucket);
    this.history = new ShardHistory(this.context, this.layout.channels);
    this.sender = new ShardSender(this.metaKey, this.history);
    this.grants = new Grants(this.metaKey);
    this.upkeep = new Ticker(this.clock, this.context.leaseMs, () => {
      if (this.sender.indexKey) void this.sweep();
      else this.host.wake();
      return this.sender.indexKey !== undefined || this.history.knowsLongerLease;
    });
  }

  async connect(host: DriverHost<ClaimData>): Promise<void> {
    this.host = host;
    const link = await this.router.linkFor(this.metaKey);
    await this.store.beforeUse(link);
    await this.history.connecting(link, this.metaKey);
    if (link.failure) throw link.failure;
    this.link = link;
    link.onFailure.add(this.onLinkFailure);
    // A call that only frees locks does not look at the server, and would use up the sign of an empty script cache.
    const sentAtMonoMs = this.clock.now();
    link.run([this.metaKey], [this.history.header(link, 'first')]).then(
      (reply) => this.link === link && this.learn(resultsOf(reply)[0], sentAtMonoMs),
      (error: Error) => this.link === link && host.fail(error),
    );
    this.store.mayHaveMissedPushes(this);
  }

  disconnect(cause: Error): void {
    const { link } = this;
    if (!link) return;
    this.link = undefined;
    link.onFailure.delete(this.onLinkFailure);
    this.router.suspect(link, cause);
    this.operations.fail(cause);
    this.grants.forget();
    if (cause.message.startsWith('MOVED ')) this.store.wakeShardsOn(link);
  }

  added(tracked: RedisClaim): void {
    const key = this.layout.queueKey(tracked.claim);
    let claims = this.keys.current.get(key);
    if (!claims) this.keys.current.set(key, (claims = new KeyClaims(key, this)));
    claims.all.add(tracked);
    tracked.data = { claims, token: undefined, claimsAtEnqueue: 0, foundFreeAtMonoMs: -Infinity };
  }

  ended(tracked: RedisClaim): void {
    const { claims } = dataOf(tracked);
    claims.remove(tracked);
    if (claims.all.size > 0) return;
    this.keys.delete(claims.key);
    // With a link, an audit that is due must still remove the leftover that it is for.
    if (!this.link) this.operations.checks.delete(claims);
  }

  renewAll(reconnected: boolean): void {
    for (const claims of this.keys.current.values()) {
      if (reconnected) claims.resume();
      else claims.check('renewal');
    }
  }

  get sentAlone(): ClaimRequest<ClaimData> | undefined {
    return this.sender.sentAlone;
  }

  send(request: ClaimRequest<ClaimData>): Promise<Reply> {
    const link = this.link as ServerLink;
    // More releases may be owed, and an audit would take their claims for leftovers.
    const operations = this.operations.take(request.releases.length < SHARD_OPTIONS.maxPerRequest);
    if (this.operations.hasDue) this.host.wake();
    if (link.facts.evictsExpiringKeys && !this.sender.indexKey) this.useIndex();
    return this.sender.send(link, request, operations, this.host.claims.size > 0);
  }

  receive(reply: Reply, { releases, enqueues, sentAtMonoMs }: ClaimRequest<ClaimData>): void {
    const results = resultsOf(reply);
    const operations = this.operations.answered();
    let at = 0;
    // A call without operations may be one that another shard asked for, and need not ask back.
    if (this.learn(results[0], sentAtMonoMs) && results.length > 1 && this.link) this.store.wakeShardsOn(this.link);
    for (const tracked of releases) {
      const result = results[++at] ?? 0;
      if (result === 0 || isForeign(result)) tracked.missingAtRelease('Redis no longer had it when it was released');
    }
    for (const tracked of enqueues) dataOf(tracked).claims.enqueued(tracked, results[++at] ?? 0, sentAtMonoMs);
    for (const operation of operations) operation.done(results[++at] ?? 0, sentAtMonoMs);
  }

  async inspect(target: LockTarget, withWaiters: boolean, limit?: number): Promise<LockState> {
    const operation = OPERATIONS.inspect(this.context.owner, withWaiters, limit);
    return readState((await this.ask(this.layout.queueKey(target), operation)) as string[]);
  }

  async evict(target: LockTarget): Promise<ClaimInfo[]> {
    const evicted = await this.ask(this.layout.queueKey(target), OPERATIONS.evict(this.context.owner));
    return readState(evicted as string[]).holders;
  }

  async list(prefix: string): Promise<LockTarget[]> {
    return (await this.router.scan(this.layout.pattern('ls', prefix), 'hash'))
      .flatMap((name) => this.layout.targetOf(name) ?? [])
      .filter(({ key }) => key.startsWith(prefix));
  }

  /** Takes and frees a lock, and waits for the replicas as a grant does. */
  async ping(): Promise<void> {
    const { link } = this;
    const quietMs = Number(await this.ask(`${this.metaKey}:ping`, OPERATIONS.ping(this.context.owner)));
    if (quietMs > 0) throw new LockBackendError(`${QUIET}, in ${quietMs} ms`);
    if (link?.replication.needed && !(await link.replication.catchUp(this.metaKey))) {
      throw link.failure ?? new LockBackendError(UNREPLICATED);
    }
  }

  async close(): Promise<void> {
    const { link } = this;
    this.upkeep.stop();
    // A claim that is left to expire still counts with its lease.
    if (!link || this.host.claims.size > 0) return;
    await timeLimit(this.clock, LAST_CALL_MS, link.run([this.metaKey], [this.history.header(link, 'last')]));
  }

  /** From now on, calls name the expiry index, and the shard sweeps it. */
  useIndex(): void {
    this.sender.indexKey = this.indexKey;
    this.upkeep.start();
  }

  async sweep(): Promise<void> {
    if (this.sender.indexKey && this.link) await this.sweeper.sweep(this.link.facts.evictsExpiringKeys);
  }

  /** Runs one operation that is not about a claim of ours. */
  ask(key: string, text: string): Promise<Result> {
    return new Promise((resolve, reject) => {
      if (!this.link) throw new Error('the connection was closed');
      const done = (result: Result): void => {
        const error = errorOf(result, key);
        if (error) reject(error);
        else resolve(result);
      };
      this.sendSoon({ key, text, done, fail: reject });
    });
  }

  hasClaim(id: string): boolean {
    return this.host.claims.has(id);
  }

  checkSoon(claims: KeyClaims): void {
    this.operations.checks.add(claims);
    this.host.wake();
  }

  sendSoon(operation: Operation): void {
    this.operations.others.add(operation);
    this.host.wake();
  }

  /** Takes a push for any shard. It is about `longest`, or about a claim with its token or an `x` for an eviction. */
  pushed(born: string, subject: string, token: string): void {
    const tracked = this.host.claims.get(subject);
    if (!tracked) return subject === 'longest' && this.history.trusts(born) ? this.host.wake() : undefined;
    if (token === 'x') tracked.drop(EVICTED);
    // A claim that was sent twice may have expired in between, so the push may be about its earlier life.
    else if (this.link && this.history.trusts(born) && !tracked.inDoubt) this.granted(tracked, token);
    else dataOf(tracked).claims.check('audit');
  }

  granted(tracked: RedisClaim, token: string): void {
    if (this.link) this.grants.add(tracked, token, this.link.replication);
  }

  renewed(tracked: RedisClaim, sentAtMonoMs: number): void {
    const check = this.link?.replication.needed && this.link.primaryCheck;
    // A waiter's grant will wait for the replica, which proves as much.
    if (!check || dataOf(tracked).token === undefined) return tracked.confirm(sentAtMonoMs);
    void check.confirm(this.metaKey, sentAtMonoMs).then((atMonoMs) => atMonoMs && tracked.confirm(atMonoMs));
  }

  /** Gives whether the server has begun afresh. */
  private learn(news: Result | undefined, sentAtMonoMs: number): boolean {
    const isReborn = this.history.learn(news, sentAtMonoMs);
    if (this.history.knowsLongerLease) this.upkeep.start();
    if (!isReborn) return false;
    this.context.warn(
      'Redis was restarted, flushed, resharded or failed over, or it evicted keys, and may have lost locks. ' +
        'None is granted until the leases from before have run out.',
    );
    this.grants.forget();
    for (const claims of this.keys.current.values()) claims.check('audit');
    this.store.mayHaveMissedPushes(this);
    return true;
  }
}

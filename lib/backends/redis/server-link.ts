import { inspect } from 'node:util';
import type { Redis, RedisOptions } from 'ioredis';
import { toError } from '../../common/errors.js';
import { timeLimit } from '../../store/clock.js';
import type { StoreContext } from '../../store/contract.js';
import { type ConnectionSettings, RedisConnection, SINGLE_USE } from './connection.js';
import { isCrossSlot } from './errors.js';
import { CutOffError, PrimaryCheck, type Voter } from './primary-check.js';
import type { Reply } from './protocol.js';
import { Replication, type ReplicaPolicy } from './replication.js';
import { scriptFor, type Script } from './script.js';
import { isBeingReplaced, type View } from './sentinel-views.js';
import { assertSameServer, readFacts, type ServerFacts } from './server-facts.js';

/** What every link of a store needs. */
export interface LinkSettings extends ConnectionSettings {
  readonly context: StoreContext;
  readonly prefix: string;
  readonly replicas: ReplicaPolicy;
  /** Where grants and evictions are pushed, if they are. */
  readonly news: { readonly channel: string; onMessage(channel: string, message: string): void } | undefined;
}

/**
 * The connections to one server, for as long as all of them last. Any failure ends the whole link, so that on a live
 * one, requests run in order, exactly once, and no push has been missed.
 */
export class ServerLink {
  /** Resolves when the link is subscribed and knows its server. */
  readonly ready: Promise<ServerLink>;
  readonly onFailure = new Set<(cause: Error) => void>();
  readonly replication = new Replication(this);
  /** Only where sentinels or a Cluster can replace the server. */
  readonly primaryCheck: PrimaryCheck | undefined;
  readonly commands: RedisConnection;
  readonly subscriber: RedisConnection | undefined;
  facts: ServerFacts = { identity: '', named: false, hasReplica: false, evictsExpiringKeys: true };
  /** Once the link has failed: whether its server only closed a connection, as for being idle, and still answered. */
  serverStayed = Promise.resolve(false);
  failure: Error | undefined;
  private readonly connections = new Set<RedisConnection>();
  private readonly script: Script;
  private scriptSent = false;
  private scriptWasMissing: Promise<boolean> | undefined;
  private probedAtMonoMs = 0;

  constructor(
    private readonly makeClient: (options: RedisOptions) => Redis,
    readonly settings: LinkSettings,
    votersOn?: (link: ServerLink) => Voter[],
    /** Only under Sentinel. */
    private readonly askSentinels?: (link: ServerLink) => Promise<View[]>,
  ) {
    this.primaryCheck = votersOn && new PrimaryCheck(this, () => votersOn(this));
    // A deposed primary goes on taking writes for a while, so we must hear of a fail-over from the sentinels.
    this.commands = this.addConnection({ failoverDetector: true });
    this.subscriber = settings.news && this.addConnection();
    this.script = scriptFor(this.commands.client.options.db ?? 0, settings.prefix);
    this.ready = this.open().catch((error: unknown) => Promise.reject(this.fail(error)));
  }

  /** One more connection, not yet connected, that ends the link when it fails. */
  addConnection(options?: RedisOptions, silenceMs = this.settings.silenceMs): RedisConnection {
    const client = this.makeClient({ ...SINGLE_USE, connectTimeout: 2 * this.settings.silenceMs, ...options });
    const connection = new RedisConnection(client, { ...this.settings, silenceMs }, (cause, isSilent) => {
      if (!isSilent && connection !== this.subscriber) this.askIfServerStayed();
      this.fail(cause);
    });
    this.connections.add(connection);
    return connection;
  }

  /** Runs the script. */
  run(keys: string[], args: string[], nowMonoMs = this.settings.clock.now()): Promise<Reply> {
    // Probing only beside real work keeps an idle process silent.
    if (nowMonoMs - this.probedAtMonoMs >= this.settings.silenceMs / 2) this.probe();
    const { scriptSent, script } = this;
    this.scriptSent = true;
    const all = [scriptSent ? script.sha : script.source, `${keys.length}`, ...keys, ...args];
    return this.commands.callWithText(scriptSent ? 'evalsha' : 'eval', all);
  }

  /** Whether the script was missing from the cache, which a restart empties. Ask before the first `run`. */
  forgotScript(key: string): Promise<boolean> {
    return (this.scriptWasMissing ??= this.commands.call('evalsha', [this.script.sha, 1, key]).then(
      () => false,
      (error: Error) => error.message.startsWith('NOSCRIPT') || Promise.reject(this.fail(error)),
    ));
  }

  /** Whether the server refuses a script on both of these keys. */
  separates(first: string, second: string): Promise<boolean> {
    return this.commands.call('eval', ['return 0', 2, first, second]).then(
      () => false,
      (error: Error) => isCrossSlot(error) || Promise.reject(this.fail(error)),
    );
  }

  /** Ends the link. Returns the first cause, which is the one that explains the rest. */
  fail(thrown: unknown): Error {
    if (this.failure) return this.failure;
    const failure = (this.failure = toError(thrown));
    for (const connection of this.connections) connection.close();
    for (const listener of [...this.onFailure]) listener(failure);
    return failure;
  }

  /** The driver's options hold the password. */
  [inspect.custom](): string {
    return '[Redis link]';
  }

  private async open(): Promise<ServerLink> {
    const { news, clock } = this.settings;
    this.replication.prepare();
    await Promise.all([this.commands.connect(), this.subscriber?.connect()]);
    this.subscriber?.client.on('message', (channel: string, message: string) => {
      if (!this.failure) news?.onMessage(channel, message);
    });
    const [facts] = await Promise.all([
      readFacts(this.commands),
      news && this.subscriber?.call('subscribe', [news.channel]),
    ]);
    this.probedAtMonoMs = clock.now();
    await this.learn(facts);
    await this.checkLonePrimary();
    if (this.failure) throw this.failure;
    return this;
  }

  /** A sentinel that was cut off with the primary still names it. A Cluster primary that is cut off stops by itself. */
  private async checkLonePrimary(): Promise<void> {
    const { primaryCheck, replication, settings } = this;
    if (!primaryCheck || settings.isCluster || settings.replicas.acks === 0 || replication.needed) return;
    // Before the vote, which a fail-over that ends in between then decides.
    const views = this.failure ? [] : ((await this.askSentinels?.(this)) ?? []);
    if (isBeingReplaced(views, this.facts, settings.silenceMs)) throw new CutOffError();
    if ((await primaryCheck.vote()) === undefined) throw new CutOffError();
  }

  /** Notices a new replica or policy, a promotion under an open connection, and a subscription that has gone silent. */
  private probe(): void {
    this.probedAtMonoMs = this.settings.clock.now();
    const check = (facts: ServerFacts): Promise<void> => {
      assertSameServer(this.facts, facts);
      return this.learn(facts);
    };
    const facts = this.facts.named ? readFacts(this.commands) : Promise.resolve(this.facts);
    Promise.all([facts.then(check), this.subscriber?.call('ping')]).catch((error: unknown) => this.fail(error));
  }

  private learn(facts: ServerFacts): Promise<void> {
    this.facts = facts;
    // Fair locks can do without an expiry. The simple lock, which has no subscriber, cannot.
    const { activePolicy: policy } = facts;
    if (policy !== undefined && !(this.subscriber && facts.evictsExpiringKeys)) {
      this.settings.context.warn(
        `Redis has maxmemory-policy ${policy}, so when it is full it may drop a held lock and let a second holder in. ` +
          'Set noeviction, or give locks a server of their own.',
      );
    }
    return this.replication.look();
  }

  /** Without INFO, a reconnect would pass for a fail-over. A server's `timeout` spares subscribers, so ours can tell. */
  private askIfServerStayed(): void {
    const { subscriber, settings } = this;
    if (this.failure || this.facts.named || !this.replication.needed || !subscriber) return;
    this.connections.delete(subscriber);
    this.serverStayed = timeLimit(settings.clock, settings.silenceMs, subscriber.call('ping'))
      .then(Boolean, () => false)
      .finally(() => subscriber.close());
  }
}

import { isRefusal } from './clients.js';
import type { Link, LinkWatcher } from './link.js';
import type { Result } from './protocol.js';
import type { Router } from './router.js';

/** One operation of the script. If the link fails first, `done` is never called. */
export interface Operation {
  readonly key: string;
  readonly text: string;
  done(result: Result, sentAtMonoMs: number): void;
}

/** What every shard of a store needs. */
export interface ShardSettings {
  readonly router: Router;
  readonly leaseMs: number;
  /** The end of the script's header: who we are, and how the names of channels start. */
  readonly process: string;
  readonly channels: string;
}

/** Hears how a shard fares. */
export interface ShardListener {
  /** Whatever was sent before and is unanswered will stay so. */
  onReady(): void;
  /** The server may have lost claims. */
  onRebirth(): void;
  /** `lasting` is unset for the first failure, which a reconnect usually mends at once. */
  onFailure(cause: Error, lasting: boolean): void;
  onAnswer(): void;
}

/** With a burst in several calls, the server works on one while we handle the answer to another. */
const MOST_OPERATIONS = 32;

/** The script's news when it only freed locks. */
const DID_NOT_LOOK = -1;

const LONGEST_RETRY_MS = 250;

/** The keys that share a meta hash, and so one script call. It sends each tick's operations together, and reconnects. */
export class Shard implements LinkWatcher {
  link: Link | undefined;
  /** When the server last began afresh. Replies and pushes from an earlier life count for nothing. */
  born = '0';
  /** Whether the server has answered on this link. Until then, `born` may be that of its predecessor. */
  answered = false;
  private longestLease = '0';
  private header = '';
  private operations: Operation[] = [];
  /** Rises with each failure, so that late replies from before it are ignored. */
  private generation = 0;
  private failures = 0;
  /** Set from a failure that may have been a fail-over or a restart, until the next answer. */
  private mayHaveLost = false;
  private lastLink: Link | undefined;
  /** How many of the calls that went out on connecting are still unanswered. */
  private onTrial = 0;
  /** When the last of those was answered. */
  private provedAtMonoMs = Infinity;
  private retry: NodeJS.Timeout | undefined;
  private closed = false;

  constructor(
    readonly metaKey: string,
    private readonly settings: ShardSettings,
    private readonly listener: ShardListener,
  ) {
    void this.connect();
  }

  /** Sends `operation` at the end of this tick. Only for a shard that has a link. */
  send(operation: Operation): void {
    if (this.operations.push(operation) === 1) process.nextTick(flush, this);
  }

  flush(): void {
    const { operations } = this;
    this.operations = [];
    for (let first = 0; first < operations.length; first += MOST_OPERATIONS) {
      this.run(operations.length <= MOST_OPERATIONS ? operations : operations.slice(first, first + MOST_OPERATIONS));
    }
  }

  onLinkDown(cause: Error): void {
    const { link } = this;
    link?.watchers.delete(this);
    this.mayHaveLost ||= link?.replication.needed ?? false;
    this.answered = false;
    this.link = undefined;
    this.operations = [];
    this.generation++;
    if (this.closed) return;
    // A link that fails right after its first answers, as when there is no room for its WAIT, has not recovered.
    if (performance.now() - this.provedAtMonoMs > LONGEST_RETRY_MS) this.failures = 0;
    this.provedAtMonoMs = Infinity;
    const delayMs = Math.min(this.failures * 25, LONGEST_RETRY_MS, this.settings.leaseMs / 20);
    this.retry = setTimeout(() => void this.connect(), delayMs);
    this.listener.onFailure(cause, this.failures++ > 0 || isRefusal(cause));
  }

  close(): void {
    this.closed = true;
    clearTimeout(this.retry);
  }

  private async connect(): Promise<void> {
    let link: Link;
    try {
      link = await this.settings.router.linkFor(this.metaKey);
      if (link.failure) throw link.failure;
    } catch (error) {
      return this.onLinkDown(this.settings.router.explain(error));
    }
    if (this.closed) return;
    this.link = link;
    link.watchers.add(this);
    this.mayHaveLost ||= link !== this.lastLink && link.forgotScript && this.born !== '0';
    this.lastLink = link;
    // A call that only frees locks does not look at the server, and would use up the sign of an empty script cache.
    this.writeHeader(link, this.mayHaveLost);
    this.run([]);
    this.writeHeader(link);
    this.listener.onReady();
    this.onTrial = 1 + Math.ceil(this.operations.length / MOST_OPERATIONS);
  }

  private writeHeader({ facts }: Link, suspectsPromotion = false): void {
    const server = facts.named ? facts.identity : suspectsPromotion ? '!' : '?';
    const { leaseMs, process, channels } = this.settings;
    this.header = `${this.born} ${this.longestLease} ${leaseMs} ${server} ${process}\n${channels}`;
  }

  private run(operations: readonly Operation[]): void {
    const { link, generation } = this;
    if (!link) return;
    const args = [String(operations.length + 1), this.metaKey];
    for (const { key } of operations) args.push(key);
    args.push(this.header);
    for (const { text } of operations) args.push(text);
    // Read before sending: the store starts the lease at some later moment, so we always give up before it does.
    const sentAtMonoMs = performance.now();
    link.run(args).then(
      (results) => {
        if (generation === this.generation) this.receive(link, operations, results, sentAtMonoMs);
      },
      (error: unknown) => {
        if (generation !== this.generation) return;
        const cause = this.settings.router.explain(error);
        this.onLinkDown(cause);
        this.settings.router.suspect(link, cause);
      },
    );
  }

  private learn(link: Link, news: Result | undefined): void {
    this.mayHaveLost = false;
    this.answered = true;
    if (typeof news !== 'string') return;
    [this.born = '0', this.longestLease = '0'] = news.split(' ');
    this.writeHeader(link);
  }

  private receive(link: Link, operations: readonly Operation[], results: Result[], sentAtMonoMs: number): void {
    const [news] = results;
    const bornBefore = this.born;
    // A call that works beside one that keeps failing must not reset the back-off.
    if (this.onTrial > 0 && --this.onTrial === 0) this.provedAtMonoMs = performance.now();
    if (news !== DID_NOT_LOOK) this.learn(link, news);
    if (this.onTrial === 0) this.listener.onAnswer();
    operations.forEach((operation, index) => operation.done(results[index + 1] ?? 0, sentAtMonoMs));
    if (bornBefore !== '0' && bornBefore !== this.born) this.listener.onRebirth();
  }
}

function flush(shard: Shard): void {
  shard.flush();
}

import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { LockBackendError, LockError, quote, toError } from '../../common/errors.js';
import { timeLimit } from '../../store/clock.js';
import type { LockBackend, LockStore, Owner, StoreContext } from '../../store/contract.js';
import { Outages } from '../../store/outages.js';
import { detach } from '../context/scope.js';
import type { Runtime } from './runtime.js';

/** One application's use of one back end: the opened store, and whether it answers. */
export class Connection {
  /** The back end as messages name it. */
  readonly title: string;
  outages = new Outages();
  /** How long the store took over its latest answer, so that a slow link can be told from a silent one. */
  answerMs = 0;
  /** When it last said who holds a key, for a wait that was about to end. */
  lookupAnsweredAtMonoMs = -Infinity;
  private outageSeenAtMonoMs = -Infinity;
  /** When the open store first answered. The time before that went into connecting. */
  private connectedAtMonoMs: number | undefined;
  private opened: LockStore | undefined;
  /** The owner of the open store. What an earlier store reports while it closes is of no interest. */
  private owner: Owner | undefined;
  private readonly warned = new Set<string>();
  private claimCount = 0;

  constructor(
    readonly name: string,
    readonly backend: LockBackend,
    readonly runtime: Runtime,
  ) {
    this.title = name === 'default' || name === backend.type ? quote(backend.type) : `${quote(name)} (${backend.type})`;
    this.open();
  }

  /** After the application has closed, an idle store is closed too, and this opens it again for a late call. */
  get store(): LockStore {
    return this.opened ?? this.open();
  }

  nextClaimId(): string {
    if (!this.opened) this.open();
    return `${this.owner?.id}.${(++this.claimCount).toString(36)}`;
  }

  /** Keeps the store open until the result is called. */
  retain(): () => void {
    const { runtime } = this;
    let retained = true;
    runtime.requests++;
    return () => {
      if (!retained) return;
      retained = false;
      runtime.requests--;
      runtime.noteEnd();
    };
  }

  async closeStore(): Promise<void> {
    const { opened } = this;
    if (!this.runtime.closed) this.opened = undefined;
    this.owner = this.connectedAtMonoMs = undefined;
    this.outages = new Outages();
    await opened?.close();
  }

  noteAnswer(askedAtMonoMs: number, nowMonoMs: number): void {
    // A request that waited for an outage to end says nothing about the link.
    if (askedAtMonoMs >= this.outageSeenAtMonoMs) this.answerMs = nowMonoMs - askedAtMonoMs;
  }

  /** The error for a store that could not do `action`. */
  unreachable(action: string, cause: Error, key?: string): LockBackendError {
    return new LockBackendError(
      `Cannot ${action}: the lock back end ${this.title} failed (${cause.message}). Check the store and the link to it.`,
      { key, cause },
    );
  }

  /** Makes one request that is not a claim, bounded by a lease. */
  async ask<T>(action: string, request: (store: LockStore) => Promise<T>, key?: string): Promise<T> {
    const { settings, clock } = this.runtime;
    const release = this.retain();
    try {
      const boxed = request(this.usableStore()).then((result) => ({ result }));
      const answer = await timeLimit(clock, settings.leaseMs, boxed);
      if (!answer) throw this.outages.causeFor() ?? new Error(`no answer in ${settings.leaseMs} ms`);
      return answer.result;
    } catch (error) {
      throw error instanceof LockError ? error : this.unreachable(action, toError(error), key);
    } finally {
      release();
    }
  }

  /** Also measures the link, which a request such as `list` cannot: that may be many round trips. */
  async ping(): Promise<void> {
    const { clock } = this.runtime;
    const askedAtMonoMs = clock.now();
    await this.ask('reach the store', (store) => store.ping());
    this.noteAnswer(Math.max(askedAtMonoMs, this.connectedAtMonoMs ?? -Infinity), clock.now());
  }

  private usableStore(): LockStore {
    if (this.runtime.closed) throw new Error('the LockService has been closed');
    return this.store;
  }

  private open(): LockStore {
    if (this.runtime.closed) throw new LockBackendError('The LockService has been closed.');
    const owner = { id: randomBytes(10).toString('hex'), host: hostname(), pid: process.pid };
    this.owner = owner;
    // Sockets and timers keep the scope that they were made in.
    return (this.opened = detach(() => this.backend.open(this.makeContext(owner))));
  }

  private makeContext(owner: Owner): StoreContext {
    const { logger, settings, clock } = this.runtime;
    return {
      owner,
      clock,
      leaseMs: settings.leaseMs,
      renewEveryMs: Math.floor(settings.leaseMs / 4),
      reportOutage: (cause, part, isRefusal) => {
        if (this.owner !== owner) return;
        this.outageSeenAtMonoMs = clock.now();
        if (!this.outages.begin(cause, part)) return;
        const state = isRefusal
          ? `refuses requests (${cause.message}). Calls fail until that is mended.`
          : `is unreachable (${cause.message}). It is tried until it answers.`;
        logger.warn(`The lock back end ${this.title} ${state}`);
      },
      reportRecovery: (part) => {
        if (this.owner !== owner) return;
        this.connectedAtMonoMs ??= clock.now();
        if (this.outages.end(part)) logger.log(`The lock back end ${this.title} answers again.`);
      },
      warn: (message) => {
        if (this.warned.has(message)) return;
        this.warned.add(message);
        logger.warn(message);
      },
    };
  }
}

import { type Abortable, follow, unfollow } from '../../common/abort.js';
import { describeValue, LockBackendError, LockTimeoutError, LockUsageError, quote } from '../../common/errors.js';
import { closedError } from '../../core/application/shutdown.js';
import { currentLock } from '../../core/context/scope.js';
import type { LockOptions } from '../../core/types/options.js';
import type { Clock, Timer } from '../../store/clock.js';
import type { RecipeBackend } from './recipe-backend.js';
import type { Change, RecordView, Updated } from './record-view.js';
import type { RecipeTarget } from './target.js';

/** The options that every recipe takes, with the meaning that they have for a lock. */
export type RecipeOptions = Pick<LockOptions, 'wait' | 'signal' | 'backend' | 'label' | 'template'>;

/** The names in `RecipeOptions`. */
export const RECIPE_OPTION_NAMES = ['wait', 'signal', 'backend', 'label', 'template'];

/** `RecipeOptions`, checked. */
export interface CallSettings extends Pick<RecipeOptions, 'signal' | 'label' | 'template'> {
  readonly waitMs: number;
}

/** A request that was sent near the end of `wait` gets this long, so that a short `wait` never blames a healthy store. */
const PATIENCE_MS = 1000;
const CHECK_EVERY_MS = 250;

const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** Throws unless the work that a recipe was given is a function. */
export function checkWork(method: string, work: unknown): void {
  if (typeof work === 'function') return;
  throw new LockUsageError(`The work given to ${method} is ${describeValue(work)}. Expected a function.`);
}

/** One call of a recipe: its record and its lock, under one deadline and one signal. */
export class RecipeCall {
  readonly clock: Clock;
  private readonly askedAtMonoMs: number;

  constructor(
    readonly backend: RecipeBackend,
    readonly target: RecipeTarget,
    readonly settings: CallSettings,
    /** `close()` turns it away. It lets holders finish, and the steps that follow a recipe's work. */
    private readonly endsAtClose = currentLock() === undefined,
  ) {
    this.clock = backend.clock;
    this.askedAtMonoMs = this.clock.now();
  }

  /** The same for all calls of this application that use one record. */
  get id(): string {
    return `${this.backend.name}\0${this.target.name}`;
  }

  /** What is left of `wait`. */
  get leftMs(): number {
    return Math.max(0, this.askedAtMonoMs + this.settings.waitMs - this.clock.now());
  }

  /** Why the store cannot be reached, if that is known. */
  get failure(): Error | undefined {
    return this.backend.failureOf(this.target);
  }

  /** A further step on the same record, which this call's deadline and signal do not end. */
  next(waitMs: number, signal?: AbortSignal): RecipeCall {
    return new RecipeCall(this.backend, this.target, { ...this.settings, waitMs, signal }, false);
  }

  /** Counts as a call under way, which a shutdown waits for, until the returned function is called. */
  delayShutdown(): () => void {
    const { runtime } = this.backend.connection;
    const { askedAtMonoMs } = this;
    // `close()` reaches the call through its own signal.
    const wait = {
      key: this.target.key,
      backend: this.backend.name,
      askedAtMonoMs,
      fromHolder: true,
      ended: false,
      abort(): void {},
    };
    const place = runtime.waiters.add(wait);
    return () => {
      runtime.waiters.remove(place);
      runtime.noteEnd();
    };
  }

  /** Tells `events$` how the call went. */
  report(outcome: string): void {
    this.backend.report(this.target, this.settings, outcome, this.clock.now() - this.askedAtMonoMs);
  }

  /** Runs the steps before a recipe's work, and reports it if the store or the deadline ends them. */
  async reportingErrors<T>(steps: Promise<T>, hasStarted = (): boolean => false): Promise<T> {
    try {
      return await steps;
    } catch (error) {
      if (error instanceof LockTimeoutError && !hasStarted()) this.report('timeout');
      if (error instanceof LockBackendError && !hasStarted()) this.report('failed');
      throw error;
    }
  }

  /** Throws if the call's signal has aborted, or the service is closed. */
  throwIfCancelled(): void {
    this.settings.signal?.throwIfAborted();
    if (this.endsAtClose && this.backend.closing.aborted) throw closedError(this.target.key);
  }

  /** Applies `change` to the record. */
  async update<State, Result>(change: Change<State, Result>): Promise<Updated<Result>> {
    this.throwIfCancelled();
    const { done, cancel } = this.backend.recordOf(this.target).update(change);
    try {
      return await this.answer(done);
    } finally {
      cancel();
    }
  }

  /** What `look` finds in the record. */
  async read<State, Result>(look: (view: RecordView<State>) => Result): Promise<Result> {
    return (await this.update((view: RecordView<State>) => ({ result: look(view) }))).result;
  }

  /** Applies `change` after each write and at expiry, until it has a result. Gives `undefined` when `wait` ends. */
  async waitFor<State, Result>(change: Change<State, Result | undefined>): Promise<Updated<Result> | undefined> {
    let wake = (): void => undefined;
    let endWatch: (() => void) | undefined;
    try {
      for (let isLast = this.settings.waitMs === 0; ;) {
        const changed = new Promise<boolean>((resolve) => (wake = () => resolve(true)));
        const updated = await this.update(change);
        if (updated.result !== undefined) return updated as Updated<Result>;
        if (isLast) return undefined;
        endWatch ??= this.backend.recordOf(this.target).watch(() => wake());
        const { record, nowMs } = updated;
        const expiresInMs = record ? Math.min(record.expiresAtMs - nowMs, LONGEST_TIMER_MS) : Infinity;
        const { leftMs } = this;
        // The read after the deadline tells a state that never came from a store that went silent.
        const timedOut = !(await this.pause(Math.min(leftMs, expiresInMs), changed)) && leftMs <= expiresInMs;
        isLast = timedOut || leftMs === 0;
      }
    } finally {
      endWatch?.();
    }
  }

  /** Gives what `event` gives, or `undefined` after `ms`. */
  pause<T>(ms: number, event?: Promise<T>): Promise<T | undefined> {
    return this.race<T | undefined>(event, (resolve) => {
      const timer = ms <= LONGEST_TIMER_MS ? this.clock.setTimeout(() => resolve(undefined), Math.ceil(ms)) : undefined;
      return () => this.clock.clearTimeout(timer);
    });
  }

  /** Waits for an answer of the store, and rejects with `LockBackendError` if there is none in time. */
  answer<T>(request: Promise<T>): Promise<T> {
    const { waitMs } = this.settings;
    // A try has no deadline, so it gives a store that is slow a lease, and one that is down the time to reconnect.
    const [ifDownMs, ifSlowMs] = waitMs === 0 ? [PATIENCE_MS, this.backend.leaseMs] : [0, PATIENCE_MS];
    return this.race(request, (_, reject) => {
      let timer: Timer | undefined;
      const check = (afterMs: number, waitedMs: number): void => {
        timer = this.clock.setTimeout(() => {
          if (waitedMs >= ifSlowMs || (waitedMs >= ifDownMs && this.failure)) reject(this.unreachable());
          else check(CHECK_EVERY_MS, waitedMs + CHECK_EVERY_MS);
        }, afterMs);
      };
      const firstMs = Math.ceil(Math.max(this.leftMs, Math.min(ifDownMs, ifSlowMs)));
      if (firstMs !== Infinity) check(firstMs, firstMs);
      return () => this.clock.clearTimeout(timer);
    });
  }

  /** The error for a store that did not answer. */
  unreachable(): LockBackendError {
    const { recipe, key } = this.target;
    const cause = this.failure ?? new Error('it did not answer in time');
    return this.backend.unreachable(`use the ${recipe} record ${quote(key)}`, cause, key);
  }

  /** Settles with `event`, with the timer that `startTimer` sets, or when the call is cancelled. */
  private async race<T>(
    event: Promise<T> | undefined,
    startTimer: (resolve: (value: T) => void, reject: (error: unknown) => void) => () => void,
  ): Promise<T> {
    const { signal } = this.settings;
    const signals = [signal ?? [], this.endsAtClose ? this.backend.closing : []].flat();
    let member: Abortable | undefined;
    let stopTimer: (() => void) | undefined;
    try {
      return await new Promise<T>((resolve, reject) => {
        event?.then(resolve, reject);
        this.throwIfCancelled();
        member = { abort: (reason) => reject(signal?.aborted ? reason : closedError(this.target.key)) };
        for (const each of signals) follow(each, member);
        stopTimer = startTimer(resolve, reject);
      });
    } finally {
      stopTimer?.();
      if (member) for (const each of signals) unfollow(each, member);
    }
  }
}

import { inspect } from 'node:util';
import { LockLostError, LockUsageError, quote } from '../../common/errors.js';
import type { LockMode } from '../../store/contract.js';
import type { Call } from '../application/call.js';
import { type Awaiting, findAwaiting } from '../context/awaiting.js';
import { trustedEnclosures } from '../context/inherit.js';
import {
  currentScope,
  detach,
  type Enclosure,
  enclosuresIn,
  isNested,
  openLinks,
  runInside,
  type Scope,
  without,
} from '../context/scope.js';
import type { Lock } from '../types/lock.js';
import type { LossListener, ReentryFrame, SharedHold } from './reentry-frame.js';

/** The locks of a scope that have not been released, innermost first. */
export function locksIn(scope: Scope): HeldLock[] {
  return enclosuresIn<HeldLock>(scope, 'lock');
}

/** The handle of one call: a frame for each of its keys. Its fields are private so that loggers do not walk them. */
export class HeldLock implements Lock, LossListener, Enclosure {
  readonly key: string;
  readonly keys: readonly string[];
  readonly mode: LockMode;
  readonly backend: string;
  readonly #call: Call;
  readonly #holds: readonly SharedHold[];
  #frames: readonly ReentryFrame[];
  #open = true;
  #loss: LockLostError | undefined;
  #controller: AbortController | undefined;
  #lossListeners: Set<() => void> | undefined;
  #freeing: Promise<void> | undefined;

  constructor(call: Call, keys: readonly [string, ...string[]], frames: readonly ReentryFrame[]) {
    this.key = keys[0];
    this.keys = keys;
    this.mode = call.mode;
    this.backend = call.connection.name;
    this.#call = call;
    this.#frames = frames;
    this.#holds = frames.map(({ hold }) => hold);
    for (const frame of frames) frame.listener = this;
  }

  get kind(): 'lock' {
    return 'lock';
  }

  get call(): Call {
    return this.#call;
  }

  /** In the order of `keys`. A hold outlasts this handle while an outer call or a transaction has it too. */
  get holds(): readonly SharedHold[] {
    return this.#holds;
  }

  /** In the order of `keys`, until the release. */
  get frames(): readonly ReentryFrame[] {
    return this.#frames;
  }

  get token(): bigint {
    return this.tokenFor(this.key);
  }

  get leaseMs(): number {
    return this.#call.connection.runtime.settings.leaseMs;
  }

  get signal(): AbortSignal {
    if (!this.#controller) {
      this.#controller = new AbortController();
      if (this.#loss) this.#controller.abort(this.#loss);
    }
    return this.#controller.signal;
  }

  /** For the library's own use, to hear of a loss without the cost of an `AbortSignal`. */
  get lossListeners(): Set<() => void> {
    return (this.#lossListeners ??= new Set());
  }

  /** Not yet released. It may have been lost. */
  get open(): boolean {
    return this.#open;
  }

  /** Why the lock was lost before its release, if it was. */
  get loss(): LockLostError | undefined {
    if (this.#open) for (const hold of this.#holds) hold.check();
    return this.#loss;
  }

  tokenFor(key: string): bigint {
    const token = this.#holds[this.keys.indexOf(key)]?.token;
    if (token !== undefined) return token;
    throw new LockUsageError(`This lock has no key ${quote(key)}. Its keys are ${this.keys.map(quote).join(', ')}.`, {
      key,
    });
  }

  assertHeld(): void {
    const { loss, key } = this;
    if (loss) throw loss;
    if (this.#open) return;
    throw new LockLostError(`The lock ${quote(key)} was released. Finish the work before the release.`, { key });
  }

  release(): Promise<void> {
    if (this.#open) {
      // A deadline that passed during the work counts, even if no timer has fired.
      for (const hold of this.#holds) hold.check();
    }
    // Asked again, since a listener to the loss may have released the lock just now.
    if (this.#open) {
      this.#open = false;
      this.#freeing = this.#free(this.#frames);
      this.#frames = [];
    }
    return this.#freeing ?? Promise.resolve();
  }

  async run<T>(fn: (lock: Lock) => T): Promise<Awaited<T>> {
    this.assertHeld();
    let result: Awaited<T>;
    try {
      // It appears only once, since a leader's method may schedule its own next run for as long as the term lasts.
      result = await this.use(
        without(currentScope(), (enclosure) => enclosure === this),
        fn,
      );
    } catch (error) {
      throw this.lossOr(error);
    }
    const { loss } = this;
    if (loss) throw loss;
    return result;
  }

  /** `runBody` for a handle that is otherwise bare. */
  async use<T>(outer: Scope, fn: (lock: Lock) => T): Promise<Awaited<T>> {
    this.countUsers(1);
    try {
      return await this.runBody(outer, fn);
    } finally {
      this.countUsers(-1);
    }
  }

  /** Runs `fn` as this lock's holder, inside `outer`. */
  runBody<T>(outer: Scope, fn: (lock: Lock) => T): T | Promise<Awaited<T>> {
    return isNested(outer) ? this.#runNestedBody(outer, fn) : runInside(undefined, this, () => fn(this));
  }

  /** Work that begins or ends under the lock. A closed application takes back a handle that has none. */
  countUsers(change: 1 | -1): void {
    for (const hold of this.#holds) hold.users += change;
  }

  /** What a call rejects with when its work threw `error`. */
  lossOr(error: unknown): unknown {
    const { loss } = this;
    if (!loss || error instanceof LockLostError) return error;
    return new LockLostError(loss.message, { key: loss.key, cause: error });
  }

  /** Whether it has, or had, a key as the store knows it. */
  has(storedKey: string): boolean {
    return this.#holds.some(({ key }) => key === storedKey);
  }

  /** The frame that `call` would re-enter for `key`, if this lock has one. */
  frameFor(call: Call, key: string): ReentryFrame | undefined {
    const sameQueue = call.connection === this.#call.connection && call.kind === this.#call.kind;
    return sameQueue && this.#open ? this.#frames.find(({ hold }) => hold.key === key) : undefined;
  }

  onLoss(error: LockLostError): void {
    this.#loss ??= error;
    for (const listener of this.#lossListeners ?? []) detach(listener);
    if (this.#controller) this.interrupt(error);
  }

  /** Aborts the signal. By itself that only asks the holder to stop, and the lock stays held. */
  interrupt(reason: LockLostError): void {
    const controller = (this.#controller ??= new AbortController());
    // Listeners run right here, and must not pass for the call that happened to notice the loss.
    detach(() => controller.abort(reason));
  }

  toJSON(): object {
    const { key, keys, mode, backend } = this;
    return { key, keys, mode, backend, token: String(this.token), held: this.#open && !this.loss };
  }

  [inspect.custom](): string {
    return `Lock ${inspect(this.toJSON())}`;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }

  async #runNestedBody<T>(outer: Scope, fn: (lock: Lock) => T): Promise<Awaited<T>> {
    const enclosures = openLinks(outer).flatMap(({ enclosure }) => (enclosure.kind === 'inheritance' ? [] : enclosure));
    const upToNearestLock = enclosures.slice(0, enclosures.findIndex(({ kind }) => kind === 'lock') + 1 || undefined);
    const awaitedBy: Awaiting = await findAwaiting(upToNearestLock);
    // An outer lock may have been lost while this one was awaited, and the body counts on both.
    for (const enclosure of trustedEnclosures({ enclosure: this, outer, awaitedBy })) {
      const loss = enclosure.kind === 'lock' && (enclosure as HeldLock).loss;
      if (loss) throw loss;
    }
    return await runInside(outer, this, () => fn(this), awaitedBy);
  }

  /** Gives a promise only if there is an answer of the store to wait for. */
  #free(frames: readonly ReentryFrame[]): Promise<void> | undefined {
    const holds: SharedHold[] = [];
    const answers: Promise<void>[] = [];
    // All are closed before any is awaited, so that they share a round trip.
    for (const frame of frames) {
      const answer = frame.close();
      if (!answer) continue;
      holds.push(frame.hold);
      answers.push(answer);
    }
    const answered: Promise<unknown> | undefined = answers.length > 1 ? Promise.all(answers) : answers[0];
    return answered?.then(() => {
      // The store's answer may say that the claim had been evicted.
      for (const { loss } of holds) if (loss) this.onLoss(loss);
      // A promise remembers the scope that made it. Kept, it would chain every run of a method that schedules itself.
      this.#freeing = undefined;
    });
  }
}

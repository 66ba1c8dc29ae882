import type { Observable } from 'rxjs';
import { describeValue, LockUsageError, quote } from '../common/errors.js';
import { checkKey, checkPrefix, isRecipeKey, orderKeys, scopeKey } from '../common/keys.js';
import { checkOptionNames } from '../common/values.js';
import { type Clock, systemClock } from '../store/clock.js';
import type { ClaimInfo, LockMode, LockState, LockStore, LockTarget } from '../store/contract.js';
import { withBatchedCallers } from './acquiring/key-state.js';
import { take } from './acquiring/take.js';
import {
  type Access,
  ACQUIRE_OPTION_NAMES,
  type Call,
  INSPECT_OPTION_NAMES,
  type Keys,
  kindOf,
  LOCK_OPTION_NAMES,
  readCall,
  recipeOf,
} from './application/call.js';
import { Connection } from './application/connection.js';
import { Runtime } from './application/runtime.js';
import { readSettings, unknownBackend } from './application/settings.js';
import { Shutdown } from './application/shutdown.js';
import { awaitedByCallback } from './context/inherit.js';
import { runLocked } from './run-locked.js';
import type { LockEvent } from './types/events.js';
import type { Lock } from './types/lock.js';
import type {
  AcquireOptions,
  DistributedLockOptions,
  InspectOptions,
  LockKeys,
  LockLogger,
  LockOptions,
} from './types/options.js';

/** Work to run under a lock. */
export type LockedWork<T> = (lock: Lock) => T;

const EXCLUSIVE: Access = { mode: 'exclusive' };
const READ: Access = { mode: 'read' };
const WRITE: Access = { mode: 'write' };
const NO_OPTIONS: InspectOptions = {};

/** A key as the store knows it, which no caller from outside can pass. */
class StoredKey {
  constructor(readonly key: string) {}
}

/** The locks of one application. It knows neither Nest nor any store. */
export class Locker {
  /** What happens to this application's locks. It completes when the service or its application has closed. */
  readonly events$: Observable<LockEvent>;
  /** The names of the back ends. A lone `backend` is named `'default'`. */
  readonly backendNames: readonly string[];
  readonly #runtime: Runtime;
  readonly #connections = new Map<string, Connection>();
  readonly #shutdown: Shutdown;

  constructor(options: DistributedLockOptions, logger: LockLogger, clock: Clock = systemClock) {
    const runtime = new Runtime(readSettings(options), logger, clock);
    this.#runtime = runtime;
    this.events$ = runtime.events.asObservable();
    this.backendNames = [...runtime.settings.backends.keys()];
    try {
      for (const [name, backend] of runtime.settings.backends) {
        this.#connections.set(name, new Connection(name, backend, runtime));
      }
    } catch (error) {
      // The stores that did open would keep a process alive that failed to boot.
      for (const connection of this.#connections.values()) void connection.closeStore();
      throw error;
    }
    this.#shutdown = new Shutdown(runtime, [...this.#connections.values()]);
  }

  /** The settings, logger and events, for the recipes that a subclass adds. */
  protected get runtime(): Runtime {
    return this.#runtime;
  }

  /** Runs `fn` under the exclusive lock of a key, or of several, and returns its result. */
  withLock<T>(keys: LockKeys, fn: LockedWork<T>, options?: LockOptions): Promise<Awaited<T>> {
    return this.#run(keys, fn, options, EXCLUSIVE) as Promise<Awaited<T>>;
  }

  /** Runs `fn` beside other readers, with writers kept out. */
  withReadLock<T>(keys: LockKeys, fn: LockedWork<T>, options?: LockOptions): Promise<Awaited<T>> {
    return this.#run(keys, fn, options, READ) as Promise<Awaited<T>>;
  }

  /** Runs `fn` with readers and other writers kept out. */
  withWriteLock<T>(keys: LockKeys, fn: LockedWork<T>, options?: LockOptions): Promise<Awaited<T>> {
    return this.#run(keys, fn, options, WRITE) as Promise<Awaited<T>>;
  }

  /** Runs `fn` as one of at most `permits` holders. */
  withSemaphore<T>(keys: LockKeys, permits: number, fn: LockedWork<T>, options?: LockOptions): Promise<Awaited<T>> {
    return this.#run(keys, fn, options, { mode: 'semaphore', permits }) as Promise<Awaited<T>>;
  }

  /** Runs `fn` if the lock is free, and gives `undefined` if it is busy. It waits only if `options.wait` says so. */
  tryWithLock<T>(keys: LockKeys, fn: LockedWork<T>, options?: AcquireOptions): Promise<Awaited<T> | undefined> {
    return this.#run(keys, fn, options, undefined, true);
  }

  /** Takes a lock that you release yourself, or with `await using`. */
  async acquire(keys: LockKeys, options: AcquireOptions = NO_OPTIONS): Promise<Lock> {
    return (await awaitedByCallback(take(this.#readCall(options, undefined, false), this.#readKeys(keys)))) as Lock;
  }

  /** Like `acquire`, but gives `undefined` if the lock is busy. It waits only if `options.wait` says so. */
  async tryAcquire(keys: LockKeys, options: AcquireOptions = NO_OPTIONS): Promise<Lock | undefined> {
    return await awaitedByCallback(take(this.#readCall(options, undefined, true), this.#readKeys(keys)));
  }

  /** Who holds a key and who waits for it, across all processes. Only another application's batch shows as one. */
  async inspect(key: string, options: InspectOptions = NO_OPTIONS): Promise<LockState> {
    const [connection, target] = this.#readTarget(key, options);
    const state = await connection.ask(`inspect ${quote(key)}`, (store) => store.inspect(target, true), key);
    return withBatchedCallers(connection, target, state);
  }

  /** Evicts the holders of a key, tells them, and gives who they were. They may still be at work when the next enters. */
  async forceRelease(key: string, options: InspectOptions = NO_OPTIONS): Promise<ClaimInfo[]> {
    const [connection, target] = this.#readTarget(key, options);
    const action = `release ${quote(key)}`;
    // For a store whose `evict` names nobody. A simple back end may be able to evict and not to inspect.
    const before = await connection
      .ask(action, (store) => store.inspect(target, false), key)
      .catch((error: unknown) => (error instanceof LockUsageError ? undefined : Promise.reject(error)));
    const evicted = await connection.ask(action, (store) => store.evict(target), key);
    return Array.isArray(evicted) ? evicted : (before?.holders ?? []);
  }

  /** The locks and semaphores in use whose key starts with `prefix`, across all processes, sorted by key. */
  async list(prefix = '', options: Pick<LockOptions, 'backend'> = NO_OPTIONS): Promise<LockTarget[]> {
    const scope = scopeKey(this.#runtime.settings.scope?.(), '');
    const start = scope + checkPrefix(prefix);
    checkOptionNames('list()', options, ['backend']);
    const targets = await this.connectionOf(options.backend).ask('list locks', (store) => store.list(start));
    const before = (a: LockTarget, b: LockTarget): boolean => (a.key === b.key ? a.kind < b.kind : a.key < b.key);
    return targets
      .filter(({ key }) => !isRecipeKey(key))
      .map(({ key, kind }) => ({ key: key.slice(scope.length), kind }))
      .sort((a, b) => (before(a, b) ? -1 : 1));
  }

  /** Resolves if the back end answers, and rejects with `LockBackendError` if not. */
  async ping(backend?: string): Promise<void> {
    await this.connectionOf(backend).ping();
  }

  /** Throws what a call with these options would be refused with, so that a mistake can fail the boot. */
  check(options: AcquireOptions, mode: LockMode = 'exclusive'): void {
    checkOptionNames('a lock call', options, ACQUIRE_OPTION_NAMES);
    readCall(this.connectionOf(options.backend), { mode, permits: options.permits ?? 1 }, options, false);
  }

  /** The opened store of a back end, for tools that share its connection. */
  storeOf(backend?: string): LockStore {
    return this.connectionOf(backend).store;
  }

  /**
   * Ends leaderships, rejects waiters, gives running holders `shutdownTimeout` to finish, and closes the stores for
   * good. In an application, Nest's shutdown hooks take its place.
   */
  close(): Promise<void> {
    return this.#shutdown.close();
  }

  /** How the locks end when an application does. */
  protected get shutdown(): Shutdown {
    return this.#shutdown;
  }

  protected connectionOf(name = this.#runtime.settings.defaultBackend): Connection {
    const connection = this.#connections.get(name);
    if (!connection) throw unknownBackend(name, this.backendNames);
    return connection;
  }

  /** A user's key as the store knows it: checked, and with the running call's `scope` before it. */
  protected scoped(key: string): string {
    return scopeKey(this.#runtime.settings.scope?.(), checkKey(key));
  }

  /** Runs `fn` under a key that is taken as it is: no check, and no scope. */
  protected withStoredKey<T>(
    key: string,
    fn: LockedWork<T>,
    options: AcquireOptions,
    optional: boolean,
  ): Promise<Awaited<T> | undefined> {
    return this.#run(new StoredKey(key), fn, options, undefined, optional);
  }

  /** Without `access`, the options give it. */
  #run<T>(
    keys: LockKeys | StoredKey,
    fn: LockedWork<T>,
    options: AcquireOptions = NO_OPTIONS,
    access: Access | undefined,
    optional = false,
  ): Promise<Awaited<T> | undefined> {
    try {
      if (typeof fn !== 'function') {
        throw new LockUsageError(`The work to run under the lock is ${describeValue(fn)}. Expected a function.`);
      }
      return awaitedByCallback(runLocked(this.#readCall(options, access, optional), this.#readKeys(keys), fn));
    } catch (error) {
      // Not an async function, whose promise would cost each call a microsecond.
      return Promise.reject(error);
    }
  }

  #readKeys(keys: LockKeys | StoredKey): Keys {
    if (keys instanceof StoredKey) return { given: [keys.key], stored: [keys.key] };
    const given = orderKeys(keys);
    const scope = this.#runtime.settings.scope?.();
    return { given, stored: scope === undefined ? given : given.map((key) => scopeKey(scope, key)) };
  }

  #readCall(options: AcquireOptions, access: Access | undefined, optional: boolean): Call {
    checkOptionNames('a lock call', options, access ? LOCK_OPTION_NAMES : ACQUIRE_OPTION_NAMES);
    return readCall(this.connectionOf(options.backend), access ?? recipeOf(options), options, optional);
  }

  #readTarget(key: string, options: InspectOptions): [Connection, LockTarget] {
    checkOptionNames('inspect() or forceRelease()', options, INSPECT_OPTION_NAMES);
    return [this.connectionOf(options.backend), { key: this.scoped(key), kind: kindOf(options) }];
  }
}

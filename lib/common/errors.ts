/** The base of every error of this library. Match on the class or on `code`; messages may change. */
export abstract class LockError extends Error {
  abstract readonly code: string;
  /** The key that the error is about, if there is one. */
  readonly key: string | undefined;

  constructor(message: string, options: LockErrorOptions = {}) {
    super(message, options.cause === undefined ? undefined : { cause: options.cause });
    this.name = new.target.name;
    this.key = options.key;
  }
}

/** What a `LockError` carries besides its message. */
export interface LockErrorOptions {
  readonly key?: string;
  readonly cause?: unknown;
}

/** The key stayed busy for all of `wait`. That call's work did not run. */
export class LockTimeoutError extends LockError {
  readonly code: 'LOCK_TIMEOUT' | 'LOCK_RATE_LIMIT' = 'LOCK_TIMEOUT';
}

/** The call was chosen to give up, to end a cycle of waits. Its work did not run, or its fenced transaction was undone. */
export class LockDeadlockError extends LockTimeoutError {}

/** The lock ended before the work did. The work may have been applied, unless it was fenced. */
export class LockLostError extends LockError {
  readonly code = 'LOCK_LOST';
}

/** The store is unreachable or refused the request, or the service has been closed. That call's work did not run. */
export class LockBackendError extends LockError {
  readonly code = 'LOCK_BACKEND';
}

/** This process already has `maxWaiters` callers waiting. That call's work did not run. */
export class LockOverloadError extends LockError {
  readonly code = 'LOCK_OVERLOAD';
}

/** The key is empty, too long or not text, or a part of its template is missing. That call's work did not run. */
export class LockKeyError extends LockError {
  readonly code = 'LOCK_KEY';
}

/** The library was set up or called in a way that cannot work. */
export class LockUsageError extends LockError {
  readonly code = 'LOCK_USAGE';
}

/** Narrows what a `catch` received. */
export function toError(thrown: unknown): Error {
  return thrown instanceof Error ? thrown : new Error(String(thrown), { cause: thrown });
}

/** Starts the keys that recipes lock, so that no user's key meets one. It is part of the stored format. */
export const RECIPE_PREFIX = '\0recipe\0';

/** A key as messages show it. */
export function quote(key: string): string {
  return JSON.stringify(key.startsWith(RECIPE_PREFIX) ? key.slice(RECIPE_PREFIX.length) : key);
}

/** A wrong value as messages show it. A URL or an object is only named, since it may hold a password. */
export function describeValue(value: unknown): string {
  if (typeof value === 'string' && /:\/\/|:.*@/s.test(value.slice(0, 1000))) return 'a URL';
  if (typeof value === 'string') return quote(value.length > 60 ? `${value.slice(0, 60)}…` : value);
  if (typeof value === 'function') return 'a function';
  if (typeof value !== 'object' || value === null) return String(value);
  if (Array.isArray(value)) return 'an array';
  const className = (value.constructor as { name?: string } | undefined)?.name;
  return className && className !== 'Object' ? `an instance of ${className}` : 'an object';
}

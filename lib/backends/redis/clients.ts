import { Redis, type Cluster, type RedisOptions } from 'ioredis';
import { describeValue, LockUsageError, toError } from '../../core/errors.js';

/** Any ioredis client. It is matched by shape, so that one from another copy of ioredis fits too. */
export interface RedisClient {
  readonly isCluster: boolean;
  duplicate(...args: never[]): unknown;
  defineCommand(...args: never[]): unknown;
}

/** A `redis://` or `rediss://` URL, ioredis options, or the application's own ioredis client or Cluster. */
export type RedisSource = string | RedisOptions | RedisClient;

/** A client whose settings are copied for connections of our own. It is never used itself. */
export type Template = Redis | Cluster;

const ADDRESS_OPTIONS = ['host', 'port', 'path', 'sentinels'] as const;

/** Errors that another try would only repeat. */
const REFUSAL = /^(WRONGPASS|NOAUTH|NOPERM|CROSSSLOT|ERR (invalid password|DB index|unknown command))/;

function isClient(source: unknown): source is Template {
  const { duplicate, defineCommand } = (source ?? {}) as Partial<RedisClient>;
  return typeof duplicate === 'function' && typeof defineCommand === 'function';
}

function isOptions(source: unknown): source is RedisOptions {
  // TypeORM's options have a host and a port too.
  if (typeof source !== 'object' || source === null || 'type' in source) return false;
  return ADDRESS_OPTIONS.some((name) => Boolean((source as RedisOptions)[name]));
}

export function isCluster(template: Template): template is Cluster {
  return template.isCluster;
}

/** Checks `source` without connecting, or throws a `LockUsageError`. */
export function readSource(source: unknown): Template {
  if (isClient(source)) return source;
  if (isOptions(source)) return new Redis({ ...source, lazyConnect: true });
  const url = typeof source === 'string' ? source.trim() : '';
  if (/^rediss?:\/\/./.test(url) && URL.canParse(url)) return new Redis(url, { lazyConnect: true });
  // A mistyped URL may hold a password, so it is not repeated.
  const given = url === '' ? describeValue(source) : 'text that is not a Redis URL';
  throw new LockUsageError(
    `The Redis back end was given ${given}. Expected a URL such as 'redis://127.0.0.1:6379', ioredis options with ` +
      'a host, port, path or sentinels, or an ioredis client.',
  );
}

/**
 * Settings for a connection that lives once. Left to itself, ioredis queues and resends commands, which would replay
 * claims that their callers have long given up.
 */
export function singleUseOptions(silenceMs: number): RedisOptions {
  return {
    lazyConnect: true,
    keyPrefix: '',
    retryStrategy: null,
    reconnectOnError: null,
    enableOfflineQueue: false,
    enableReadyCheck: false,
    enableAutoPipelining: false,
    autoResendUnfulfilledCommands: false,
    showFriendlyErrorStack: false,
    stringNumbers: false,
    commandTimeout: undefined,
    socketTimeout: silenceMs,
    connectTimeout: 2 * silenceMs,
    disconnectTimeout: 0,
    role: 'master',
    sentinelRetryStrategy: () => null,
    sentinelCommandTimeout: silenceMs,
    // A deposed primary goes on taking writes for a while, so we must hear of a fail-over from the sentinels.
    failoverDetector: true,
  };
}

/** A copy of a driver's error without the command that it carries, which for a login holds the password. */
export function redact(thrown: unknown): Error {
  const { message, code } = toError(thrown) as NodeJS.ErrnoException;
  // A server that does not know a command repeats its arguments.
  const text = message.replace(/, with args beginning with.*/s, '') || code || 'the connection failed';
  return Object.assign(new Error(text), code === undefined ? {} : { code });
}

/** Whether the server turned us away for good, so that waiting for it is pointless. */
export function isRefusal(error: Error): boolean {
  return REFUSAL.test(error.message);
}

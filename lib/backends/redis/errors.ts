import { LockBackendError, toError } from '../../common/errors.js';

/** The code that starts a server's error, which ioredis may quote at the end of its own. */
const CODE = /(?:^|Last error: )([A-Z]+) /;

/** The kinds of error that another try would only repeat. `ERR` is for what the server does not take, or a script's error. */
const PERMANENT_CODES = new Set(['ERR', 'WRONGPASS', 'NOAUTH', 'NOPERM', 'DENIED', 'WRONGTYPE', 'CROSSSLOT']);

/** States that pass, and that come under `ERR`: from inside a script, a full server, a demoted primary or a proxy. */
const PASSING =
  /\b(READONLY|NOREPLICAS|MISCONF|OOM|MASTERDOWN|CLUSTERDOWN|TRYAGAIN|LOADING|BUSY)\b|cluster is down|non local key|max number of clients|used with replica|internal error|upstream|time(d )?out|unavailable/;

/** A missing right, as each version words it inside and outside a script. Most do not say which right. */
const FORBIDDEN = /no permissions|user executing the script|ACL failure/i;

/** The error for a reply that another try would only repeat. */
export function permanentError(text: string): LockBackendError {
  const cure =
    "; the user needs the rights in the manual's ACL line, with ~ and & patterns that match the prefix and any " +
    'keyPrefix, and ACL LOG shows what was refused';
  return new LockBackendError(FORBIDDEN.test(text) ? text + cure : text);
}

/** Whether a script was refused because its keys are in different slots. */
export const isCrossSlot = (error: unknown): boolean => /\bCROSSSLOT\b/.test(toError(error).message);

/** Whether a command was refused because its key has other data. */
export const isWrongType = (error: Error): boolean => error.message.startsWith('WRONGTYPE ');

/** The error of a request that comes after `close`. */
export const closedError = (): Error => new Error('the connection was closed at shutdown');

/**
 * A copy of a driver's error without the command that it carries, which for a login holds the password. It is a
 * `LockBackendError` if waiting cannot cure it.
 */
export function readError(thrown: unknown, isCluster: boolean): Error {
  if (thrown instanceof LockBackendError) return thrown;
  const { message, code } = toError(thrown) as NodeJS.ErrnoException;
  // A server that does not know a command repeats its arguments.
  const text = message.replace(/, with args beginning with.*/s, '') || code || 'the connection failed';
  if (!isCluster && text.startsWith('MOVED ')) {
    return new LockBackendError('this server is a node of a Redis Cluster, so the back end needs an ioredis Cluster');
  }
  if (PERMANENT_CODES.has(CODE.exec(text)?.[1] ?? '') && !PASSING.test(text)) return permanentError(text);
  return Object.assign(new Error(text), code === undefined ? {} : { code });
}

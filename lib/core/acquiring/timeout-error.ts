import type { ClaimInfo } from '../../store/contract.js';
import type { Call } from '../application/call.js';
import { LockTimeoutError, quote } from '../../common/errors.js';
import { INHERIT_ADVICE } from '../context/awaiting.js';

/** Who was in the way: another branch of the same call, a holder in its context, or the holders as far as known. */
export type Blockers =
  'branch' | 'own context' | { readonly holders: readonly ClaimInfo[]; readonly heldHere: boolean };

/** How many holders a message names. */
export const HOLDERS_NAMED = 3;

function describeHolder({ host, pid, label, since }: ClaimInfo): string {
  const process = pid === undefined ? host : `${host} pid ${pid}`;
  return `${process}${label === undefined ? '' : ` (${quote(label)})`} since ${since.toJSON()}`;
}

function explain(blockers: Blockers): string {
  if (blockers === 'branch') {
    return 'This process holds it, and another branch of the same call is inside. Raise "wait", or run them in turn.';
  }
  if (blockers === 'own context') {
    return `This process holds it, further up this call's own async context. The holder ${INHERIT_ADVICE}`;
  }
  const { holders, heldHere } = blockers;
  const named = holders.slice(0, HOLDERS_NAMED).map(describeHolder);
  if (holders.length > HOLDERS_NAMED) named.push('more');
  const who = named.length > 0 ? `It is held by ${named.join(', ')}. ` : '';
  const advice = heldHere
    ? 'The holder is this process, and may be waiting for this call. If it is, wrap the call in inherit(), or in ' +
      'lock.run() for a lock from acquire(). Otherwise, raise'
    : 'Raise';
  return `${who}${advice} "wait" or shorten the work under the lock.`;
}

/** The error of a call whose key stayed busy. */
export function timeoutError({ kind, limits }: Call, key: string, blockers: Blockers): LockTimeoutError {
  const what = limits.waitMs === 0 ? 'is busy' : `stayed busy for ${limits.waitMs} ms`;
  return new LockTimeoutError(`The ${kind} ${quote(key)} ${what}. ${explain(blockers)}`, { key });
}

/** The error of a call whose time ran out just as it asked for a further key. */
export function earlierKeysError({ limits }: Call, key: string): LockTimeoutError {
  return new LockTimeoutError(
    `The keys before ${quote(key)} took all ${limits.waitMs} ms of the wait. Raise "wait", or take fewer keys at once.`,
    { key },
  );
}

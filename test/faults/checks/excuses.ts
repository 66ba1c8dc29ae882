import { entriesOf, type Entry } from '../history.js';
import type { Belief, Call, Finding } from './calls.js';

/** The callers of one batch share a claim, and their tokens differ only in the lowest six bits. */
const sameClaim = (a: Belief, b: Belief) => a.worker === b.worker && a.token / 64n === b.token / 64n;

/**
 * The two exceptions that the promises state, for the beliefs about one key. Either takes a claim away behind its
 * holder's back, and covers that holder for at most one lease. Gives why `stale` may hold beside or after `other`.
 */
export function excusesFor(history: readonly Entry[], calls: readonly Call[], leaseMs: number) {
  const firstHeldAt = new Map<string, number>();
  for (const { worker, entered } of calls) {
    if (entered) firstHeldAt.set(worker, Math.min(entered.at, firstHeldAt.get(worker) ?? Infinity));
  }
  const [evictions, forgettings] = [entriesOf(history, 'evicted'), entriesOf(history, 'forgot')];
  return (stale: Belief, other: Belief, all: readonly Belief[]): Finding['excuse'] => {
    const staleUntil = Math.max(stale.from, stale.to);
    const wasEvicted = evictions.some(
      ({ key, from, at }) =>
        key === stale.key &&
        other.from > from &&
        staleUntil < at + leaseMs &&
        !sameClaim(stale, other) &&
        all.some((belief) => sameClaim(belief, stale) && belief.from < from),
    );
    if (wasEvicted) return 'evicted';
    const wasForgotten = forgettings.some(
      ({ from, at }) =>
        stale.askedAt < at &&
        other.from > from &&
        staleUntil < at + leaseMs &&
        // A process that knew the server before must notice, and wait the old leases out.
        firstHeldAt.get(other.worker)! >= from,
    );
    return wasForgotten ? 'forgot' : undefined;
  };
}

export type Excuses = ReturnType<typeof excusesFor>;

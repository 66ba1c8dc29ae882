import { beliefsByKey, callsOf } from '../faults/checks/calls.js';
import { checkOverlap, checkPermits, checkTokens } from '../faults/checks/exclusion.js';
import type { Excuses } from '../faults/checks/excuses.js';
import type { Entry as SuiteEntry } from '../faults/history.js';
import { checkFairness } from './checks/fairness.js';
import { checkCalls, checkDeadlines, type LockCall } from './checks/locks.js';
import { checkRecipes } from './checks/recipes.js';
import { entriesOf, type Entry, type Finding, type Setup } from './history.js';

/** The two exceptions. The simulated store says which claims it took, and each is excused for at most a lease. */
function excusesFor(history: readonly Entry[], leaseMs: number): Excuses {
  const taken = new Map(entriesOf(history, 'taken').map((entry) => [BigInt(entry.token), entry]));
  return (stale, other) => {
    const entry = taken.get(stale.token / 64n);
    if (!entry || stale.token / 64n === other.token / 64n) return undefined;
    return other.from > entry.at && Math.max(stale.from, stale.to) < entry.at + leaseMs ? entry.why : undefined;
  };
}

/** Judges the history of a whole run. */
export function check(history: readonly Entry[], setup: Setup): Finding[] {
  const calls = callsOf(history as SuiteEntry[]) as LockCall[];
  const excuses = excusesFor(history, setup.leaseMs);
  const own = calls.filter(({ waitMs }) => waitMs !== undefined);
  return [
    ...beliefsByKey(calls).flatMap((beliefs) =>
      [checkOverlap, checkPermits, checkTokens].flatMap((each) => [...each(beliefs, excuses)]),
    ),
    ...checkDeadlines(calls, history, setup),
    ...checkCalls(own, history, setup),
    ...checkFairness(own, history, setup),
    ...checkRecipes(history, setup),
    ...entriesOf(history, 'leftover').map(({ at, what }) => ({ check: 'leftovers', at, text: `${what} was left` })),
    ...entriesOf(history, 'crashed').map(({ at, worker, output }) => {
      return { check: 'errors', at, text: `${worker} crashed: ${output}` };
    }),
  ].sort((a, b) => a.at - b.at);
}

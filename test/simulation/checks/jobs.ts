import { tick } from '../../faults/checks/recipes/shared-rules.js';
import { IN_DOUBT, INTERVAL_MS } from '../history.js';
import { stretched } from '../world.js';
import { byStart, endOf, type Rule, succeeded } from './uses.js';

/**
 * A leader's tick also starts at least once, if a process that no fault is near has come to it. It is lost only with a
 * leader that had come to it too, and may have written it down.
 */
export const leaderTick: Rule = function* (uses, conditions) {
  yield* tick(uses, conditions);
  const { faultsOf, hasDrained, isAfterFault } = conditions;
  const witness = uses.find((use) => succeeded(use) && !hasDrained(use.worker, endOf(use)));
  if (!witness || uses.some(({ worked }) => worked)) return;
  const to = Math.max(...uses.map((use) => use.returned?.at ?? Infinity));
  if (uses.some((use) => faultsOf(use.worker, use.at, to).length > 0 || hasDrained(use.worker, to))) return;
  // A candidate whose mark expires just before its place in the election looks like one of version 0.1.
  if (uses.some(({ at, returned }) => returned?.value === IN_DOUBT && isAfterFault(at, to))) return;
  yield [endOf(witness), `nobody ran ${witness.key}, though ${uses.map(({ call }) => call).join(', ')} came to it`];
};

/** Runs start an interval apart, and a call is skipped only for a run that is recent or going on. */
export const interval: Rule = function* (uses, { kept, faultsOf, tripOf }) {
  const runs = byStart(uses);
  for (const [index, run] of runs.entries()) {
    const before = runs[index - 1];
    if (!before || !kept(Math.min(before.at, run.at), run.worked!.at)) continue;
    // A run begins when the store is asked for its time, a read and a write before the work starts.
    const begunAt = Math.max(before.at, before.worked!.at - 4 * tripOf(before.worker, before.at, before.worked!.at));
    if (stretched(run.worked!.at - begunAt) >= INTERVAL_MS) continue;
    yield [
      run.worked!.at,
      `${run.call} started ${Math.round(run.worked!.at - before.worked!.at)} ms after ${before.call}`,
    ];
  }
  for (const use of uses.filter((each) => succeeded(each) && !each.worked)) {
    const [from, to] = [use.at - INTERVAL_MS, endOf(use)];
    // Each of these has run, or may have written down a run that a fault then kept from starting.
    const others = uses.filter((other) => other !== use && other.at < to && endOf(other) > from);
    if (others.some((other) => other.worked || faultsOf(other.worker, other.at, endOf(other)).length > 0)) continue;
    if (faultsOf(use.worker, from, to).length === 0) yield [to, `${use.call} was skipped, and nobody else ran`];
  }
};

import { beliefsByKey, type Call, callsOf, type Finding } from './checks/calls.js';
import { checkOverlap, checkPermits, checkTokens } from './checks/exclusion.js';
import { excusesFor } from './checks/excuses.js';
import { checkExercise } from './checks/exercise.js';
import { checkProgress, type Goal, type Recovery } from './checks/progress.js';
import { checkRecipes } from './checks/recipes/check.js';
import { usesOf } from './checks/recipes/uses.js';
import { checkUpdates, lostUpdates } from './checks/updates.js';
import { entriesOf, type Entry } from './history.js';

export interface Verdict {
  /** Broken promises. A run passes if there are none. */
  violations: Finding[];
  /** What would be violations, but for an exception that the promises state. */
  excused: Finding[];
  recoveries: Recovery[];
  /** How often each kind of work succeeded. */
  exercised: Record<string, number>;
  counts: Record<'faults' | 'holds' | 'losses' | 'acknowledged' | 'lostUpdates' | 'refused' | 'refusedByToken', number>;
}

/** What a call may fail with when things go wrong around it. */
const EXPECTED_CODES = ['LOCK_TIMEOUT', 'LOCK_BACKEND', 'LOCK_LOST'];

/** No process crashes, every call ends, and none ends with an error that says something untrue. */
function* checkErrors(history: readonly Entry[], calls: readonly Call[]): Generator<Finding> {
  const finding = (at: number, text: string): Finding => ({ check: 'errors', at, text });
  const crashes = entriesOf(history, 'crashed');
  const dead = new Set([...crashes, ...entriesOf(history, 'killed')].map(({ worker }) => worker));
  for (const { at, worker, output } of crashes) yield finding(at, `${worker} did not end cleanly: ${output}`);
  for (const { at, call, worker, entered, ended } of calls) {
    if (!ended && !dead.has(worker)) yield finding(at, `${call} never ended`);
    if (ended?.code === undefined) continue;
    if (!EXPECTED_CODES.includes(ended.code)) yield finding(ended.at, `${call} failed with ${ended.message}`);
    else if (entered && ended.code !== 'LOCK_LOST') yield finding(ended.at, `${call} ran, and got ${ended.code}`);
  }
}

/** Judges the history of a whole run. */
export function check(history: readonly Entry[], goals: readonly Goal[], leaseMs: number): Verdict {
  const [final] = entriesOf(history, 'final');
  if (!final) throw new Error('The history has no final state: the run did not end.');
  const calls = callsOf(history);
  const counters = Object.entries(final.counters);
  const excuses = excusesFor(history, calls, leaseMs);
  const progress = checkProgress(history, calls, goals, leaseMs);
  const uses = usesOf(history);
  const exercise = checkExercise(history, calls, uses);
  const findings: Finding[] = [
    ...counters.flatMap(([key, counter]) => [...checkUpdates(key, counter, calls)]),
    ...beliefsByKey(calls).flatMap((beliefs) =>
      [checkOverlap, checkPermits, checkTokens].flatMap((each) => [...each(beliefs, excuses)]),
    ),
    ...checkRecipes(history, uses),
    ...exercise.findings,
    ...progress.findings,
    ...final.leftovers.map((name): Finding => ({ check: 'leftovers', at: final.at, text: `${name} was left over` })),
    ...checkErrors(history, calls),
  ].sort((a, b) => a.at - b.at);
  const count = (matches: (call: Call) => unknown) => calls.filter(matches).length;
  return {
    violations: findings.filter(({ excuse }) => !excuse),
    excused: findings.filter(({ excuse }) => excuse),
    recoveries: progress.recoveries,
    exercised: exercise.exercised,
    counts: {
      faults: entriesOf(history, 'fault').length,
      holds: count(({ entered }) => entered),
      losses: count(({ ended }) => ended?.code === 'LOCK_LOST'),
      acknowledged: count(({ acknowledged }) => acknowledged),
      lostUpdates: new Set(counters.flatMap(([key, counter]) => lostUpdates(key, counter, calls))).size,
      refused: count(({ refused }) => refused),
      refusedByToken: count(({ refused }) => refused?.byToken),
    },
  };
}

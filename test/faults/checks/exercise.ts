import { entriesOf, type Entry } from '../history.js';
import type { WorkKind } from '../work-kinds.js';
import type { Call, Finding } from './calls.js';
import { succeeded, type Use } from './recipes/uses.js';

/** A run of this many faults is long enough for each kind of work to succeed among them, and not only after them. */
const LONG_RUN_FAULTS = 20;

const ran = (use: Use) => use.worked !== undefined;

/** What a call of a recipe counts as, and when it has done what it is for. */
const RECIPES: Record<string, [WorkKind, (use: Use) => boolean]> = {
  once: ['results of once', succeeded],
  'rate-limit': ['grants of a rate limit', ran],
  reservation: ['reservations', ran],
  'reservation resume': ['tickets resumed elsewhere', ({ returned }) => returned?.value !== undefined],
  'latch wait': ['latches passed', succeeded],
  barrier: ['barriers passed', succeeded],
  tick: ['ticks run', ran],
};

/** Each piece of work that succeeded, with the time at which it began. */
function* successes(calls: readonly Call[], uses: readonly Use[]): Generator<{ kind: WorkKind; at: number }> {
  for (const { kind, entered, acknowledged } of calls) {
    if (kind && (kind.startsWith('updates') ? acknowledged : entered)) yield { kind, at: entered!.at };
  }
  for (const use of uses) {
    const [kind, hasSucceeded] = RECIPES[use.recipe] ?? [];
    if (kind && hasSucceeded!(use)) yield { kind, at: use.at };
  }
}

/** Counts the work of each kind that the run was to have. A check that had nothing to judge would prove nothing. */
export function checkExercise(history: readonly Entry[], calls: readonly Call[], uses: readonly Use[]) {
  const faults = entriesOf(history, 'fault');
  const lastFaultAt = faults.at(-1)?.at ?? 0;
  const all = [...successes(calls, uses)];
  const exercised: Record<string, number> = {};
  const findings: Finding[] = [];
  for (const kind of entriesOf(history, 'planned').flatMap(({ kinds }) => kinds)) {
    const times = all.filter((each) => each.kind === kind).map(({ at }) => at);
    exercised[kind] = times.length;
    const lack = (when: string) => findings.push({ check: 'exercise', at: lastFaultAt, text: `no ${kind} ${when}` });
    if (!times.some((at) => at > lastFaultAt)) lack('after the last fault');
    if (faults.length >= LONG_RUN_FAULTS && !times.some((at) => at < lastFaultAt)) lack('among the faults');
  }
  return { exercised, findings };
}

import { entriesOf, type Entry, type EntryOf } from '../history.js';
import type { Call, Finding } from './calls.js';

/** Work that must go on: an acknowledged update of a key, or an entry in one mode. */
export type Goal = { key: string } & ({ update: true } | { mode: string });

export interface Recovery {
  step: number;
  /** Until the last goal was met. `Infinity` if one never was. */
  ms: number;
  last: string;
}

/** How long it took from `clear` until its workers had met every goal, and each of them had got a lock. */
export function recoveryOf(clear: EntryOf<'clear'>, calls: readonly Call[], goals: readonly Goal[]): Recovery {
  const since = calls.filter(
    ({ worker, entered }) => entered && entered.before > clear.at && clear.workers.includes(worker),
  );
  const first = (timeOf: (call: Call) => number | false | undefined) =>
    since.reduce((soonest, call) => Math.min(soonest, timeOf(call) || Infinity), Infinity) - clear.at;
  const waits = [
    ...goals.map((goal) =>
      'mode' in goal
        ? {
            last: `a ${goal.mode} holder of ${goal.key}`,
            ms: first(({ keys, mode, entered }) => keys.includes(goal.key) && mode === goal.mode && entered!.at),
          }
        : {
            last: `an update of ${goal.key}`,
            ms: first((call) => call.keys.includes(goal.key) && call.acknowledged?.at),
          },
    ),
    ...clear.workers.map((name) => ({
      last: `any lock for ${name}`,
      ms: first(({ worker, entered }) => worker === name && entered!.at),
    })),
  ];
  return { step: clear.step, ...waits.reduce((a, b) => (b.ms > a.ms ? b : a)) };
}

/** Work goes on within two leases of the way being clear. */
export function checkProgress(
  history: readonly Entry[],
  calls: readonly Call[],
  goals: readonly Goal[],
  leaseMs: number,
) {
  const recoveries: Recovery[] = [];
  const findings: Finding[] = [];
  for (const clear of entriesOf(history, 'clear')) {
    const recovery = recoveryOf(clear, calls, goals);
    const { step, ms, last } = recovery;
    recoveries.push(recovery);
    if (ms <= 2 * leaseMs) continue;
    const text = `after step ${step}, ${last} ${ms === Infinity ? 'never came' : `took ${Math.round(ms)} ms`}`;
    findings.push({ check: 'progress', at: clear.at, text });
  }
  return { recoveries, findings };
}

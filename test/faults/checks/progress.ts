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

const callsSince = (clear: EntryOf<'clear'>, calls: readonly Call[]) =>
  calls.filter(({ worker, entered }) => entered && entered.before > clear.at && clear.workers.includes(worker));

const metAt = (goal: Goal, { keys, mode, entered, acknowledged }: Call) =>
  keys.includes(goal.key) && ('mode' in goal ? mode === goal.mode && entered!.at : acknowledged?.at);

/** How long it took from `clear` until its workers had met every goal, and each of them had got a lock. */
export function recoveryOf(clear: EntryOf<'clear'>, calls: readonly Call[], goals: readonly Goal[]): Recovery {
  const since = callsSince(clear, calls);
  const first = (timeOf: (call: Call) => number | false | undefined) =>
    since.reduce((soonest, call) => Math.min(soonest, timeOf(call) || Infinity), Infinity) - clear.at;
  const waits = [
    ...goals.map((goal) => ({
      last: 'mode' in goal ? `a ${goal.mode} holder of ${goal.key}` : `an update of ${goal.key}`,
      ms: first((call) => metAt(goal, call)),
    })),
    ...clear.workers.map((name) => ({
      last: `any lock for ${name}`,
      ms: first(({ worker, entered }) => worker === name && entered!.at),
    })),
  ];
  return { step: clear.step, ...waits.reduce((a, b) => (b.ms > a.ms ? b : a)) };
}

/** The keys of the goals that are still to be met. */
export function unmetKeys(clear: EntryOf<'clear'>, calls: readonly Call[], goals: readonly Goal[]): string[] {
  const since = callsSince(clear, calls);
  return goals.filter((goal) => !since.some((call) => metAt(goal, call))).map(({ key }) => key);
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

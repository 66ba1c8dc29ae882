import { entriesOf } from './history.js';
import type { RunResult } from './run.js';
import { describeStep, FAULTS } from './schedule.js';

export interface Row {
  title: string;
  result: RunResult;
}

const MOST_SHOWN = 12;
const STALL_MATTERS_MS = 10_000;

function table(rows: (string | number)[][]): string {
  const cells = rows.map((row) => row.map((cell) => cell.toLocaleString('en-US')));
  const widths = cells[0]!.map((_, column) => Math.max(3, ...cells.map((row) => row[column]!.length)));
  const [head, ...body] = cells.map((row) => row.map((cell, column) => cell.padEnd(widths[column]!)));
  return [head!, widths.map((width) => '-'.repeat(width)), ...body].map((row) => `| ${row.join(' | ')} |`).join('\n');
}

const inLeases = (ms: number, leaseMs: number) => (ms === Infinity ? 'never' : (ms / leaseMs).toFixed(1));

const COLUMNS: Record<string, (result: RunResult) => number> = {
  Faults: ({ counts }) => counts.faults,
  Holds: ({ counts }) => counts.holds,
  'Told of a loss': ({ counts }) => counts.losses,
  'Updates acknowledged': ({ counts }) => counts.acknowledged,
  'Updates lost': ({ counts }) => counts.lostUpdates,
  'Stale writes refused': ({ counts }) => counts.refused,
  'Of those, by token': ({ counts }) => counts.refusedByToken,
  'Excused: forgot': ({ excused }) => excused.filter(({ excuse }) => excuse === 'forgot').length,
  'Excused: evicted': ({ excused }) => excused.filter(({ excuse }) => excuse === 'evicted').length,
  Violations: ({ violations }) => violations.length,
};

/** The counts of each run, in Markdown. The total leaves the controls out. */
export function figuresTable(runs: Row[], controls: Row[]): string {
  const line = (title: string, rows: Row[]) => [
    title,
    ...Object.values(COLUMNS).map((count) => rows.reduce((sum, { result }) => sum + count(result), 0)),
  ];
  const lines = (rows: Row[]) => rows.map((row) => line(row.title, [row]));
  const total = runs.length > 1 ? [line('**All**', runs)] : [];
  return table([['Back end', ...Object.keys(COLUMNS)], ...lines(runs), ...total, ...lines(controls)]);
}

/** The median and the longest recovery from each kind of fault, in leases, in Markdown. */
export function recoveryTable(runs: Row[], leaseMs: number): string {
  const cell = ({ steps, recoveries }: RunResult, kind: string) => {
    const times = steps
      .filter((step) => step.kind === kind)
      .map(({ number }) => Math.max(...recoveries.filter(({ step }) => step === number).map(({ ms }) => ms)))
      .filter((ms) => ms >= 0)
      .sort((a, b) => a - b);
    return times.length ? `${inLeases(times[times.length >> 1]!, leaseMs)} / ${inLeases(times.at(-1)!, leaseMs)}` : '';
  };
  const body = FAULTS.map((kind) => [kind, ...runs.map(({ result }) => cell(result, kind))]);
  return table([['Fault', ...runs.map(({ title }) => title)], ...body.filter((row) => row.slice(1).some(Boolean))]);
}

/** Why a run did not go as it should: each violation, under the step during which it happened. */
export function explain({ violations, blows, steps, aborted, historyDir }: RunResult): string {
  const faults = entriesOf(blows, 'fault');
  const lines = violations.slice(0, MOST_SHOWN).map(({ check, at, text }) => {
    const fault = faults.findLast((each) => each.at <= at);
    const during = fault ? `step ${describeStep(steps[fault.step - 1]!)}, on ${fault.victim}` : 'before any fault';
    const stall = entriesOf(blows, 'stalled').find((each) => each.at > at && each.from < at + STALL_MATTERS_MS);
    const note = stall ? `; the runner itself stalled for ${Math.round(stall.at - stall.from)} ms` : '';
    return `- ${check} at ${Math.round(at)}: ${text} (${during}${note})`;
  });
  if (violations.length > MOST_SHOWN) lines.push(`- and ${violations.length - MOST_SHOWN} more`);
  if (aborted) lines.push(`- broken off${steps.length ? ` in step ${describeStep(steps.at(-1)!)}` : ''}: ${aborted}`);
  return [...lines, ...(historyDir ? [`The history is in ${historyDir}`] : [])].join('\n');
}

import { availableParallelism, cpus, totalmem } from 'node:os';
import type { Settings } from './arguments.js';
import { entriesOf } from './history.js';
import type { Plan } from './plans.js';
import type { RunResult } from './run.js';
import { describeStep, FAULTS } from './schedule.js';
import { TARGETS } from './targets/index.js';

/** A run has no result if its process failed. */
export interface Outcome {
  plan: Plan;
  result?: RunResult;
}

/** The results of the runs that a row or a column sums up, by its title. */
type Groups = [string, RunResult[]][];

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

const sum = (results: RunResult[], count: (result: RunResult) => number) =>
  results.reduce((total, result) => total + count(result), 0);

function groupsOf(outcomes: Outcome[], titleOf: (plan: Plan) => string): Groups {
  return [...new Set(outcomes.map(({ plan }) => titleOf(plan)))].map((title) => [
    title,
    outcomes.flatMap(({ plan, result }) => (result && titleOf(plan) === title ? [result] : [])),
  ]);
}

function figuresTable(groups: Groups): string {
  const body = groups.map(([title, results]) => [title, ...Object.values(COLUMNS).map((count) => sum(results, count))]);
  return table([['Back end', ...Object.keys(COLUMNS)], ...body]);
}

/** A column for each group, and a row for each kind that has something to show. */
function tableByKind(
  head: string,
  kinds: string[],
  groups: Groups,
  cell: (results: RunResult[], kind: string) => string | number,
): string {
  const body = kinds.map((kind) => [kind, ...groups.map(([, results]) => cell(results, kind) || '')]);
  return table([[head, ...groups.map(([title]) => title)], ...body.filter((row) => row.slice(1).some(Boolean))]);
}

/** The median and the longest recovery from a kind of fault, in leases. */
function recoveryFrom(results: RunResult[], kind: string, leaseMs: number): string {
  const times = results
    .flatMap(({ steps, recoveries }) =>
      steps
        .filter((step) => step.kind === kind)
        .map(({ number }) => Math.max(...recoveries.filter(({ step }) => step === number).map(({ ms }) => ms))),
    )
    .filter((ms) => ms >= 0)
    .sort((a, b) => a - b);
  return times.length ? `${inLeases(times[times.length >> 1]!, leaseMs)} / ${inLeases(times.at(-1)!, leaseMs)}` : '';
}

function describeMachine(): string {
  const cpu = [cpus()[0]?.model.replace('unknown', ''), process.arch].filter(Boolean).join(', ');
  const machine = `${availableParallelism()} cores (${cpu}) and ${Math.round(totalmem() / 2 ** 30)} GiB`;
  return `${machine}, with ${process.platform} and Node ${process.versions.node}`;
}

/** The page on a command's runs, in Markdown. Its totals leave the controls out. */
export function reportOn(outcomes: Outcome[], settings: Settings, args: string[], minutes: number): string {
  const { seed, leaseMs, parallel } = settings;
  const [runs, controls] = [outcomes.filter(({ plan }) => !plan.control), outcomes.filter(({ plan }) => plan.control)];
  const all = runs.length > 1 ? groupsOf(runs, () => '**All**') : [];
  const rowsOf = (some: Outcome[]) => groupsOf(some, ({ title }) => title);
  const backends = groupsOf(runs, ({ backend }) => TARGETS[backend].title);
  const failed = outcomes.filter(({ result }) => !result?.asExpected).map(({ plan }) => plan.name);
  const workKinds = [...new Set(runs.flatMap(({ result }) => Object.keys(result?.exercised ?? {})))];
  const struck = ({ blows }: RunResult, kind: string) => entriesOf(blows, 'fault').filter((each) => each.kind === kind);
  const parts = [
    '# Fault suite report',
    `The output of \`${['npm run faults --', ...args].join(' ')}\`.\n[The fault suite](../faults.md#the-report) explains the tables.`,
    `Seed ${seed}, a lease of ${leaseMs / 1000} s, ${[...new Set(runs.map(({ plan }) => plan.workers))].join(' or ')} workers for each run, up to ${Math.min(parallel, outcomes.length)} runs at a time.\n` +
      `It took ${minutes.toFixed(1)} minutes on ${describeMachine()}.`,
    failed.length > 0 ? `**These runs did not go as they must:** ${failed.join('; ')}.` : 'Every run went as it must.',
    figuresTable([...rowsOf(runs), ...all, ...rowsOf(controls)]),
    '## Faults injected',
    tableByKind('Fault', FAULTS, [...backends, ...all], (results, kind) =>
      sum(results, (result) => struck(result, kind).length),
    ),
    '## Recovery in leases, median / longest',
    tableByKind('Fault', FAULTS, backends, (results, kind) => recoveryFrom(results, kind, leaseMs)),
    '## Work that succeeded',
    tableByKind('Work', workKinds, [...backends, ...all], (results, kind) =>
      sum(results, ({ exercised }) => exercised[kind] ?? 0),
    ),
  ];
  return `${parts.join('\n\n')}\n`;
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

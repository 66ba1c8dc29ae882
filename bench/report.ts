import { OURS } from './contenders.js';
import type { GrowthRow } from './growth.js';
import type { Sample } from './measure.js';
import type { Goal, Scenario } from './scenarios.js';

/** The samples of one scenario, by contender. */
export interface Outcome {
  readonly scenario: Scenario;
  readonly samples: ReadonlyMap<string, readonly Sample[]>;
}

type Figure = Exclude<keyof Sample, 'lostUpdates'>;

/** The middle value, or the mean of the middle two. */
export function median(values: readonly number[]): number {
  const sorted = [...values].sort((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return ((sorted[Math.floor(middle)] ?? NaN) + (sorted[Math.ceil(middle)] ?? NaN)) / 2;
}

function roundsOf({ samples }: Outcome, contender: string, figure: Figure): number[] {
  return (samples.get(contender) ?? []).map((sample) => sample[figure]);
}

/** The median of one figure of one contender. */
export function medianOf(outcome: Outcome, contender: string, figure: Figure): number {
  return median(roundsOf(outcome, contender, figure));
}

/** Three digits are more than the noise allows. */
export function show(value: number): string {
  return value.toLocaleString('en-US', { maximumSignificantDigits: 3 });
}

function withRange(values: readonly number[]): string {
  const [least, most] = [show(Math.min(...values)), show(Math.max(...values))];
  return least === most ? least : `${show(median(values))} (${least}–${most})`;
}

function table(head: readonly string[], rows: readonly (readonly string[])[]): string {
  return [head, head.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n');
}

function goalRow(outcome: Outcome, goal: Goal): string[] {
  const title = [outcome.scenario.title, goal.about ?? []].flat().join(', ');
  const contender = goal.ours ?? OURS;
  const ours = medianOf(outcome, contender, goal.of);
  if ('atMost' in goal) {
    const figure = goal.of === 'longestWaitMs' ? `longest wait ${show(ours)} ms` : `${show(ours)} commands/s`;
    return [title, figure, '', '', `≤ ${show(goal.atMost)}`, ours <= goal.atMost ? 'met' : '**missed**'];
  }
  const figureOf = (name: string): number => medianOf(outcome, name, goal.of);
  const rival = goal.rivals
    .filter((name) => outcome.samples.has(name))
    .reduce((best, name) => (figureOf(name) > figureOf(best) ? name : best));
  const ratio = ours / figureOf(rival);
  const [ourRounds, rivalRounds] = [roundsOf(outcome, contender, goal.of), roundsOf(outcome, rival, goal.of)];
  const least = Math.min(...ourRounds) / Math.max(...rivalRounds);
  const most = Math.max(...ourRounds) / Math.min(...rivalRounds);
  const verdict = goal.atLeast === undefined ? ['', ''] : [`≥ ${goal.atLeast}×`, verdictOn(goal.atLeast, least, most)];
  const ratios = `${show(ratio)}× (${show(least)}–${show(most)})`;
  return [title, `${show(ours)}/s`, `${show(figureOf(rival))}/s (${rival})`, ratios, ...verdict];
}

/** A noisy spell in two of a rival's rounds would be enough to pass a goal by the medians. */
function verdictOn(atLeast: number, least: number, most: number): string {
  if (least >= atLeast) return 'met';
  return most < atLeast ? '**missed**' : 'within the noise';
}

function details({ scenario, samples }: Outcome): string {
  const { load, goals = [] } = scenario;
  const columns: [string, (sample: Sample) => number][] = load.idleArrivalMs
    ? [['Commands/s', (sample) => sample.commandsPerSecond]]
    : [
        ['Sections/s', (sample) => sample.sectionsPerSecond],
        ['Longest wait, ms', (sample) => sample.longestWaitMs],
        ['Never served', (sample) => sample.unserved],
        [
          'Commands per section',
          (sample) => Math.round((100 * sample.commandsPerSecond) / sample.sectionsPerSecond) / 100,
        ],
      ];
  if (goals.some(({ of }) => of === 'changesPerSecond'))
    columns.unshift(['Changes of holder/s', (sample) => sample.changesPerSecond]);
  const rows = [...samples].map(([name, runs]) => [name, ...columns.map(([, read]) => withRange(runs.map(read)))]);
  return `## ${scenario.title}\n\n${table(['', ...columns.map(([name]) => name)], rows)}`;
}

/** The goals beside what was measured. */
export function summary(outcomes: readonly Outcome[]): string {
  const checked = outcomes
    .flatMap(({ samples }) => [...samples.values()].flat())
    .flatMap((run) => run.lostUpdates ?? []);
  const rows = outcomes.flatMap((outcome) => (outcome.scenario.goals ?? []).map((goal) => goalRow(outcome, goal)));
  const lost = checked.reduce((sum, count) => sum + Math.abs(count), 0);
  return [
    table(['Work', 'Ours', 'Compared with', 'Ratio', 'Goal', ''], rows),
    `Lost updates in the ${checked.length} runs in which processes share a counter: ${lost}.`,
  ].join('\n\n');
}

/** Every figure, as medians with their range. */
export function allFigures(outcomes: readonly Outcome[], growth: readonly (readonly GrowthRow[])[]): string {
  const rows = (growth[0] ?? []).map(([what], row) => [
    what,
    ...([1, 2] as const).map((size) => withRange(growth.map((round) => round[row]?.[size] ?? NaN))),
  ]);
  const growthSection = rows.length > 0 ? [`## Growth on Redis\n\n${table(['', 'Smaller', 'Larger'], rows)}`] : [];
  return [...outcomes.map(details), ...growthSection].join('\n\n');
}

import { randomInt } from 'node:crypto';
import { parseArgs } from 'node:util';
import { parseCount, parseDuration } from '../../lib/common/values.js';
import { CONTROLS, type Control } from './run.js';
import { FAULTS } from './schedule.js';
import { TARGETS } from './targets/index.js';

const TARGET_NAMES = Object.keys(TARGETS) as (keyof typeof TARGETS)[];
const CONTROL_NAMES = Object.keys(CONTROLS) as Control[];
const slug = (name: string) => name.trim().toLowerCase().replace(/[ -]+/g, '-');

export const USAGE = `Usage: npm run faults -- [options]

  --backend <names>   ${TARGET_NAMES.join(', ')}. Default: all
  --faults <count>    faults for each run. Default: one of each kind
  --total <count>     all runs go side by side until they have had this many faults together
  --duration <time>   how long each run goes on, such as 90s or 10m
  --runs <count>      runs for each back end, each with its own servers and schedule. Default: 1
  --mixed <names>     adds a run on each of these back ends, in which half of the workers are the released version
  --seed <text>       repeats a schedule. Default: a new one
  --only <kinds>      ${FAULTS.map(slug).join(', ')}
  --control <names>   ${CONTROL_NAMES.join(', ')} or none. Default: both, or none with --backend or --only
  --lease <time>      Default: 3s
  --workers <count>   processes for each run, and one more if a mixed run needs it. Default: 4
  --pauses <factor>   makes the workers' pauses between calls this many times as long, to save CPU. Default: 1
  --parallel <count>  runs side by side. Default: 4
  --report <file>     writes the report there too
  --verbose           prints each step`;

/** Reads a list with commas, in which a hyphen may stand for a space. */
function readNames<Name extends string>(option: string, text: string, known: readonly Name[]): Name[] {
  const names = text.split(',').map((given) => {
    const name = known.find((each) => slug(each) === slug(given));
    if (name) return name;
    throw new Error(`${option} has no ${JSON.stringify(given.trim())}. Expected: ${known.map(slug).join(', ')}.`);
  });
  return [...new Set(names)];
}

/** Throws an error that names the argument at fault. */
export function readArguments(args: string[]) {
  const [text, flag] = [{ type: 'string' }, { type: 'boolean' }] as const;
  const options = { backend: text, faults: text, duration: text, seed: text, only: text, control: text, lease: text };
  const { values } = parseArgs({
    args,
    options: {
      ...options,
      total: text,
      runs: text,
      mixed: text,
      workers: text,
      pauses: text,
      parallel: text,
      report: text,
      verbose: flag,
      help: flag,
    },
  });
  const { backend, faults, duration, only, total } = values;
  const mixed = values.mixed === undefined ? [] : readNames('--mixed', values.mixed, TARGET_NAMES);
  const runs = parseCount('--runs', values.runs ?? 1, mixed.length > 0 ? 0 : 1);
  if (total !== undefined && (faults ?? values.parallel) !== undefined) {
    throw new Error(
      '--total shares the faults among runs that all go side by side. Leave out --faults and --parallel.',
    );
  }
  const control = values.control ?? (backend === undefined && only === undefined ? CONTROL_NAMES.join() : 'none');
  return {
    help: values.help,
    verbose: values.verbose,
    backends: backend === undefined ? TARGET_NAMES : readNames('--backend', backend, TARGET_NAMES),
    controls: readNames('--control', control, [...CONTROL_NAMES, 'none']).filter((name) => name !== 'none'),
    runs,
    mixed,
    report: values.report,
    total: total === undefined ? undefined : parseCount('--total', total),
    parallel: total === undefined ? parseCount('--parallel', values.parallel ?? 4) : Infinity,
    seed: values.seed?.trim() || String(randomInt(1_000_000)),
    faults: faults === undefined ? undefined : parseCount('--faults', faults),
    durationMs: duration === undefined ? undefined : parseDuration('--duration', duration, { minMs: 1000 }),
    only: only === undefined ? undefined : readNames('--only', only, FAULTS),
    // With less, the workers' own holds would use up much of the two leases that recovery may take.
    leaseMs: parseDuration('--lease', values.lease ?? '3s', { minMs: 2000 }),
    pauses: parseCount('--pauses', values.pauses ?? 1),
    workers: parseCount('--workers', values.workers ?? 4, 3),
  };
}

export type Settings = ReturnType<typeof readArguments>;

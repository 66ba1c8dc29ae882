import { randomInt } from 'node:crypto';
import { parseArgs } from 'node:util';
import { parseCount, parseDuration } from '../../lib/common/values.js';
import { format } from './history.js';
import { describeFailure } from './report.js';
import { simulate } from './run.js';
import { WORKLOADS } from './workloads/index.js';

const HELP = `Usage: npm run simulate -- [options]

  --seed <n>         The first seed, from 1. Each further run takes the next. Default: random
  --duration <time>  Stop after this long, such as 10m. Default: 1m, if no other limit is given
  --faults <n>       Stop after this many faults
  --runs <n>         Stop after this many seeds
  --only <workload>  One of: ${Object.keys(WORKLOADS).join(', ')}
  --history          Print each run's whole history
  --keep-going       Go on after a failure`;

async function main(): Promise<void> {
  const [text, flag] = [{ type: 'string' }, { type: 'boolean' }] as const;
  const { values } = parseArgs({
    options: {
      seed: text,
      duration: text,
      faults: text,
      runs: text,
      only: text,
      history: flag,
      'keep-going': flag,
      help: flag,
    },
  });
  if (values.help) return console.log(HELP);
  if (values.only && !Object.hasOwn(WORKLOADS, values.only))
    throw new Error(`There is no workload "${values.only}".\n${HELP}`);
  const limit = (name: 'faults' | 'runs') => (values[name] ? parseCount(name, values[name]) : Infinity);
  const [maxFaults, maxRuns] = [limit('faults'), limit('runs')];
  const duration = values.duration ?? (values.faults || values.runs ? Infinity : '1m');
  const durationMs = parseDuration('duration', duration, { infinite: true });
  const firstSeed = parseCount('seed', values.seed ?? randomInt(1, 1e9));
  const counts = { runs: 0, faults: 0, holds: 0, 'recipe calls': 0, excused: 0, 'failed runs': 0 };
  const startedAt = performance.now();
  while (counts.runs < maxRuns && counts.faults < maxFaults && performance.now() - startedAt < durationMs) {
    const seed = firstSeed + counts.runs++;
    const outcome = await simulate(seed, values.only);
    if (values.history) console.log(outcome.history.map(format).join('\n'));
    for (const { type } of outcome.history) {
      if (type === 'fault') counts.faults++;
      else if (type === 'entered') counts.holds++;
      else if (type === 'began') counts['recipe calls']++;
    }
    counts.excused += outcome.excused.length;
    if (outcome.violations.length === 0) continue;
    counts['failed runs']++;
    console.log(`${describeFailure(seed, outcome, values.only)}\n`);
    process.exitCode = 1;
    if (!values['keep-going']) break;
  }
  const { user, system } = process.cpuUsage();
  const times = `${((performance.now() - startedAt) / 1000).toFixed(1)} s (${((user + system) / 1e6).toFixed(1)} s of CPU)`;
  const figures = Object.entries(counts).map(([name, count]) => `${count} ${name}`);
  console.log(`From seed ${firstSeed}, in ${times}: ${figures.join(', ')}`);
}

main().catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 2;
});

// `npm run faults`. Progress goes to standard error, and the figures, in Markdown, to standard output.
// Servers and workers end with this process however it ends, so Ctrl-C needs no handler.
import { availableParallelism, cpus, totalmem } from 'node:os';
import { inspect } from 'node:util';
import { demand, ServerPool } from '../support/index.js';
import { readArguments, USAGE } from './arguments.js';
import { launch } from './launch.js';
import { explain, figuresTable, recoveryTable, type Row } from './report.js';
import { CONTROL_TITLES, type RunOptions } from './run.js';
import { describeStep, type Step } from './schedule.js';
import { TARGETS } from './targets/index.js';

type Settings = ReturnType<typeof readArguments>;
type Plan = { title: string; row?: Row } & Pick<RunOptions, 'backend' | 'control' | 'faults' | 'durationMs'>;

function plansOf({ backends, controls, faults, durationMs }: Settings): Plan[] {
  const first = backends[0]!;
  return [
    ...backends.map((backend) => ({ title: TARGETS[backend].title, backend, faults, durationMs })),
    // One fault of each kind is enough for a control to fail.
    ...controls.map((control) => ({
      title: `Control: ${TARGETS[first].title}, ${CONTROL_TITLES[control]}`,
      backend: first,
      control,
    })),
  ];
}

async function carryOut(plan: Plan, { seed, leaseMs, workers, only, verbose }: Settings, pool: ServerPool) {
  const { title, control, backend } = plan;
  console.error(`${title}: starting`);
  const dataUrl = await pool.createDatabase(TARGETS[backend].data);
  const onStep = (step: Step) => {
    if (verbose || step.number % 10 === 0) console.error(`${title}: ${describeStep(step)}`);
  };
  const result = await launch({ ...plan, seed, leaseMs, workers, only, dataUrl }, { onStep });
  plan.row = { title, result };
  const [good, bad] = control ? ['failed, as it must', 'DID NOT FAIL AS IT MUST'] : ['passed', 'FAILED'];
  console.error(`${title}: ${result.asExpected ? good : `${bad}\n${explain(result)}`}`);
}

function printFigures(plans: Plan[], { seed, leaseMs, workers, parallel }: Settings, minutes: number): void {
  const runs = plans.flatMap(({ row, control }) => (row && !control ? [row] : []));
  const controls = plans.flatMap(({ row, control }) => (row && control ? [row] : []));
  const cpu = [cpus()[0]?.model.replace('unknown', ''), process.arch].filter(Boolean).join(', ');
  const machine = `${availableParallelism()} cores (${cpu}) and ${Math.round(totalmem() / 2 ** 30)} GiB`;
  console.log(
    `\nSeed ${seed}, a lease of ${leaseMs / 1000} s, ${workers} workers for each back end, up to ${parallel} back ends at a time.`,
  );
  console.log(
    `It took ${minutes.toFixed(1)} minutes on ${machine}, with ${process.platform} and Node ${process.versions.node}.`,
  );
  console.log(`\n${figuresTable(runs, controls)}`);
  console.log(`\nRecovery in leases, median / longest:\n\n${recoveryTable(runs, leaseMs)}\n`);
}

async function main(): Promise<boolean> {
  const settings = readArguments(process.argv.slice(2));
  if (settings.help) {
    console.log(USAGE);
    return true;
  }
  const plans = plansOf(settings);
  demand(...plans.flatMap(({ backend }) => [...TARGETS[backend].needs, TARGETS[backend].data]));
  console.error(`Seed: ${settings.seed}`);
  const pool = new ServerPool();
  const queue = [...plans];
  const lane = async () => {
    for (let plan; (plan = queue.shift());) {
      const { title } = plan;
      await carryOut(plan, settings, pool).catch((error) => console.error(`${title}: FAILED\n${inspect(error)}`));
    }
  };
  await Promise.all(Array.from({ length: Math.min(settings.parallel, plans.length) }, lane));
  await pool.stop();
  printFigures(plans, settings, performance.now() / 60_000);
  const passed = plans.every(({ row }) => row?.result.asExpected);
  console.error(`${passed ? 'Passed' : 'FAILED'}. To repeat the schedule, add: --seed ${settings.seed}`);
  return passed;
}

main().then(
  (passed) => (process.exitCode = passed ? 0 : 1),
  (error: Error) => {
    console.error(`${error.message}\nFor the options: npm run faults -- --help`);
    process.exitCode = 2;
  },
);

// `npm run faults`. Progress goes to standard error, and the report, in Markdown, to standard output.
// Servers and workers end with this process however it ends, so Ctrl-C needs no handler.
import { closeSync, openSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { inspect } from 'node:util';
import { Throttle } from '../../lib/store/client/throttle.js';
import { demand, ServerPool, tempDir } from '../support/index.js';
import { buildReleased } from '../support/released.js';
import { readArguments, type Settings, USAGE } from './arguments.js';
import { Launcher } from './launcher.js';
import { type Plan, plansOf } from './plans.js';
import { explain, type Outcome, reportOn } from './report.js';
import { describeStep, type Step } from './schedule.js';
import { TARGETS } from './targets/index.js';

/** The runs of one command, and what they share. */
class Campaign {
  private readonly pool = new ServerPool();
  private readonly launcher = new Launcher();
  private faults = 0;

  constructor(
    private readonly settings: Settings,
    private readonly dir: string,
  ) {}

  async carryOut(plans: Plan[]): Promise<Outcome[]> {
    if (plans.some(({ isMixed }) => isMixed)) await buildReleased(this.dir);
    const lanes = new Throttle(this.settings.parallel);
    const outcomes = await Promise.all(plans.map((plan) => lanes.run(() => this.run(plan))));
    await this.pool.stop();
    return outcomes;
  }

  private async run(plan: Plan): Promise<Outcome> {
    const { leaseMs, pauses, only, verbose, total = Infinity } = this.settings;
    const { name, control, backend, isMixed } = plan;
    const enough = join(this.dir, 'enough');
    const onStep = (step: Step) => {
      if (verbose || step.number % 10 === 0) console.error(`${name}: ${describeStep(step)}`);
      if (!control && ++this.faults === total) writeFileSync(enough, '');
    };
    const prepare = async () => {
      console.error(`${name}: starting`);
      const dataUrl = await this.pool.createDatabase(TARGETS[backend].data);
      const shared = { releasedDir: isMixed ? this.dir : undefined, stopFile: control ? undefined : enough };
      return { ...plan, ...shared, leaseMs, pauses, only, dataUrl };
    };
    try {
      const result = await this.launcher.launch(prepare, onStep);
      const [good, bad] = control ? ['failed, as it must', 'DID NOT FAIL AS IT MUST'] : ['passed', 'FAILED'];
      console.error(`${name}: ${result.asExpected ? good : `${bad}\n${explain(result)}`}`);
      return { plan, result };
    } catch (error) {
      console.error(`${name}: FAILED\n${inspect(error)}`);
      return { plan };
    }
  }
}

async function main(args: string[]): Promise<boolean> {
  const settings = readArguments(args);
  if (settings.help) {
    console.log(USAGE);
    return true;
  }
  const plans = plansOf(settings);
  demand(...plans.flatMap(({ backend }) => [...TARGETS[backend].needs, TARGETS[backend].data]));
  // A path that cannot be written must not show only after a long run.
  if (settings.report) closeSync(openSync(settings.report, 'a'));
  console.error(`Seed: ${settings.seed}`);
  using dir = tempDir('campaign');
  const outcomes = await new Campaign(settings, dir.path).carryOut(plans);
  const report = reportOn(outcomes, settings, args, performance.now() / 60_000);
  console.log(`\n${report}`);
  if (settings.report) writeFileSync(settings.report, report);
  const passed = outcomes.every(({ result }) => result?.asExpected);
  console.error(`${passed ? 'Passed' : 'FAILED'}. To repeat the schedule, add: --seed ${settings.seed}`);
  return passed;
}

main(process.argv.slice(2)).then(
  (passed) => (process.exitCode = passed ? 0 : 1),
  (error: Error) => {
    console.error(`${error.message}\nFor the options: npm run faults -- --help`);
    process.exitCode = 2;
  },
);

import { cpSync, existsSync, mkdtempSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { buildBackend } from '../conformance/backend-spec.js';
import { openDataSource } from '../conformance/drivers/typeorm.js';
import { tempDir, until } from '../support/index.js';
import { check, type Verdict } from './checker.js';
import { createCounters, readCounters } from './counters.js';
import { Crew } from './crew.js';
import { type Entry, HistoryReader, Journal, monoMs } from './history.js';
import { awaitProgress, Injection, type Stage } from './nemesis.js';
import { describeStep, type FaultKind, LINK_FAULTS, PROCESS_FAULTS, schedule, type Step } from './schedule.js';
import { TARGETS } from './targets/index.js';
import { openLocker, type RunningTarget } from './targets/target.js';
import { GOALS } from './workload.js';

/** The runs that must fail, and the check that must catch each. */
export const CONTROLS = { unfenced: 'updates', broken: 'overlap' } as const;
export const CONTROL_TITLES = { unfenced: 'no fencing', broken: 'a broken lease' };
export type Control = keyof typeof CONTROLS;

export interface RunOptions {
  backend: keyof typeof TARGETS;
  seed: string;
  leaseMs: number;
  workers: number;
  /** Multiplies the workers' pauses between calls. */
  pauses?: number;
  /** An empty database for the counters. */
  dataUrl: string;
  /** The run ends at whichever limit comes first. With neither, it has each kind of fault once. */
  faults?: number;
  durationMs?: number;
  /** It also ends once this file exists. */
  stopFile?: string;
  /** Leaves the other kinds out. */
  only?: readonly FaultKind[];
  control?: Control;
  /** The built released version. With it, every second worker runs that. */
  releasedDir?: string;
}

export interface RunHooks {
  /** Awaited when all processes have started, before any of them works. */
  onReady(): Promise<void>;
  onStep(step: Step): void;
}

export interface RunResult extends Verdict {
  steps: Step[];
  /** The part of the history that says when and where each fault struck. */
  blows: Entry[];
  /** Where the history is, if it was kept: only that of a run which did not go as it should. */
  historyDir?: string;
  /** Why the schedule was broken off, if it was. */
  aborted?: string;
  /** It had no violation, or it was a control and had the one that it must have. */
  asExpected: boolean;
}

function kindsFor({ embedded, faults }: RunningTarget, { backend, only, releasedDir }: RunOptions): FaultKind[] {
  const kinds = [...PROCESS_FAULTS, ...(embedded ? [] : LINK_FAULTS), ...(Object.keys(faults) as FaultKind[])];
  const leftOut: FaultKind[] = (releasedDir && TARGETS[backend].notForReleased) || [];
  return kinds.filter((kind) => !leftOut.includes(kind) && (only?.includes(kind) ?? true));
}

/** Gives the reason if it could not go on. */
async function play(stage: Stage, options: RunOptions, hooks: RunHooks, steps: Step[]): Promise<string | undefined> {
  const kinds = kindsFor(stage.target, options);
  if (kinds.length === 0) return 'none of these faults applies to this target';
  const { durationMs = Infinity, faults = options.durationMs ? Infinity : kinds.length } = options;
  const endAt = monoMs() + durationMs;
  try {
    await awaitProgress(stage, 0, stage.crew.workers);
    for (const step of schedule(options.seed, kinds, !stage.target.embedded)) {
      if (steps.length >= faults || monoMs() >= endAt || existsSync(options.stopFile ?? '')) break;
      steps.push(step);
      stage.journal.record({ type: 'log', message: describeStep(step) });
      hooks.onStep(step);
      await new Injection(stage, step).run();
    }
  } catch (error) {
    return String(error);
  }
}

/** What the store still has once the workers are idle, and every lease has had time to run out. */
async function leftoversIn({ target, leaseMs }: Stage): Promise<string[]> {
  await using operator = await openLocker(target.spec, leaseMs);
  // A SQL store has no timer of its own: expired rows go when somebody uses it.
  const look = async () => [...(await operator.locks.list()).map(({ key }) => key), ...(await target.entries())];
  await until(async () => (await look()).length === 0, { timeoutMs: 3 * leaseMs, intervalMs: 200 }).catch(() => {});
  return await look();
}

/** While this process stalls, every link is silent. That excuses nothing, but it may explain a slow recovery. */
function watchForStalls(journal: Journal): Disposable {
  let from = monoMs();
  const timer = setInterval(() => {
    if (monoMs() - from > 600) journal.record({ type: 'stalled', from });
    from = monoMs();
  }, 100);
  return { [Symbol.dispose]: () => clearInterval(timer) };
}

/** Starts a store and workers, puts them through the seed's faults, and judges what happened. */
export async function runFaults(options: RunOptions, hooks: RunHooks): Promise<RunResult> {
  const { seed, leaseMs, control, dataUrl, releasedDir, pauses } = options;
  await using target = await TARGETS[options.backend].start();
  // Loading a driver blocks this process, and so every link. It must not happen among the faults.
  await (await buildBackend(target.spec)).close?.();
  const data = await openDataSource(dataUrl, { poolSize: 1 });
  await using _data = { [Symbol.asyncDispose]: () => data.destroy() };
  await createCounters(data);

  using dir = tempDir('faults');
  const historyDir = dir.path;
  using journal = new Journal(historyDir, 'runner');
  using _watch = watchForStalls(journal);
  const reader = new HistoryReader(historyDir);
  const job = { seed, leaseMs, dataUrl, historyDir, releasedDir, pauses, fenced: control !== 'unfenced' };
  const driver = control === 'broken' ? join(__dirname, 'drivers/broken.ts') : undefined;
  await using crew = new Crew(target, job, journal, reader, driver);
  const workers = [];
  while (workers.length < options.workers) workers.push(await crew.prepare());
  await hooks.onReady();
  for (const worker of workers) crew.join(worker);

  const stage = { target, crew, journal, reader, historyDir, leaseMs };
  const steps: Step[] = [];
  const aborted = await play(stage, options, hooks, steps);
  await crew.rest();
  const leftovers = await leftoversIn(stage).catch((error) => [`whatever is behind "${String(error)}"`]);
  await crew.dismiss();
  journal.record({ type: 'final', counters: await readCounters(data), leftovers });

  const history = reader.read();
  const verdict = check(history, GOALS, leaseMs);
  const { violations } = verdict;
  const passed = control ? violations.some(({ check }) => check === CONTROLS[control]) : violations.length === 0;
  const asExpected = passed && !aborted;
  const keptIn = asExpected ? undefined : mkdtempSync(join(tmpdir(), 'dlock-history-'));
  if (keptIn) cpSync(historyDir, keptIn, { recursive: true });
  const blows = history.filter(({ type }) => ['fault', 'aimed', 'stalled'].includes(type));
  return { ...verdict, steps, blows, aborted, asExpected, historyDir: keptIn };
}

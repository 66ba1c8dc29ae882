import type { Settings } from './arguments.js';
import { CONTROL_TITLES, type RunOptions } from './run.js';
import { TARGETS } from './targets/index.js';

/** One run, on servers of its own. */
export interface Plan extends Pick<RunOptions, 'backend' | 'seed' | 'workers' | 'control' | 'faults' | 'durationMs'> {
  /** Its row in the report, which it shares with the runs that differ from it only in their seed. */
  title: string;
  /** Its own name. */
  name: string;
  isMixed?: boolean;
}

export function plansOf(settings: Settings): Plan[] {
  const { backends, controls, runs, mixed, seed, workers, faults, total, durationMs } = settings;
  const first = backends[0]!;
  const planOf = (backend: Plan['backend'], number: number, isMixed: boolean): Plan => {
    const title = TARGETS[backend].title + (isMixed ? ', mixed' : '');
    const own = number === 1 ? { name: title, seed } : { name: `${title} #${number}`, seed: `${seed}.${number}` };
    const limits = { faults: faults ?? total, durationMs };
    // Two halves need an even number.
    return { ...own, ...limits, title, backend, isMixed, workers: workers + (isMixed ? workers % 2 : 0) };
  };
  return [
    ...backends.flatMap((backend) => Array.from({ length: runs }, (_, index) => planOf(backend, index + 1, false))),
    ...mixed.map((backend) => planOf(backend, runs + 1, true)),
    // One fault of each kind is enough for a control to fail.
    ...controls.map((control): Plan => {
      const title = `Control: ${TARGETS[first].title}, ${CONTROL_TITLES[control]}`;
      return { title, name: title, backend: first, seed, workers, control };
    }),
  ];
}

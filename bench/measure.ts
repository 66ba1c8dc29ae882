import { randomUUID } from 'node:crypto';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { classPath, spawnSupervised, startChild } from '../test/support/index.js';
import { CURATOR, NO_LOCK } from './contenders.js';
import { sharedNowMs, type Job, type Tally, type Window } from './job.js';
import type { Scenario } from './scenarios.js';
import type { Store } from './stores.js';

/** The figures of one run. */
export interface Sample {
  readonly sectionsPerSecond: number;
  readonly changesPerSecond: number;
  readonly longestWaitMs: number;
  readonly unserved: number;
  /** Those of the section itself are left out. */
  readonly commandsPerSecond: number;
  /** Unknown where the section keeps no counter. */
  readonly lostUpdates: number | undefined;
}

interface Worker {
  ready(): Promise<unknown>;
  run(window: Window): Promise<Tally>;
  stop(): Promise<unknown>;
}

const SECTION_COMMANDS = { empty: 0, file: 0, get: 1, 'get-set': 2, slow: 2 };

function nodeWorker(job: Job): Worker {
  const child = startChild(join(__dirname, 'worker.ts'), { args: [JSON.stringify(job)] });
  return {
    ready: () => child.next(),
    run(window) {
      child.send(window);
      return child.next() as Promise<Tally>;
    },
    stop: () => child.kill(),
  };
}

function curatorWorker({ address, key, callers, index, counterFile }: Job): Worker {
  const jars = classPath('curator-recipes', 'curator-framework', 'curator-client', 'zookeeper', 'guava', 'slf4j-nop');
  const args = [
    '-cp',
    jars,
    join(__dirname, 'CuratorWorker.java'),
    address,
    key,
    `${callers}`,
    `${index}`,
    counterFile,
  ];
  const java = spawnSupervised('java', args, { stdio: ['pipe', 'pipe', 'inherit'] });
  const exited = new Promise((resolve) => java.once('close', resolve));
  const lines = createInterface({ input: java.stdout! })[Symbol.asyncIterator]();
  const nextLine = async (): Promise<string> => {
    const line = await lines.next();
    if (line.done) throw new Error('The Curator worker ended early.');
    return line.value;
  };
  return {
    ready: nextLine,
    async run({ fromMs, toMs }) {
      java.stdin?.write(`${fromMs} ${toMs}\n`);
      const figures = (await nextLine()).split(' ').map(Number);
      const [allSections = 0, sections = 0, holderChanges = 0, longestWaitMs = 0, unserved = 0] = figures;
      return { allSections, sections, holderChanges, longestWaitMs, unserved };
    },
    stop() {
      java.kill('SIGKILL');
      return exited;
    },
  };
}

async function commandsPerSecond(store: Store, { fromMs, toMs }: Window): Promise<number> {
  await sleep(fromMs - sharedNowMs());
  const [before, startedAtMs] = [await store.commands(), sharedNowMs()];
  await sleep(toMs - sharedNowMs());
  // Less the one that asked.
  return (((await store.commands()) - before - 1) * 1000) / (toMs - startedAtMs);
}

async function readCounter({ section, counterFile, key }: Job, store: Store): Promise<number | undefined> {
  if (section === 'file') return readFileSync(counterFile).readInt32BE(0);
  return section === 'get-set' || section === 'slow' ? await store.counter?.(key) : undefined;
}

/** Runs one contender once, in processes of its own and on a key of its own. */
export async function measure(scenario: Scenario, contender: string, store: Store, scratch: string): Promise<Sample> {
  const { warmUpMs = 3000, measureMs = 2000 } = scenario;
  const load = contender === NO_LOCK ? { ...scenario.load, processes: 1, callers: 1 } : scenario.load;
  const key = `bench-${randomUUID().slice(0, 8)}`;
  const job: Job = { ...load, index: 0, contender, address: store.address, key, counterFile: join(scratch, key) };
  writeFileSync(job.counterFile, Buffer.alloc(8));
  const start = contender === CURATOR ? curatorWorker : nodeWorker;
  const workers = Array.from({ length: load.processes }, (_, index) => start({ ...job, index }));
  try {
    await Promise.all(workers.map((worker) => worker.ready()));
    const fromMs = sharedNowMs() + warmUpMs;
    const window: Window = { fromMs, toMs: fromMs + measureMs };
    const [commands, tallies] = await Promise.all([
      commandsPerSecond(store, window),
      Promise.all(workers.map((worker) => worker.run(window))),
    ]);
    const total = (name: keyof Tally): number => tallies.reduce((sum, tally) => sum + tally[name], 0);
    const sectionsPerSecond = (total('sections') * 1000) / measureMs;
    // A lone caller could not lose an update.
    const counter = load.processes > 1 ? await readCounter(job, store) : undefined;
    return {
      sectionsPerSecond,
      changesPerSecond: (total('holderChanges') * 1000) / measureMs,
      longestWaitMs: Math.max(...tallies.map((tally) => tally.longestWaitMs)),
      unserved: total('unserved'),
      commandsPerSecond: Math.max(0, commands - sectionsPerSecond * SECTION_COMMANDS[load.section]),
      lostUpdates: counter === undefined ? undefined : total('allSections') - counter,
    };
  } finally {
    await Promise.all(workers.map((worker) => worker.stop()));
  }
}

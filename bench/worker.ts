// One process of a run. It reports "ready", is given the window, and answers with its tally.
import { once } from 'node:events';
import { openSync, readSync, writeSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { CONTENDERS, OURS, type WithLock } from './contenders.js';
import { sharedNowMs, type Job, type Tally, type Window } from './job.js';

/** Does the work, and says whether another caller did it last. */
type Section = (caller: number) => Promise<boolean> | boolean;

function sectionOf(job: Job): Section {
  if (job.section === 'empty') return () => false;
  if (job.section === 'file') {
    const file = openSync(job.counterFile, 'r+');
    const bytes = Buffer.alloc(8);
    return (caller) => {
      readSync(file, bytes, 0, 8, 0);
      const changed = bytes.readInt32BE(4) !== caller;
      bytes.writeInt32BE(bytes.readInt32BE(0) + 1, 0);
      bytes.writeInt32BE(caller, 4);
      writeSync(file, bytes, 0, 8, 0);
      return changed;
    };
  }
  const data = new Redis(job.address);
  const counter = `counter:${job.key}`;
  return async (caller) => {
    const [count = 0, last] = ((await data.get(counter)) ?? '0').split(' ').map(Number);
    if (job.section === 'slow') await sleep(2);
    if (job.section !== 'get') await data.set(counter, `${count + 1} ${caller}`);
    return last !== caller;
  };
}

class Run {
  readonly tally: Tally = { allSections: 0, sections: 0, holderChanges: 0, longestWaitMs: 0, unserved: 0 };
  private readonly callers: { askedAtMs: number | undefined; served: boolean }[] = [];
  private inside = 0;

  constructor(
    private readonly job: Job,
    private readonly withLock: WithLock,
    private readonly section: Section,
    private readonly window: Window,
  ) {}

  async call(index: number): Promise<void> {
    const { job, tally, window } = this;
    const id = job.index * job.callers + index + 1;
    const key = job.ownKeys ? `${job.key}:${id}` : job.key;
    // Only ours is given several.
    const keys = job.keysPerCall ? (Array.from({ length: job.keysPerCall }, (_, n) => `${key}:${n}`) as never) : key;
    const caller: Run['callers'][number] = { askedAtMs: undefined, served: false };
    this.callers.push(caller);
    const work = async (): Promise<void> => {
      const now = sharedNowMs();
      if (now >= window.toMs) return;
      const waitedMs = now - (caller.askedAtMs ?? now);
      caller.askedAtMs = undefined;
      this.inside++;
      const changed = await this.section(id);
      this.inside--;
      tally.allSections++;
      if (now < window.fromMs) return;
      caller.served = true;
      tally.sections++;
      if (changed) tally.holderChanges++;
      tally.longestWaitMs = Math.max(tally.longestWaitMs, waitedMs);
    };
    if (job.idleArrivalMs) await sleep((job.idleArrivalMs * index) / job.callers);
    if (job.oneCallEveryMs) await sleep(job.oneCallEveryMs * index);
    for (let now = sharedNowMs(); now < window.toMs; now = sharedNowMs()) {
      // A caller whose library gave up is still waiting.
      caller.askedAtMs ??= now;
      try {
        await this.withLock(keys, work);
      } catch (error) {
        // A peer throws when it runs out of retries. Ours has no reason to, so that ends the run.
        if (job.contender.startsWith(OURS)) throw error;
        continue;
      }
      if (job.oneCallEveryMs) return;
      if (job.pauseMs) await sleep(job.pauseMs);
    }
  }

  async finish(): Promise<Tally> {
    const { tally, window } = this;
    await sleep(window.toMs - sharedNowMs() + 5);
    while (this.inside > 0) await sleep(5);
    for (const { askedAtMs = window.toMs, served } of this.callers) {
      tally.longestWaitMs = Math.max(tally.longestWaitMs, window.toMs - askedAtMs);
      if (!served) tally.unserved++;
    }
    return tally;
  }
}

async function main(job: Job): Promise<void> {
  const withLock = await CONTENDERS[job.contender]?.(job.address);
  if (!withLock) throw new Error(`There is no contender ${job.contender}.`);
  const section = sectionOf(job);
  if (job.idleArrivalMs && job.index === 0) {
    await new Promise<void>((held) => void withLock(job.key, () => new Promise(() => held())));
  }
  process.send?.('ready');
  const [window] = (await once(process, 'message')) as [Window];
  const run = new Run(job, withLock, section, window);
  for (let index = 0; index < job.callers; index++) void run.call(index);
  process.send?.(await run.finish());
}

void main(JSON.parse(process.argv[2] ?? '') as Job);

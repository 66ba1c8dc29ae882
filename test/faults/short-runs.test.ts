import { describe, expect, it } from 'vitest';
import { freshDatabase, lacks } from '../support/index.js';
import { entriesOf } from './history.js';
import { launch } from './launch.js';
import { explain } from './report.js';
import type { RunOptions } from './run.js';
import { TARGETS } from './targets/index.js';

const TIMEOUT_MS = 300_000;

/** All runs start their processes before any begins to work, since that takes the machine's whole attention. */
const starting = new Set<Promise<void>>();

async function run(backend: RunOptions['backend'], options: Partial<RunOptions> = {}) {
  let started!: () => void;
  starting.add(new Promise((resolve) => (started = resolve)));
  const onReady = async () => {
    started();
    await Promise.all(starting);
  };
  return await freshDatabase(TARGETS[backend].data)
    .then((dataUrl) => launch({ backend, dataUrl, seed: '1', leaseMs: 3000, workers: 3, ...options }, { onReady }))
    .finally(started);
}

describe.concurrent('a seeded run', () => {
  for (const backend of Object.keys(TARGETS) as RunOptions['backend'][]) {
    const target = TARGETS[backend];
    it.skipIf(lacks(...target.needs, target.data))(
      `breaks no promise on ${target.title}`,
      { timeout: TIMEOUT_MS },
      async () => {
        const result = await run(backend);
        expect(explain(result)).toBe('');
        // The faults did strike holders, or the run would prove nothing.
        expect(result.counts.faults).toBe(result.steps.length);
        expect(result.counts.refused).toBeGreaterThan(0);
        expect(entriesOf(result.blows, 'aimed').map(({ point }) => point)).toContain('between read and write');
      },
    );
  }

  describe.skipIf(lacks('redis-server', 'postgres'))('on Redis', { timeout: TIMEOUT_MS }, () => {
    const only = ['freeze before a write', 'silent link', 'stall'] as const;

    it('loses acknowledged updates without fencing', async () => {
      const { counts, violations, aborted } = await run('redis', { control: 'unfenced', only });
      expect(aborted).toBeUndefined();
      expect(counts.lostUpdates).toBeGreaterThan(0);
      // The lock itself has done nothing wrong.
      expect(new Set(violations.map(({ check }) => check))).toEqual(new Set(['updates']));
    });

    it('has two holders with a broken back end, and still loses no update', async () => {
      const { counts, violations, aborted } = await run('redis', { control: 'broken', only });
      expect(aborted).toBeUndefined();
      expect(violations.map(({ check }) => check)).toContain('overlap');
      expect(counts.lostUpdates).toBe(0);
    });
  });
});

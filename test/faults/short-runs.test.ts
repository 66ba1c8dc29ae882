import { describe, expect, it } from 'vitest';
import { freshDatabase, lacks, releasedDir } from '../support/index.js';
import { entriesOf } from './history.js';
import { Launcher } from './launcher.js';
import { explain } from './report.js';
import type { RunOptions } from './run.js';
import type { FaultKind } from './schedule.js';
import { TARGETS } from './targets/index.js';

const TIMEOUT_MS = 300_000;

/** A share of the faults for each back end, since all of them would take minutes. `npm run faults` has the rest. */
const SHARES: Record<RunOptions['backend'], FaultKind[]> = {
  redis: ['kill -9', 'silent link', 'lost replies', 'clock jump', 'restart', 'unseen restart'],
  sentinel: ['cut-off primary', 'eviction', 'fail-over', 'planned fail-over', 'replica down'],
  cluster: ['stall', 'lost replies', 'fail-over', 'planned fail-over', 'restart'],
  zookeeper: ['kill -9', 'cut link', 'lost replies', 'slow store', 'eviction', 'restart'],
  ensemble: ['silent link', 'fail-over', 'replica down', 'data loss'],
  postgres: ['kill -9', 'silent link', 'lost replies', 'fail-over', 'eviction', 'data loss'],
  mariadb: ['stall', 'cut link', 'lost replies', 'eviction', 'restart', 'store freeze'],
  sqlite: ['kill -9', 'freeze', 'stall', 'clock jump', 'eviction', 'store freeze'],
};

/** Every second worker of these runs is the released version. */
const MIXED: RunOptions['backend'][] = ['redis', 'zookeeper', 'mariadb'];

const launcher = new Launcher();

function run(backend: RunOptions['backend'], options: Partial<RunOptions>, isMixed = false) {
  return launcher.launch(async () => ({
    backend,
    seed: '1',
    leaseMs: 4000,
    workers: 3,
    ...options,
    dataUrl: await freshDatabase(TARGETS[backend].data),
    releasedDir: isMixed ? await releasedDir() : undefined,
  }));
}

describe.concurrent('a seeded run', () => {
  for (const backend of Object.keys(TARGETS) as RunOptions['backend'][]) {
    const target = TARGETS[backend];
    it.skipIf(lacks(...target.needs, target.data))(
      `breaks no promise on ${target.title}`,
      { timeout: TIMEOUT_MS },
      async () => {
        const result = await run(
          backend,
          { only: ['freeze before a write', ...SHARES[backend]] },
          MIXED.includes(backend),
        );
        expect(explain(result)).toBe('');
        // The faults did strike holders, or the run would prove nothing.
        expect(result.counts.faults).toBe(SHARES[backend].length + 1);
        expect(result.counts.refused).toBeGreaterThan(0);
        expect(entriesOf(result.blows, 'aimed').map(({ point }) => point)).toContain('between read and write');
      },
    );
  }

  describe.skipIf(lacks('redis-server', 'postgres'))('on Redis', { timeout: TIMEOUT_MS }, () => {
    const only = ['freeze before a write', 'stall'] as const;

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

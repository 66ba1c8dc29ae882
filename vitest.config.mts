import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';
import { BaseSequencer, type TestSpecification } from 'vitest/node';

const lib = fileURLToPath(new URL('lib', import.meta.url));

/** These take minutes. A fresh clone's files are started by size, which would leave one of them running alone at the end. */
const SLOWEST = /test\/(package\/install|sample\/demo|faults\/short-runs)\.test\.ts$/;

class SlowestFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = ({ moduleId }: TestSpecification): number => (SLOWEST.test(moduleId) ? 0 : 1);
    return (await super.sort(files)).sort((a, b) => rank(a) - rank(b));
  }
}

export default defineConfig({
  resolve: {
    alias: [
      { find: /^nestjs-distributed-lock$/, replacement: `${lib}/index.ts` },
      { find: /^nestjs-distributed-lock\/(.+)$/, replacement: `${lib}/$1.ts` },
    ],
  },
  test: {
    include: ['test/**/*.test.ts'],
    globalSetup: ['test/support/global-setup.ts'],
    reporters: ['default', './test/support/skip-reporter.ts'],
    sequence: { sequencer: SlowestFirst },
    testTimeout: 60_000,
    hookTimeout: 90_000,
    // Most tests wait for a lease, so two cores carry three files. Many more would make renewals late.
    maxWorkers: 3,
    maxConcurrency: 16,
  },
});

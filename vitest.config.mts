import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';

const lib = fileURLToPath(new URL('lib', import.meta.url));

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
    testTimeout: 60_000,
    hookTimeout: 90_000,
    // Most tests wait for a lease, so two cores carry three files. Many more would make renewals late.
    maxWorkers: 3,
    maxConcurrency: 16,
  },
});

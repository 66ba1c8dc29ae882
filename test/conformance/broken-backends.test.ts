import type { Claim, LockBackend, LockStore } from 'nestjs-distributed-lock';
import { conformanceCases, memoryBackend } from 'nestjs-distributed-lock/testing';
import { describe, expect, it } from 'vitest';

/** The memory back end, shown each claim with some of its members changed. */
function distorting(backend: LockBackend, distort: (claim: Claim) => Partial<Claim>): LockBackend {
  return {
    type: 'broken',
    open(context) {
      const store = backend.open(context);
      const shown = new Map<Claim, Claim>();
      const overrides: Partial<LockStore> = {
        enqueue(claim) {
          const changes = distort(claim);
          shown.set(claim, overlay(claim, changes));
          store.enqueue(shown.get(claim)!);
        },
        release: (claim) => store.release(shown.get(claim)!),
      };
      return overlay(store, overrides);
    },
  };
}

function overlay<T extends object>(base: T, changes: Partial<T>): T {
  return new Proxy(base, {
    get(_, name) {
      const value = (changes as any)[name] ?? (base as any)[name];
      return typeof value === 'function' ? value.bind(base) : value;
    },
  });
}

const faults: [string, string, (claim: Claim) => Partial<Claim>][] = [
  ['lets everyone in', 'admits one holder at a time', ({ id }) => ({ key: id })],
  ['takes writers for readers', 'never has a writer beside', () => ({ mode: 'read' })],
  ['gives one permit too many', 'gives out every permit', ({ permits }) => ({ permits: permits + 1 })],
  ['mixes semaphores with locks', 'keeps a semaphore and a lock', () => ({ kind: 'lock' })],
  ['ignores case', 'each key: case', ({ key }) => ({ key: key.toLowerCase() })],
  ['cuts keys short', 'each key: long keys', ({ key }) => ({ key: key.slice(0, 255) })],
  ['repeats a token', 'rising tokens across idle', (claim) => ({ grant: () => claim.grant(1n) })],
  ['tells no evicted holder', 'holder that was evicted', () => ({ drop: () => {} })],
];

describe.concurrent('the conformance suite', () => {
  for (const [fault, caseName, distort] of faults) {
    it(`fails a back end that ${fault}`, async () => {
      const caseWith = (change: typeof distort) =>
        conformanceCases({
          abilities: [],
          createSpace() {
            const backend = memoryBackend();
            return { link: () => ({ backend: distorting(backend, change) }), countEntries: () => backend.size };
          },
        }).find(({ name }) => name.includes(caseName))!;

      await caseWith(() => ({})).run();
      await expect(caseWith(distort).run()).rejects.toThrow();
    });
  }
});

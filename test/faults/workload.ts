import type { Goal } from './checks/progress.js';

export const COUNTERS = ['counter:a', 'counter:b'] as const;
export const PERMITS = 2;

/** Where in a holder's work a fault can be aimed, and the key that it holds there. */
export const POINTS = {
  'before the transaction': COUNTERS[0],
  'between read and write': COUNTERS[0],
  'under the read lock': 'catalog',
  'under the write lock': 'catalog',
  'with a permit': 'pool',
} as const;

export type Point = keyof typeof POINTS;

/** What the workers do all the time, and so must do again after a fault. */
export const GOALS: Goal[] = [
  ...COUNTERS.map((key) => ({ key, update: true as const })),
  { key: 'catalog', mode: 'read' },
  { key: 'catalog', mode: 'write' },
  { key: 'pool', mode: 'semaphore' },
];

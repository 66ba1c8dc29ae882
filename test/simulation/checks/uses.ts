import type { EntryOf } from '../history.js';
import type { faultsIn, tripsIn } from './faults.js';

/** All that the history says about one call of a recipe. */
export interface Use extends EntryOf<'began'> {
  worked?: EntryOf<'worked'>;
  returned?: EntryOf<'returned'>;
}

/** What the faults of a run allow a rule to assume. */
export interface Conditions {
  /** Whether the store kept its data between two times. The recipes promise nothing across a loss of it. */
  kept: (from: number, to: number) => boolean;
  faultsOf: ReturnType<typeof faultsIn>;
  tripOf: ReturnType<typeof tripsIn>;
  /** Whether a fault struck any process between two times, or in the two leases before. */
  isAfterFault: (from: number, to: number) => boolean;
  /** Whether Nest's shutdown hooks had run in a process by some time. */
  hasDrained: (worker: string, at: number) => boolean;
}

/** Judges the calls for one key. */
export type Rule = (uses: Use[], conditions: Conditions) => Generator<[at: number, text: string]>;

export { endOf, succeeded } from '../../faults/checks/recipes/uses.js';
export const byStart = (uses: Use[]) => uses.filter(({ worked }) => worked).sort((a, b) => a.worked!.at - b.worked!.at);

import { entriesOf, type Entry, type Setup } from '../history.js';

/** After several silences in a row, a client takes up to this many leases to give up a connection that is dead. */
const FELT_FOR_LEASES = 1.6;

/** Gives the faults that can have touched a process between two times. */
export function faultsIn(history: readonly Entry[], { leaseMs }: Setup) {
  const faults = entriesOf(history, 'fault').filter(({ kind }) => kind !== 'duplicates' && kind !== 'drain');
  return (worker: string, from: number, to: number) =>
    faults.filter(
      ({ victim, at, ms }) =>
        at <= to && at + ms + FELT_FOR_LEASES * leaseMs >= from && [worker, 'store'].includes(victim),
    );
}

/** A message that takes less than this share of a lease breaks no connection, and makes no claim stale. */
const HARMLESS_DELAY_LEASES = 0.08;

/**
 * Gives the longest time that a message of a process can have taken between two times. It is `Infinity` if a fault may
 * have cost the process its place in a queue.
 */
export function tripsIn(history: readonly Entry[], setup: Setup) {
  const faultsOf = faultsIn(history, setup);
  const drained = new Set(entriesOf(history, 'fault').flatMap(({ kind, victim }) => (kind === 'drain' ? victim : [])));
  return (worker: string, from: number, to: number): number => {
    let delayMs = 0;
    for (const { kind, at, ms } of faultsOf(worker, from, to)) {
      // The fault of a slow link is recorded as lasting twice its longest delay.
      if (kind !== 'slow' || ms / 2 > HARMLESS_DELAY_LEASES * setup.leaseMs) return Infinity;
      if (at + ms >= from) delayMs = Math.max(delayMs, ms / 2);
    }
    // A process that has drained may have to connect first.
    return (setup.latencyMs + delayMs) * (drained.has(worker) ? 7 / 3 : 1);
  };
}

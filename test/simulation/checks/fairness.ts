import type { Entry, Finding, Setup } from '../history.js';
import { stretched } from '../world.js';
import { tripsIn } from './faults.js';
import type { LockCall } from './locks.js';

/** Nobody overtakes a caller whose link works, however slowly, unless they asked within `batchWindow` of it. */
export function* checkFairness(
  calls: readonly LockCall[],
  history: readonly Entry[],
  setup: Setup,
): Generator<Finding> {
  const tripOf = tripsIn(history, setup);
  const single = calls.filter(({ keys, isNested }) => keys.length === 1 && !isNested);
  for (const [index, first] of single.entries()) {
    const waitedUntil = (first.entered ?? first.ended)?.at;
    if (waitedUntil === undefined || first.waitMs === 0) continue;
    for (let at = index + 1, later; (later = single[at]) && later.at < waitedUntil; at++) {
      if (!later.entered || later.entered.at > waitedUntil || later.keys[0] !== first.keys[0]) continue;
      const mayShare = first.mode === later.mode && (first.mode === 'read' || first.mode === 'semaphore');
      // Between processes, the order is that of arrival: a request may wait for the one before it, and then travels.
      const travelMs = 3 * tripOf(first.worker, first.at, mayShare ? waitedUntil : later.entered.at);
      if (travelMs === Infinity) continue;
      const windowMs = stretched(setup.batchWindowMs);
      const marginMs = later.worker !== first.worker ? windowMs + travelMs : mayShare ? windowMs : 0;
      if (later.at - first.at <= marginMs) continue;
      // Two who were let in together may hear of it in either order.
      if (mayShare && waitedUntil - later.entered.at <= stretched(travelMs)) continue;
      yield { check: 'fairness', at: later.entered.at, text: `${later.call} overtook ${first.call}` };
    }
  }
}

// A worker that is bundled with the released version, and so uses only what that has.
import { Locker } from '../../../lib/core/locker.js';
import { serve } from '../worker.js';
import { COUNTERS } from '../workload.js';
import { type Candidate, standForElection } from './election.js';
import { useLocks } from './locks.js';
import { toldToRest } from './process.js';
import { typeormLayer, update } from './updates.js';

void serve({
  Locks: Locker,
  work(locks, data) {
    const count = (keys: string[]) => update(locks, keys, 'updates by the released version', typeormLayer(data));
    // That version's Locker has `elect`.
    const election = standForElection(locks as Locker & Candidate);
    return Promise.all([useLocks(locks, count), election, toldToRest.then(() => count([COUNTERS[0]]))]);
  },
});

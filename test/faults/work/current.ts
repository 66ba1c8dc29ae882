// A worker that runs today's code, and uses all of it.
import { hookDataSource } from '../../../lib/fencing/adapters/typeorm/hooks.js';
import { serve } from '../worker.js';
import { COUNTERS } from '../workload.js';
import { standForElection } from './election.js';
import { openKysely } from './kysely.js';
import { incrementWithListeners } from './listeners.js';
import { useLocks } from './locks.js';
import { updateInOwnTransaction } from './own-transaction.js';
import { backgroundEnded, chance, job, random, toldToRest } from './process.js';
import { Locks, useRecipes } from './recipes.js';
import { type Change, increment, type Layer, typeormLayer, update } from './updates.js';

void serve({
  Locks,
  async work(locks, data) {
    // As the module does for a DataSource that Nest provides.
    hookDataSource(data);
    await using kysely = openKysely(job.dataUrl);
    const typeorm = typeormLayer(data);
    const ways: [Layer, (keys: string[], change: Change) => Promise<boolean>][] = [
      [typeorm, (keys, change) => update(locks, keys, 'updates through TypeORM', typeorm, change)],
      [kysely, (keys, change) => update(locks, keys, 'updates through Kysely', kysely, change)],
      [typeorm, (keys, change) => updateInOwnTransaction(locks, keys, data, change)],
    ];
    const count = (keys: string[]) => {
      const [layer, way] = random.pick(ways);
      return way(keys, chance(0.1) ? incrementWithListeners(locks, layer) : increment);
    };
    const countInEachWay = async () => {
      for (const [, way] of ways) await way([COUNTERS[1]], increment);
      await ways[0]![1]([COUNTERS[0]], incrementWithListeners(locks, typeorm));
    };
    await Promise.all([
      useLocks(locks, count),
      standForElection(locks),
      useRecipes(locks),
      toldToRest.then(countInEachWay),
    ]);
    await backgroundEnded();
  },
});

// The worker of a control. It has only locks and plain updates, so that it fails for the one reason that it must.
import { Locker } from '../../../lib/core/locker.js';
import { serve } from '../worker.js';
import { useLocks } from './locks.js';
import { typeormLayer, update } from './updates.js';

void serve({
  Locks: Locker,
  work: (locks, data) => useLocks(locks, (keys) => update(locks, keys, 'updates through TypeORM', typeormLayer(data))),
});

import { setTimeout as sleep } from 'node:timers/promises';
import type { DataSource } from 'typeorm';
import type { Locker } from '../../../lib/core/locker.js';
import { monoMs } from '../history.js';
import { take } from './holder.js';
import { journal, random } from './process.js';
import { type Change, prepare, recordOutcome, typeormLayer } from './updates.js';

/** Opens a transaction, and then takes the keys. It goes on for a while after the locked call has returned. */
export async function updateInOwnTransaction(locks: Locker, keys: string[], data: DataSource, change: Change) {
  const kind = "updates in the caller's transaction";
  return await take(locks, { keys, mode: 'exclusive', kind }, async (withLock, call) => {
    let before = 0;
    const isCommitted = await recordOutcome(call, () =>
      data.transaction('READ COMMITTED', async (manager) => {
        await withLock(async (hold) => {
          await prepare(hold);
          await typeormLayer(manager).transaction((sql) => change(sql, hold));
        });
        await sleep(random.between(10, 60));
        before = monoMs();
      }),
    );
    // A loss fails the commit. So the caller is told that it had the lock until the end, and nobody else may have had it.
    if (isCommitted) journal.record({ type: 'held', call, before });
  });
}

import { EventEmitter } from 'node:events';
import type { Locker } from '../../../lib/core/locker.js';
import { writeNote } from '../counters.js';
import { believes, type Hold } from './holder.js';
import { chance, inBackground, journal } from './process.js';
import { type Change, CHANGE_OF_MIND, increment, type Layer, update } from './updates.js';

/** A write with no lock. It waits for the end of the holder's transaction, and must outlive a rollback of that. */
async function note(layer: Layer, { call, lock }: Hold): Promise<void> {
  try {
    await writeNote(layer.sql, lock.key, call);
    journal.record({ type: 'noted', key: lock.key, call });
  } catch (error: any) {
    if (error.code !== 'LOCK_TIMEOUT') throw error;
  }
}

/**
 * An update whose holder emits an event inside its transaction, and is then rolled back half of the time. The listeners
 * write through the same layer. One that entered the holder's lock would have its token, and one that joined its
 * transaction would lose an acknowledged write.
 */
export function incrementWithListeners(locks: Locker, layer: Layer): Change {
  const events = new EventEmitter<{ changing: [Hold] }>()
    .on('changing', (hold) => inBackground(note(layer, hold)))
    .on('changing', ({ lock }) => inBackground(update(locks, [...lock.keys], 'updates by a listener', layer)));
  return async (sql, hold) => {
    events.emit('changing', hold);
    await increment(sql, hold);
    if (chance(0.5) && believes(hold)) throw CHANGE_OF_MIND;
  };
}

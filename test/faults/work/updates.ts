// The updates of the counters, by read, pause and write.
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import type { DataSource, EntityManager } from 'typeorm';
import type { Locker } from '../../../lib/core/locker.js';
import { readHead, type Sql, sqlOf, writeHead } from '../counters.js';
import { COUNTERS, type Point } from '../workload.js';
import type { WorkKind } from '../work-kinds.js';
import { dwell, type Hold, take } from './holder.js';
import { job, journal, random } from './process.js';

/** A data layer. */
export interface Layer {
  /** Sends a statement through the root client. */
  sql: Sql;
  transaction(work: (sql: Sql) => Promise<void>): Promise<void>;
}

/** What a holder does inside its transaction. */
export type Change = (sql: Sql, hold: Hold) => Promise<void>;

/** What a holder throws to have its transaction rolled back. */
export const CHANGE_OF_MIND = new Error('The holder changed its mind.');

export function typeormLayer(source: DataSource | EntityManager): Layer {
  return {
    sql: sqlOf(source),
    async transaction(work) {
      // Nothing ends an unfenced transaction, so a halted worker's would keep its rows from everybody else.
      await (job.fenced ? fencedTransaction(source, (manager) => work(sqlOf(manager))) : work(sqlOf(source)));
    },
  };
}

const pointFor = ({ lock }: Hold, point: Point) => (lock.key === COUNTERS[0] ? point : undefined);

export const increment: Change = async (sql, hold) => {
  const { call, lock } = hold;
  const heads = [];
  for (const key of lock.keys) heads.push({ key, head: await readHead(sql, key) });
  await dwell(hold, pointFor(hold, 'between read and write'), random.between(10, 40));
  for (const { key, head } of heads) await writeHead(sql, key, call, head, lock.tokenFor(key));
};

export function prepare(hold: Hold): Promise<void> {
  return dwell(hold, pointFor(hold, 'before the transaction'), random.between(0, 20));
}

/** Records what the caller is told about its transaction, and gives whether that was committed. */
export async function recordOutcome(call: string, transaction: () => Promise<void>): Promise<boolean> {
  try {
    await transaction();
  } catch (error: any) {
    if (error.code === 'LOCK_LOST')
      journal.record({ type: 'refused', call, byToken: /has written/.test(error.message) });
    if (error !== CHANGE_OF_MIND) throw error;
    journal.record({ type: 'undone', call });
    return false;
  }
  journal.record({ type: 'acknowledged', call });
  return true;
}

/** Takes the keys, and then opens a transaction. */
export async function update(locks: Locker, keys: string[], kind: WorkKind, layer: Layer, change = increment) {
  return await take(locks, { keys, mode: 'exclusive', kind }, (withLock) =>
    withLock(async (hold) => {
      await prepare(hold);
      await recordOutcome(hold.call, () => layer.transaction((sql) => change(sql, hold)));
    }),
  );
}

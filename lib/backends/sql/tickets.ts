import { createHash } from 'node:crypto';
import type { Dialect } from '../../sql-schema/dialects.js';
import type { Tables } from '../../sql-schema/tables.js';

/** How many counters the keys are spread over. It is part of the stored format. */
const SLOTS = 64;

/** The counter from which a key draws its tickets. It is part of the stored format. */
export function slotOf(key: string): number {
  return createHash('sha256').update(key).digest().readUInt8(0) % SLOTS;
}

/**
 * Raises a counter by `count`, and locks it until the commit. It is first raised to the clock, so tickets still rise
 * after a restore, a lossy fail-over or the loss of the table. `backward` is for `newestFirst`.
 */
export function drawTickets(
  dialect: Dialect,
  { tickets }: Tables,
  slot: number,
  count: number,
  backward = true,
): string {
  const clock = `${dialect.nowMs} * 1000`;
  const raise = `last_ticket = ${dialect.greatest(`${tickets}.last_ticket`, clock)} + ${count}`;
  const upsert = (row: string): string =>
    `INSERT INTO ${tickets} (slot, last_ticket) ${row} ${dialect.onConflict('slot')} ${raise}`;
  if (dialect.name !== 'postgres' || !backward) return upsert(`VALUES (${slot}, ${clock} + ${count})`);
  // The upsert passes every old version of the row, so it runs only if the row is missing or was changed just now.
  const update = `UPDATE ${tickets} SET ${raise} WHERE ctid = (SELECT ctid FROM ${newestFirst(tickets, slot)}) RETURNING 1`;
  return `WITH raised AS (${update}) ${upsert(`SELECT ${slot}, ${clock} + ${count} WHERE NOT EXISTS (SELECT FROM raised)`)}`;
}

/**
 * While a backup holds an old snapshot, PostgreSQL keeps every version of a counter's row, and its index lists the
 * newest last. This reads the index backward. With `slot = …`, the planner would drop the order.
 */
function newestFirst(tickets: string, slot: number): string {
  return `${tickets} WHERE slot BETWEEN ${slot} AND ${slot} ORDER BY slot DESC LIMIT 1`;
}

/** Asks PostgreSQL where the newest version of a counter is. */
export function selectPlace({ tickets }: Tables, slot: number): string {
  return `SELECT ctid FROM ${newestFirst(tickets, slot)}`;
}

/** A table expression with one row, whose `last_ticket` is the highest ticket that the slot has given out. */
export function counterRow(dialect: Dialect, { tickets }: Tables, slot: number, backward = true): string {
  const row = dialect.name === 'postgres' && backward ? newestFirst(tickets, slot) : `${tickets} WHERE slot = ${slot}`;
  return `(SELECT last_ticket FROM ${row}) AS counter`;
}

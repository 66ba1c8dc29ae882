import type { Tally } from './load.js';
import { CONTROL, type Route } from './routes.js';

/** A route that ran, with what the database says afterwards. */
export interface Result extends Tally {
  readonly route: Route;
  /** The units in stock beforehand. */
  readonly offered: number;
  readonly sold: number;
  readonly stock: number;
}

/** A route that could not run here. */
export interface Skipped {
  readonly route: Route;
  readonly obstacle: string;
}

export type Row = Result | Skipped;

/** Why a guarded route failed, unless it sold its stock exactly and gave a receipt for each unit. */
export function faultOf(row: Row): string | undefined {
  if ('obstacle' in row || row.route.name === CONTROL) return undefined;
  const { route, offered, sold, stock, receipts } = row;
  if (sold === offered && stock === 0 && receipts === sold) return undefined;
  return `FAILED: /${route.name} sold ${sold} of ${offered}, gave ${receipts} receipts, and left ${stock} in stock.`;
}

function figuresOf({ offered, sold, errors, perSecond, p99Ms }: Result): string[] {
  return [...[sold, Math.max(0, sold - offered), errors, Math.round(perSecond)].map(String), `${Math.round(p99Ms)} ms`];
}

export function formatTable(rows: readonly Row[]): string {
  const line = (route: string, guard: string, rest: string[]): string =>
    route.padEnd(20) + guard.padEnd(23) + rest.map((cell, n) => cell.padStart([5, 10, 8, 12, 10][n] ?? 0)).join('');
  return [
    line('route', 'guarded by', ['sold', 'oversold', 'errors', 'requests/s', 'p99']),
    ...rows.map((row) =>
      line(`/${row.route.name}`, row.route.guard, 'obstacle' in row ? [` ${row.obstacle}`] : figuresOf(row)),
    ),
  ].join('\n');
}

/** What to say under the table. */
export function formatVerdict(rows: readonly Row[]): string {
  const results = rows.filter((row): row is Result => !('obstacle' in row));
  const guarded = results.find(({ route }) => route.name !== CONTROL);
  const faults = results.flatMap((result) => faultOf(result) ?? []);
  return [
    ...results.flatMap(({ route, firstError }) => (firstError ? `First error on /${route.name}: ${firstError}` : [])),
    ...results
      .filter(({ route }) => route.name === CONTROL)
      .map(({ sold, offered }) => `Without a lock, ${offered} units were sold ${sold} times.`),
    ...(guarded && faults.length === 0 ? [`Every guarded route that ran sold exactly ${guarded.offered}.`] : faults),
  ].join('\n');
}

import type { Row } from '../../sql-schema/dialects.js';
import type { Connection } from './database.js';

/** A `SELECT`, and its rows once its script has run. */
export interface Select {
  readonly sql: string;
  rows: Row[];
}

/** As `Script`, with each `SELECT` as an object that receives its rows. */
export interface Steps {
  readonly transaction?: readonly (string | Select)[];
  readonly after?: readonly (string | Select)[];
  /** The counter that the transaction locks, if any. */
  readonly slot?: number;
}

/** Makes a `SELECT` for `Steps`. */
export function select(sql: string): Select {
  return { sql, rows: [] };
}

/** Sends the steps as one script, and gives each `SELECT` its rows. */
export async function runSteps(connection: Connection, steps: Steps, timeoutMs: number): Promise<void> {
  const { transaction = [], after = [] } = steps;
  const sqlOf = (step: string | Select): string => (typeof step === 'string' ? step : step.sql);
  const results = await connection.run({ transaction: transaction.map(sqlOf), after: after.map(sqlOf) }, timeoutMs);
  const selects = [...transaction, ...after].filter((step) => typeof step !== 'string');
  if (results.length !== selects.length) throw new Error('The database did not answer every statement.');
  selects.forEach((each, index) => (each.rows = results[index] ?? []));
}

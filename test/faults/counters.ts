// The data that the locks protect. A counter's value is the name of its last update, and each update keeps the name
// that it read, so the checker can tell exactly which updates the last value is built on.
import type { DataSource, EntityManager } from 'typeorm';
import type { Counter } from './history.js';
import { COUNTERS } from './workload.js';

/** Sends one statement through some data layer, and gives its rows. */
export type Sql = (text: TemplateStringsArray, ...values: unknown[]) => Promise<any[]>;

export function sqlOf(source: DataSource | EntityManager): Sql {
  return (text, ...values) => source.sql(text, ...values);
}

export async function createCounters(source: DataSource): Promise<void> {
  await source.query('CREATE TABLE counters (name VARCHAR(20) PRIMARY KEY, head VARCHAR(20))');
  await source.query('CREATE TABLE updates (name VARCHAR(20), made_by VARCHAR(20), parent VARCHAR(20), token BIGINT)');
  await source.query('CREATE TABLE notes (name VARCHAR(20), made_by VARCHAR(20))');
  for (const name of COUNTERS) await source.sql`INSERT INTO counters (name) VALUES (${name})`;
}

/** Takes no row lock, so only the distributed lock and its fence protect the write that follows. */
export async function readHead(sql: Sql, name: string): Promise<string | null> {
  return (await sql`SELECT head FROM counters WHERE name = ${name}`)[0].head;
}

export async function writeHead(sql: Sql, name: string, call: string, parent: string | null, token: bigint) {
  await sql`INSERT INTO updates VALUES (${name}, ${call}, ${parent}, ${String(token)})`;
  await sql`UPDATE counters SET head = ${call} WHERE name = ${name}`;
}

export async function writeNote(sql: Sql, name: string, call: string): Promise<void> {
  await sql`INSERT INTO notes VALUES (${name}, ${call})`;
}

export async function readCounters(source: DataSource): Promise<Record<string, Counter>> {
  const counters: Record<string, Counter> = {};
  for (const name of COUNTERS) {
    const rows: any[] = await source.sql`SELECT made_by, parent, token FROM updates WHERE name = ${name}`;
    const updates = rows.map(({ made_by, parent, token }) => ({ call: made_by, parent, token }));
    const notes: any[] = await source.sql`SELECT made_by FROM notes WHERE name = ${name}`;
    counters[name] = { head: await readHead(sqlOf(source), name), updates, notes: notes.map(({ made_by }) => made_by) };
  }
  return counters;
}

import { join } from 'node:path';
import type { ConformanceLink } from 'nestjs-distributed-lock/testing';
import type { DataSource } from 'typeorm';
import { freshDatabase, tempDir } from '../../support/index.js';
import { type BackendSpec, buildBackend } from '../backend-spec.js';
import { openDataSource } from '../drivers/typeorm.js';
import type { RunningStore, Store } from '../store.js';

const LIST_TABLES: Record<string, string> = {
  postgres: 'SELECT tablename AS name FROM pg_tables WHERE schemaname = current_schema()',
  mysql: 'SELECT table_name AS name FROM information_schema.tables WHERE table_schema = database()',
  'better-sqlite3': "SELECT name FROM sqlite_master WHERE type = 'table'",
};

async function tablesOf(source: DataSource, namespace: string): Promise<string[]> {
  const tables = await source.query<{ name: string }[]>(LIST_TABLES[source.options.type]!);
  return tables.map(({ name }) => name).filter((name) => name.startsWith(namespace));
}

async function countRows(source: DataSource, namespace: string): Promise<number> {
  let rows = 0;
  for (const table of await tablesOf(source, namespace)) {
    rows += Number((await source.query(`SELECT count(*) AS n FROM ${table}`))[0].n);
  }
  return rows;
}

async function deleteClaims(source: DataSource, namespace: string): Promise<void> {
  const [table] = (await tablesOf(source, namespace)).filter((name) => name.includes('claim'));
  await source.query(`DELETE FROM ${table}`);
}

/** The PostgreSQL or MySQL database at the URL `address`. */
export async function runningDatabase(address: string): Promise<RunningStore> {
  const source = await openDataSource(address);
  return {
    // Sixteen cases with three instances each share a server's connections.
    spec: (namespace) => ({ driver: 'typeorm', address, namespace, options: { poolSize: 3 } }),
    countEntries: (namespace) => countRows(source, namespace),
    wipe: (namespace) => deleteClaims(source, namespace),
    stop: () => source.destroy(),
  };
}

/** SQLite has no link to cut. Its statement logger runs before each statement, and fails it by throwing. */
async function linkToFile(spec: BackendSpec): Promise<ConformanceLink> {
  const handles: { inTransaction: boolean }[] = [];
  let [isCut, statements] = [false, 0];
  const built = await buildBackend({
    ...spec,
    options: {
      prepareDatabase: (handle: { inTransaction: boolean }) => void handles.push(handle),
      verbose() {
        // An open transaction may finish, since it would otherwise keep the file from the other links.
        if (isCut && !handles.some((handle) => handle.inTransaction)) {
          throw Object.assign(new Error('disk I/O error'), { code: 'SQLITE_IOERR' });
        }
        statements++;
      },
    },
  });
  return { ...built, cut: () => void (isCut = true), heal: () => void (isCut = false), traffic: () => statements };
}

export const sqlite: Store = {
  name: 'SQLite',
  needs: [],
  polls: true,
  abilities: ['outage', 'partition', 'traffic', 'wipe'],
  async start() {
    const dir = tempDir('conformance');
    const fileOf = (namespace: string) => join(dir.path, `${namespace}.sqlite`);
    const onFile = async <T>(namespace: string, work: (source: DataSource, namespace: string) => Promise<T>) => {
      const source = await openDataSource(fileOf(namespace));
      return await work(source, namespace).finally(() => source.destroy());
    };
    return {
      spec: (namespace) => ({ driver: 'typeorm', address: fileOf(namespace), namespace }),
      link: linkToFile,
      countEntries: (namespace) => onFile(namespace, countRows),
      wipe: (namespace) => onFile(namespace, deleteClaims),
      stop: async () => dir[Symbol.dispose](),
    };
  },
};

export const postgres: Store = {
  name: 'PostgreSQL',
  needs: ['postgres'],
  polls: true,
  start: async () => await runningDatabase(await freshDatabase('postgres')),
};

export const mariadb: Store = {
  name: 'MariaDB',
  needs: ['mysql'],
  polls: true,
  start: async () => await runningDatabase(await freshDatabase('mysql')),
};

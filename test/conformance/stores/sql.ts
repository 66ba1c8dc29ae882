import { join } from 'node:path';
import type { ConformanceLink } from 'nestjs-distributed-lock/testing';
import type { DataSource } from 'typeorm';
import { freshDatabase, tempDir } from '../../support/index.js';
import { type BackendSpec, buildBackend } from '../backend-spec.js';
import { openDataSource } from '../drivers/typeorm.js';
import { type RunningStore, type Store, SERVER_ABILITIES } from '../store.js';

/** The counters that order new claims. Their number is fixed, so only rows beyond it count as entries. */
const TICKET_SLOTS = 64;

async function countRows(source: DataSource, namespace: string): Promise<number> {
  const count = async (table: string) => Number((await source.query(`SELECT count(*) AS n FROM ${table}`))[0].n);
  // The first request for a record creates their table.
  const records = await count(`${namespace}records`).catch(() => 0);
  return (
    records + (await count(`${namespace}claims`)) + Math.max(0, (await count(`${namespace}tickets`)) - TICKET_SLOTS)
  );
}

async function deleteClaims(source: DataSource, namespace: string): Promise<void> {
  await source.query(`DELETE FROM ${namespace}claims`);
}

/** The PostgreSQL or MySQL database at the URL `address`. */
export async function runningDatabase(address: string, driver: 'typeorm' | 'sql' = 'typeorm'): Promise<RunningStore> {
  const source = await openDataSource(address);
  return {
    spec: (namespace) => ({ driver, address, namespace }),
    countEntries: (namespace) => countRows(source, namespace),
    wipe: (namespace) => deleteClaims(source, namespace),
    stop: () => source.destroy(),
  };
}

/** SQLite has no link to cut. Its statement logger runs before each statement, and fails it by throwing. */
async function linkToFile(spec: BackendSpec): Promise<ConformanceLink> {
  let [isCut, statements] = [false, 0];
  const verbose = () => {
    if (isCut) throw Object.assign(new Error('disk I/O error'), { code: 'SQLITE_IOERR' });
    statements++;
  };
  const built = await buildBackend({ ...spec, options: { verbose } });
  return { ...built, cut: () => void (isCut = true), heal: () => void (isCut = false), traffic: () => statements };
}

export const sqlite: Store = {
  name: 'SQLite',
  needs: [],
  polls: true,
  abilities: ['outage', 'partition', 'traffic', 'wipe', 'records'],
  async start() {
    const dir = tempDir('conformance');
    const fileOf = (namespace: string) => join(dir.path, `${namespace}.sqlite`);
    const onFile = async <T>(namespace: string, work: (source: DataSource, namespace: string) => Promise<T>) => {
      const source = await openDataSource(`${fileOf(namespace)}-locks`);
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
  abilities: SERVER_ABILITIES,
  start: async () => await runningDatabase(await freshDatabase('postgres')),
};

export const mariadb: Store = {
  name: 'MariaDB',
  needs: ['mysql'],
  polls: true,
  abilities: SERVER_ABILITIES,
  start: async () => await runningDatabase(await freshDatabase('mysql')),
};

/** The same servers, reached by `sqlBackend`. */
export const withoutTypeorm: Store[] = (['postgres', 'mysql'] as const).map((name) => ({
  ...(name === 'postgres' ? postgres : mariadb),
  name: `sqlBackend on ${name}`,
  start: async () => await runningDatabase(await freshDatabase(name), 'sql'),
}));

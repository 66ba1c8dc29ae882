import { join } from 'node:path';
import type { BackendSpec } from '../../conformance/backend-spec.js';
import { openDataSource } from '../../conformance/drivers/typeorm.js';
import { type ManagedServer, startMariaDb, startPostgres, tempDir } from '../../support/index.js';
import { NAMESPACE, type RunningTarget, singleServer, type Target } from './target.js';

const specOf = (address: string): BackendSpec => ({ driver: 'typeorm', address, namespace: `${NAMESPACE}_` });

async function claimsIn(address: string): Promise<string[]> {
  const source = await openDataSource(address);
  const rows = await source
    .query<any[]>(`SELECT id, lock_key FROM ${NAMESPACE}_claims`)
    .finally(() => source.destroy());
  return rows.map(({ id, lock_key }) => `the claim ${id} on ${lock_key}`);
}

function database(server: ManagedServer): RunningTarget {
  return singleServer(server, specOf(server.url), () => claimsIn(server.url));
}

export const postgres: Target = {
  title: 'PostgreSQL',
  needs: ['postgres-server'],
  data: 'postgres',
  start: async () => database(await startPostgres()),
};

export const mariadb: Target = {
  title: 'MariaDB',
  needs: ['mariadb-server'],
  data: 'mysql',
  start: async () => database(await startMariaDb()),
};

export const sqlite: Target = {
  title: 'SQLite',
  needs: [],
  data: 'postgres',
  async start() {
    const dir = tempDir('faults');
    const spec = specOf(join(dir.path, 'app.sqlite'));
    const claimsFile = `${spec.address}-locks`;
    // TypeORM fails if several processes turn a new file to WAL at once.
    await (await openDataSource(spec.address)).destroy();
    return {
      spec,
      embedded: true,
      route: async () => ({ spec, proxies: [] }),
      faults: {
        async 'store freeze'(blow) {
          const source = await openDataSource(claimsFile);
          await source.query('BEGIN IMMEDIATE');
          await blow.stayDown();
          await source.destroy();
        },
      },
      entries: () => claimsIn(claimsFile),
      [Symbol.asyncDispose]: async () => dir.remove(),
    };
  },
};

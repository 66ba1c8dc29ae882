import { join } from 'node:path';
import { type DistributedLockOptions, LockService } from 'nestjs-distributed-lock';
import { typeormBackend } from 'nestjs-distributed-lock/typeorm';
import { DataSource, type DataSourceOptions, type EntityManager, EntitySchema } from 'typeorm';
import { freshDatabase, type Need, tempDir } from '../support/index.js';

export type DatabaseName = 'sqlite' | 'postgres' | 'mysql';

export const SERVERS: { name: DatabaseName; needs: Need[] }[] = [
  { name: 'postgres', needs: ['postgres'] },
  { name: 'mysql', needs: ['mysql'] },
];
export const DATABASES: typeof SERVERS = [{ name: 'sqlite', needs: [] }, ...SERVERS];

export const LEASE_MS = 2000;

export const Account = new EntitySchema<{ id: number; balance: number }>({
  name: 'account',
  columns: { id: { type: Number, primary: true }, balance: { type: Number } },
});

export async function balanceOf(source: DataSource | EntityManager, id = 1) {
  return (await source.getRepository(Account).findOneBy({ id }))?.balance;
}

/** A read and a write, which lose updates unless something keeps callers apart. */
export async function deposit(manager: EntityManager, amount: number, id = 1) {
  await manager.update(Account, id, { balance: (await balanceOf(manager, id))! + amount });
}

/** What a promise rejects with. Unlike `rejects`, it may be awaited later without an unhandled rejection. */
export function failureOf(work: Promise<unknown>): Promise<any> {
  return work.then(
    () => 'it did not fail',
    (error: unknown) => error,
  );
}

/** A slow disk would stall the event loop, and with it the renewals of the tests that run alongside. */
const prepareDatabase = (handle: { pragma(sql: string): unknown }) => void handle.pragma('synchronous = OFF');

/** A new database, and everything that one test opens on it. */
export async function startScene(name: DatabaseName) {
  const dir = name === 'sqlite' ? tempDir('sql') : undefined;
  const url = name === 'sqlite' ? '' : await freshDatabase(name);
  const file = dir ? join(dir.path, 'app.db') : '';
  const options = (dir ? { type: 'better-sqlite3', database: file, enableWAL: true } : { type: name, url }) as any;
  const closers: (() => unknown)[] = [];

  async function open(extra: object = {}) {
    const source = await new DataSource({ ...options, entities: [Account], prepareDatabase, ...extra }).initialize();
    closers.push(() => source.isInitialized && source.destroy());
    return source;
  }

  function start(source: DataSource | DataSourceOptions = options, settings: DistributedLockOptions = {}) {
    const locks = new LockService({ backend: typeormBackend(source), shutdownTimeout: 0, ...settings });
    closers.push(() => locks.close());
    return locks;
  }

  return {
    options,
    url,
    file,
    open,
    start,
    /** The database that has the claims. */
    openClaims: () => open(dir ? { database: `${file}-locks`, enableWAL: false } : {}),
    /** With the accounts 1 and 2, both empty. */
    async openBank(extra: object = {}) {
      const source = await open({ synchronize: true, ...extra });
      await source.manager.insert(Account, [
        { id: 1, balance: 0 },
        { id: 2, balance: 0 },
      ]);
      return source;
    },
    async [Symbol.asyncDispose]() {
      for (const close of closers.reverse()) await close();
      dir?.remove();
    },
  };
}

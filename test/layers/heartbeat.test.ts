// What the fence makes of a keep-alive statement that fails while the work waits for something else.
import { setTimeout as sleep } from 'node:timers/promises';
import { LockUsageError } from 'nestjs-distributed-lock';
import { type FenceAdapter, fencedTransaction as withAdapter } from 'nestjs-distributed-lock/fencing';
import { fencedTransaction as withPg } from 'nestjs-distributed-lock/pg';
import { fencedTransaction as withTypeorm } from 'nestjs-distributed-lock/typeorm';
import { Client } from 'pg';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { openDataSource } from '../conformance/drivers/typeorm.js';
import { lacks, until } from '../support/index.js';
import { type Bank, deposit, failureOf, openBank } from './bank.js';
import { VARIANTS } from './layers/index.js';
import { connectPg } from './layers/pg.js';

const LEASE_MS = 3000;

/** The fence's timer, at a quarter of the lease, fires twice before this one. */
const pay = () => sleep(LEASE_MS * 0.6);

describe.skipIf(lacks('postgres')).concurrent('on PostgreSQL', () => {
  let bank: Bank;
  beforeAll(async () => void (bank = await openBank('postgres')));
  afterAll(() => bank.close());

  const PID = 'SELECT pg_backend_pid() AS pid';
  const hangUp = (pid: number) => bank.query(`SELECT pg_terminate_backend(${pid}, 30000)`);
  const locked = <T>(key: string, work: () => T) => bank.start({ lease: LEASE_MS }).withLock(key, work);

  it("a call in the application's TypeORM transaction fails once the server has hung up", async () => {
    const source = await openDataSource(bank.url);
    let outcome: unknown;
    await locked('typeorm', () =>
      failureOf(
        source.transaction(async (manager) => {
          const work = async () => (await hangUp((await manager.query(PID))[0].pid), await pay());
          outcome = await failureOf(withTypeorm(manager, work));
        }),
      ),
    );
    await source.destroy();

    expect(outcome).toBeInstanceOf(Error);
  });

  it("a hang-up is not called the work's mistake", async () => {
    const layer = await connectPg(bank.url, 'postgres', 2);
    const work = async (client: any) => (await hangUp((await client.query(PID)).rows[0].pid), await pay());
    const outcome = await locked('pg', () => failureOf(layer.fenced(layer.root, work)));
    await layer.close();

    expect(outcome).toBeInstanceOf(Error);
    expect(outcome).not.toBeInstanceOf(LockUsageError);
  });

  const slowFailure = (statement: Promise<unknown>) => statement.finally(pay);

  it.each(VARIANTS.filter(({ dialect }) => dialect === 'postgres'))(
    'an error that a savepoint is yet to undo ends nothing with $name',
    async ({ connect }) => {
      const layer = await connect(bank.url, 'postgres', 2);
      const { id, key, balance } = await bank.openAccount();
      await locked(key, () =>
        layer.fenced(layer.root, async (tx: any) => {
          await failureOf(layer.savepoint(tx, (part) => slowFailure(layer.run(part, 'SELECT 1/0'))));
          // Past the idle limit, so the keep-alive must have gone on.
          await sleep(LEASE_MS + 500);
          await deposit(layer, tx, id, 1);
        }),
      ).finally(() => layer.close());

      expect(await balance()).toBe(1);
    },
  );

  it("such an error does not stop the keep-alive of the application's transaction", async () => {
    const layer = await connectPg(bank.url, 'postgres', 2);
    const { id, key, balance } = await bank.openAccount();
    await locked(key, () =>
      layer.transaction(async (tx) => {
        await layer.fenced(tx, () => deposit(layer, tx, id, 1));
        await failureOf(layer.savepoint(tx, (part) => slowFailure(layer.run(part, 'SELECT 1/0'))));
        await sleep(LEASE_MS + 500);
      }),
    ).finally(() => layer.close());

    expect(await balance()).toBe(1);
  });

  it("a layer of one's own may refuse the keep-alive", async () => {
    const client = new Client({ connectionString: bank.url });
    await client.connect();
    let [inSavepoint, refused] = [false, 0];
    const adapter: FenceAdapter<Client> = {
      database: client,
      dialect: 'postgres',
      async transaction(body) {
        await client.query('BEGIN');
        return await body(client).finally(() => client.query('COMMIT'));
      },
      query: async (tx, sql) =>
        inSavepoint ? Promise.reject(new Error(`refusal ${++refused}`)) : (await tx.query(sql)).rows,
    };
    const work = async () => {
      inSavepoint = true;
      await until(() => refused > 0);
      inSavepoint = false;
      return 'done';
    };

    expect(await locked('own', () => withAdapter(adapter, work)).finally(() => client.end())).toBe('done');
  });

  it.each(['in', 'after'])('a reservation is freed if its client is closed for an error %s the work', async (when) => {
    const client = new Client({ connectionString: bank.url });
    const locks = bank.start({ lease: LEASE_MS });
    const seat = (await locks.reserve(`seat ${when}`, '1h'))!;
    await client.connect();
    await client.query('BEGIN');
    const outcome = await failureOf(withPg(client, seat, () => when === 'in' && Promise.reject(new Error('declined'))));
    await client.end();
    await seat.release();

    expect(outcome instanceof Error).toBe(when === 'in');
    await until(async () => !(await locks.resume(seat.ticket)));
  });

  it('an error that a savepoint is yet to undo ends nothing with TypeORM', async () => {
    const source = await openDataSource(bank.url);
    const rows = await locked('savepoint', () =>
      withTypeorm(source, async (manager) => {
        await failureOf(manager.transaction((part) => slowFailure(part.query('SELECT 1/0'))));
        return await manager.query('SELECT 1 AS one');
      }),
    ).finally(() => source.destroy());

    expect(rows).toEqual([{ one: 1 }]);
  });
});

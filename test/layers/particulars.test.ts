import { AsyncLocalStorage } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { RequestContext } from '@mikro-orm/core';
import { ClsPluginTransactional, Transactional, TransactionHost } from '@nestjs-cls/transactional';
import { Inject, Injectable } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { eq, sql } from 'drizzle-orm';
import { drizzle as onSqlite } from 'drizzle-orm/better-sqlite3';
import { drizzle } from 'drizzle-orm/node-postgres';
import { alias, withReplicas } from 'drizzle-orm/pg-core';
import { Kysely, PostgresDialect, SqliteDialect } from 'kysely';
import { ClsModule } from 'nestjs-cls';
import { detach, DistributedLockModule, Locked, type LockService } from 'nestjs-distributed-lock';
import { fencedTransaction as withDrizzle } from 'nestjs-distributed-lock/drizzle';
import { fencedTransaction as withAdapter } from 'nestjs-distributed-lock/fencing';
import { fencedTransaction as withKysely } from 'nestjs-distributed-lock/kysely';
import { fencedTransaction as withPrisma } from 'nestjs-distributed-lock/prisma';
import { fencedTransaction as withSequelize } from 'nestjs-distributed-lock/sequelize';
import { fencedTransaction as withTypeorm } from 'nestjs-distributed-lock/typeorm';
import { Pool, Query } from 'pg';
import { Sequelize } from 'sequelize';
import { DataSource } from 'typeorm';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { readPage } from '../docs/markdown.js';
import { lacks } from '../support/index.js';
import { type Bank, checkpoint, deposit, failureOf, openBank } from './bank.js';
import { account as accounts, connectDrizzle } from './layers/drizzle.js';
import { VARIANTS } from './layers/index.js';
import { connectKysely } from './layers/kysely.js';
import type { Connected } from './layers/layer.js';
import { Account } from './layers/mikro-orm.js';

const boom = new Error('boom');

it('runs the very adapter that the manual shows', () => {
  const example = readPage('test/layers/knex-example.ts').prose;
  expect(readPage('docs/data-layers.md').blocks.map(({ code }) => code)).toContain(example);
});

it('refuses SQLite, and names the way that works', async () => {
  const sqlite = onSqlite(':memory:');
  const database: any = sqlite.$client;
  const calls = [
    withDrizzle(sqlite, () => 1),
    withKysely(new Kysely({ dialect: new SqliteDialect({ database }) }), () => 1),
    withSequelize(new Sequelize({ dialect: 'sqlite', dialectModule: {} }), () => 1),
    withAdapter({ database, dialect: 'sqlite', transaction() {}, query() {} } as any, () => 1),
  ];
  for (const error of await Promise.all(calls.map(failureOf))) {
    expect(error).toMatchObject({ code: 'LOCK_USAGE', message: expect.stringContaining('through TypeORM') });
  }
  database.close();
});

for (const dialect of ['postgres', 'mysql'] as const) {
  it.skipIf(lacks(dialect))(`lets all layers fence one key on ${dialect}, TypeORM too`, async () => {
    const bank = await openBank(dialect);
    const variants = VARIANTS.filter((each) => each.dialect === dialect);
    const layers = await Promise.all(variants.map(({ connect }) => connect(bank.url, dialect, 2)));
    const source = await new DataSource({ type: dialect, url: bank.url }).initialize();
    layers.push({
      root: source,
      fenced: withTypeorm,
      read: async (manager: any, id: number) =>
        (await manager.query(`SELECT * FROM account WHERE id = ${id}`))[0].balance,
      write: (manager: any, id: number, to: number) =>
        manager.query(`UPDATE account SET balance = ${to} WHERE id = ${id}`),
      close: () => source.destroy(),
    } as any);
    const { id, key, balance } = await bank.openAccount();
    const locks = bank.start({ batchWindow: 0 });

    // Each is evicted in turn, and the next layer takes over while the first is still at work.
    for (const [i, layer] of layers.entries()) {
      const next = layers[(i + 1) % layers.length]!;
      const done = checkpoint();
      const evicted = locks.withLock(key, () =>
        layer.fenced(layer.root, async (tx: unknown) => {
          await deposit(layer, tx, id, 1000);
          bank.backend.lose(key);
          await detach(() =>
            locks.withLock(key, () => next.fenced(next.root, (own: any) => deposit(next, own, id, 1))),
          );
          done.pass();
        }),
      );
      await expect(evicted).rejects.toMatchObject({ code: 'LOCK_LOST' });
      await done.passed;
    }

    expect(await balance()).toBe(layers.length);
    expect(await bank.query('SELECT * FROM distributed_lock_fences')).toHaveLength(1);
    await Promise.all([...layers, bank].map((each) => each.close()));
  });
}

describe.skipIf(lacks('postgres'))('on PostgreSQL', () => {
  let bank: Bank;
  let locks: LockService;
  const layers: Record<string, Connected> = {};

  beforeAll(async () => {
    bank = await openBank('postgres');
    locks = bank.start();
    for (const { name, dialect, connect } of VARIANTS) {
      if (dialect === 'postgres') layers[name.replace(' on postgres', '')] = await connect(bank.url, dialect, 4);
    }
  });
  afterAll(() => Promise.all([...Object.values(layers), bank].map((each) => each.close())));

  const fenced = (layer: Connected, key: string, work: (tx: any) => unknown, source = layer.root) =>
    locks.withLock(key, () => layer.fenced(source, work));

  it.concurrent("outlasts Prisma's 5 s for the work and 2 s for a connection", async () => {
    const layer = await VARIANTS.find(({ name }) => name === 'Prisma on postgres')!.connect(bank.url, 'postgres', 1);
    const [a, b] = [await bank.openAccount(), await bank.openAccount()];
    const begun = checkpoint();
    const slow = fenced(layer, a.key, async (tx) => {
      begun.pass();
      await sleep(5200);
      await deposit(layer, tx, a.id, 1);
    });
    await begun.passed;
    await Promise.all([slow, fenced(layer, b.key, (tx) => deposit(layer, tx, b.id, 1))]);

    expect([await a.balance(), await b.balance()]).toEqual([1, 1]);
    await layer.close();
  });

  it.concurrent("keeps the application's transaction open past a lease after the fenced call", async () => {
    const layer = layers.Drizzle!;
    const { id, key, balance } = await bank.openAccount();
    await layer.transaction(async (tx) => {
      await bank
        .start({ lease: 4000 })
        .withLock(key, () => layer.fenced(tx, (inner: any) => deposit(layer, inner, id, 1)));
      await sleep(5000);
    });

    expect(await balance()).toBe(1);
  });

  it('opens each transaction at the level that is asked for', async () => {
    const { id, key, balance } = await bank.openAccount();
    const sql = `UPDATE account SET balance = balance + 1 WHERE id = ${id} AND current_setting('transaction_isolation') = 'serializable'`;
    for (const layer of Object.values(layers)) {
      for (const options of [{ isolationLevel: 'SERIALIZABLE' }, {}]) {
        await locks.withLock(key, () => layer.fenced(layer.root, (tx: unknown) => layer.run(tx, sql), options));
      }
    }

    expect(await balance()).toBe(Object.keys(layers).length);
  });

  it('survives a server that ends the connection, on every layer', async () => {
    const { id, key, balance } = await bank.openAccount();
    for (const layer of Object.values(layers)) {
      const call = fenced(layer, key, async (tx) => {
        await deposit(layer, tx, id, 1);
        await bank.query(
          "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'",
        );
      });
      expect(await failureOf(call)).toBeInstanceOf(Error);
      await fenced(layer, key, (tx) => deposit(layer, tx, id, 10));
    }

    expect(await balance()).toBe(10 * Object.keys(layers).length);
  });

  describe('what is easily left outside', () => {
    it("runs the array of Prisma's tx.$transaction in a savepoint", async () => {
      const layer = layers.Prisma!;
      const [a, b] = [await bank.openAccount(), await bank.openAccount()];
      const credit = (tx: any, id: number) => tx.account.update({ where: { id }, data: { balance: { increment: 1 } } });
      let kept: any;
      const undone = fenced(layer, a.key, async (tx) => {
        await (kept = tx).$transaction([credit(tx, a.id)]);
        throw boom;
      });
      await expect(undone).rejects.toBe(boom);
      expect(await a.balance()).toBe(0);
      await expect(kept.$transaction([credit(kept, a.id)])).rejects.toThrow();

      await fenced(layer, a.key, async (tx) => {
        await expect(tx.$transaction([credit(tx, a.id), credit(tx, -1)])).rejects.toThrow();
        expect(await tx.$transaction([credit(tx, b.id), credit(tx, b.id)])).toMatchObject([
          { balance: 1 },
          { balance: 2 },
        ]);
      });
      expect([await a.balance(), await b.balance()]).toEqual([0, 2]);
    });

    it('fences Prisma under an extension that puts each query in a batch, as for row-level security', async () => {
      const layer = layers.Prisma!;
      const { id, key, balance } = await bank.openAccount();
      const { root } = layer;
      const $allOperations = async ({ args, query }: any) =>
        (await root.$transaction([root.$executeRaw`SELECT set_config('app.tenant', 'acme', true)`, query(args)]))[1];
      const extended = root.$extends({ query: { $allModels: { $allOperations } } });
      let kept: unknown;
      const evicted = async (tx: unknown) => {
        await deposit(layer, (kept = tx), id, 100);
        bank.backend.lose(key);
        await layer.write(tx, id, 99);
      };
      await expect(fenced(layer, key, evicted, extended)).rejects.toMatchObject({ code: 'LOCK_LOST' });
      await expect(layer.write(kept, id, 98)).rejects.toThrow();
      expect(await balance()).toBe(0);

      const work = async (tx: any) => {
        await Promise.all([layer.read(tx, id), deposit(layer, tx, id, 1)]);
        await tx.$transaction((part: unknown) => deposit(layer, part, id, 10));
        // Awaited in a way that cannot be seen.
        await new Promise((resolve, reject) =>
          setImmediate(() => void deposit(layer, tx, id, 50).then(resolve, reject)),
        );
        await deposit(layer, extended, id, 50);
      };
      await fenced(layer, key, work, extended);
      await deposit(layer, extended, id, 1000);
      expect(await balance()).toBe(1111);
    });

    it("keeps a nested write of Prisma's root client whole", async () => {
      const layer = layers.Prisma!;
      const { id, key, balance } = await bank.openAccount();
      await bank.query('CREATE TABLE entry (id INTEGER PRIMARY KEY, "accountId" INTEGER)');
      await fenced(layer, key, async (tx) => {
        const data = { balance: 100, entries: { connect: { id: 9999 } } };
        expect(await failureOf(layer.root.account.update({ where: { id }, data }))).toMatchObject({ code: 'P2018' });
        await deposit(layer, tx, id, 1);
      });

      expect(await balance()).toBe(1);
    });

    it('joins the Kysely instances that were derived before the first fenced call', async () => {
      const layer = await connectKysely(bank.url, 'postgres', 3);
      const { id, key, balance } = await bank.openAccount();
      const [one, other] = [layer.root.withSchema('public'), layer.root.withSchema('public')];
      const work = async () => {
        for (const db of [other, layer.root]) await deposit(layer, db, id, 1);
        await layer.transaction((own) => layer.run(own, 'INSERT INTO account VALUES (9000, 0)'));
        throw new Error(`read ${await layer.read(one, id)}`);
      };

      expect([(await failureOf(fenced(layer, key, work, one))).message, await balance()]).toEqual(['read 2', 0]);
      expect(await bank.query('SELECT * FROM account WHERE id = 9000')).toHaveLength(1);
      await layer.close();
    });

    it("does not make a DataLoader's $queryRaw wait for the work that awaits it", async () => {
      const layer = layers.Prisma!;
      const load = () =>
        new Promise((resolve, reject) =>
          setImmediate(() =>
            layer.root.$queryRaw`SELECT 7 AS n`.then(
              (rows: unknown) => resolve(rows),
              (error: unknown) => reject(error),
            ),
          ),
        );

      expect(await locks.withLock('loader', () => layer.fenced(layer.root, load), { wait: 1000 })).toEqual([{ n: 7 }]);
    });

    it("keeps the null of a left join on Drizzle's root client", async () => {
      const layer = layers.Drizzle!;
      const { id, key } = await bank.openAccount();
      const other = alias(accounts, 'other');
      const join = () =>
        layer.root.select().from(accounts).leftJoin(other, eq(other.id, -1)).where(eq(accounts.id, id));

      expect(await fenced(layer, key, async () => await join())).toEqual([
        { account: { id, balance: 0 }, other: null },
      ]);
    });

    it('joins a Drizzle statement that was prepared at boot, and the read of a replica', async () => {
      const [primary, replica] = [
        await connectDrizzle(bank.url, 'postgres', 2),
        await connectDrizzle(bank.url, 'postgres', 2),
      ];
      const db = withReplicas(primary.root, [replica.root]);
      const { id, key, balance } = await bank.openAccount();
      const setFive = db
        .update(accounts)
        .set({ balance: 5 })
        .where(eq(accounts.id, sql.placeholder('id')))
        .prepare('five');
      const call = fenced(
        primary,
        key,
        async () => {
          await setFive.execute({ id });
          throw new Error(`read ${await primary.read(db, id)}`);
        },
        db,
      );

      expect([(await failureOf(call)).message, await balance()]).toEqual(['read 5', 0]);
      await Promise.all([primary.close(), replica.close()]);
    });

    it("joins Sequelize's findOrCreate", async () => {
      const layer = layers.Sequelize!;
      const create = (id: number) =>
        layer.root.models.account.findOrCreate({ where: { id }, defaults: { balance: 0 } });
      await failureOf(fenced(layer, 'find', () => create(-7).then(() => Promise.reject(boom))));
      await fenced(layer, 'find', () => create(-8));
      await create(-9);

      expect(await bank.query('SELECT id FROM account WHERE id < 0 ORDER BY id')).toEqual([{ id: -9 }, { id: -8 }]);
    });

    it("frees the locks that a transaction kept before Sequelize's afterCommit hooks", async () => {
      const layer = layers.Sequelize!;
      let ran = false;
      await fenced(layer, 'outer', async (tx) => {
        await locks.withLock('kept', () => undefined);
        tx.afterCommit(() => locks.withLock('kept', () => (ran = true), { wait: 2000 }));
      });

      expect(ran).toBe(true);
    });

    it('joins the statements of the MikroORM fork that the call was given', async () => {
      const layer = layers.MikroORM!;
      const { id, key, balance } = await bank.openAccount();
      const em = layer.root.fork();
      const early = await em.findOneOrFail(Account, id);
      const update = () => em.nativeUpdate(Account, id, { balance: 5 }).then(() => Promise.reject(boom));
      await expect(fenced(layer, key, update, em)).rejects.toBe(boom);
      expect(await balance()).toBe(0);
      await expect(fenced(layer, key, () => (early.balance++, em.flush()), em)).rejects.toThrow(/Load it inside/);
      expect(await balance()).toBe(0);

      await em.nativeUpdate(Account, id, { balance: 7 });
      expect(await balance()).toBe(7);
    });

    it('does not say "ok" to work that catches the error of a stream', async () => {
      const { id, key, balance } = await bank.openAccount();
      // A cursor that gives all rows at once, since pg-cursor is not a dependency.
      class Cursor extends Query {
        private readonly answer = new Promise((resolve, reject) => this.on('end', resolve).on('error', reject));
        read = () => this.answer;
        close = async () => undefined;
      }
      const pool = new Pool({ connectionString: bank.url });
      const db = new Kysely<any>({ dialect: new PostgresDialect({ pool, cursor: Cursor as any }) });
      const streams: [Connected, unknown, (tx: any) => Promise<unknown>][] = [
        [layers.Kysely!, db, (tx) => tx.selectFrom('missing').selectAll().stream().next()],
        [layers.pg!, layers.pg!.root, (client) => client.query(new Cursor('SELECT 1 / 0')).read()],
      ];
      for (const [layer, source, stream] of streams) {
        const call = fenced(
          layer,
          key,
          async (tx) => {
            await deposit(layer, tx, id, 1);
            expect(await failureOf(stream(tx))).toBeInstanceOf(Error);
          },
          source,
        );
        await expect(call).rejects.toThrow(/an error had ended it/);
      }

      expect(await balance()).toBe(0);
      await db.destroy();
    });

    it('ends the call of an adapter that runs its body again', async () => {
      const { root } = layers["the manual's Knex adapter"]!;
      const adapter = {
        database: root,
        dialect: 'postgres' as const,
        transaction: (body: any) => root.transaction(body).catch(() => root.transaction(body)),
        query: async (trx: any, text: string) => (await trx.raw(text)).rows,
      };

      await expect(locks.withLock('again', () => withAdapter(adapter, () => Promise.reject(boom)))).rejects.toBe(boom);
    }, 15_000);
  });

  describe('Prisma', () => {
    it('gives a nested call the extensions of its own client, and keeps the fence out of them', async () => {
      const layer = layers.Prisma!;
      const { id, key, balance } = await bank.openAccount();
      const seen: string[] = [];
      const extended = layer.root.$extends({
        query: { $allOperations: ({ operation, args, query }: any) => (seen.push(operation), query(args)) },
        model: {
          account: {
            credit(this: any, amount: number) {
              return this.update({ where: { id }, data: { balance: { increment: amount } } });
            },
          },
        },
      });
      await fenced(layer, key, (tx) => tx.account.credit(1), extended);
      const undone = fenced(layer, key, async () => {
        await fenced(layer, key, (tx) => tx.$transaction((part: any) => part.account.credit(10)), extended);
        expect((await extended.account.credit(100)).balance).toBe(111);
        throw boom;
      });

      await expect(undone).rejects.toBe(boom);
      expect(seen).toEqual(['update', 'update', 'update']);
      expect(await balance()).toBe(1);
    });

    it('works with @Transactional() of nestjs-cls, which keeps a lock or a reservation until the commit', async () => {
      const layer = layers.Prisma!;
      const { id, key, balance } = await bank.openAccount();
      const adapter = {
        connection: layer.root,
        optionsFactory: (prisma: any) => ({
          wrapWithTransaction: (_options: unknown, work: () => any, setTx: (tx: any) => void) =>
            layer.transaction((tx) => (setTx(tx), work())),
          getFallbackInstance: () => prisma,
        }),
      };
      @Injectable()
      class Till {
        constructor(@Inject(TransactionHost) private readonly host: TransactionHost<any>) {}

        @Locked('account:{0}')
        async sell(account: number) {
          await withPrisma(this.host.tx as any, () => deposit(layer, this.host.tx, account, 1));
        }

        @Transactional()
        async sellTwo() {
          await this.sell(id);
          expect((await locks.inspect(key)).holders).toHaveLength(1);
          await this.sell(id);
        }

        @Transactional()
        async confirm(ticket: string) {
          await withPrisma(this.host.tx as any, await locks.resume(ticket), () => deposit(layer, this.host.tx, id, 1));
          await (await locks.resume(ticket))!.release();
          return await locks.reserve(key, '1m');
        }
      }
      const app = await Test.createTestingModule({
        imports: [
          DistributedLockModule.forRoot({ backend: bank.backend }),
          ClsModule.forRoot({ global: true, plugins: [new ClsPluginTransactional({ adapter })] }),
        ],
        providers: [Till],
      }).compile();
      await app.init();
      const till = app.get(Till);

      await Promise.all([till.sellTwo(), till.sellTwo(), till.sellTwo(), till.sell(id)]);
      expect(await balance()).toBe(7);

      const { ticket } = (await locks.reserve(key, '1m'))!;
      expect([await till.confirm(ticket), await locks.resume(ticket)]).toEqual([undefined, undefined]);
      expect(await balance()).toBe(8);
      await app.close();
    });
  });

  describe('MikroORM', () => {
    it("reads past a request's identity map, and flushes for the work", async () => {
      const layer = layers.MikroORM!;
      const { id, key, balance } = await bank.openAccount();
      await RequestContext.create(layer.root, async () => {
        await layer.root.findOneOrFail(Account, id);
        await bank.query(`UPDATE account SET balance = 10 WHERE id = ${id}`);
        await fenced(layer, key, async () => void (await layer.root.findOneOrFail(Account, id)).balance++);
        await layer.root.flush();
      });

      expect(await balance()).toBe(11);
    });

    it('refuses a change to an entity that was loaded before the transaction', async () => {
      const layer = layers.MikroORM!;
      const { id, key } = await bank.openAccount();
      const em = layer.root.fork();
      const early = await em.findOneOrFail(Account, id);

      await expect(fenced(layer, key, () => void early.balance++, em)).rejects.toThrow(/Account.*Load it inside/);
    });

    it('keeps what a branch changes while a nested call reloads', async () => {
      const layer = layers.MikroORM!;
      const { id, key, balance } = await bank.openAccount();
      await fenced(layer, key, async (em) => {
        const account = await em.findOneOrFail(Account, id);
        const knex = em.getTransactionContext();
        knex.once('query', () => (account.balance = 5));
        await fenced(layer, key, () => undefined);
      });

      expect(await balance()).toBe(5);
    });

    it('fences the transaction of begin(), and of the context', async () => {
      const layer = layers.MikroORM!;
      const { id, key, balance } = await bank.openAccount();
      const em = layer.root.fork();
      await em.begin();
      await fenced(layer, key, () => deposit(layer, layer.root, id, 1), em);
      await em.commit();
      const undone = layer.transaction(async () => {
        await fenced(layer, key, (inner) => deposit(layer, inner, id, 10));
        throw boom;
      });

      await expect(undone).rejects.toBe(boom);
      expect(await balance()).toBe(1);
    });
  });

  describe('Sequelize', () => {
    it('joins the transaction of useCLS, but not from a listener of fenced work', async () => {
      const layer = layers.Sequelize!;
      const [a, b] = [await bank.openAccount(), await bank.openAccount()];
      const storage = new AsyncLocalStorage<Map<string, unknown>>();
      Sequelize.useCLS({
        bind: (fn: unknown) => fn,
        run: (fn: () => void) => storage.run(new Map(storage.getStore()), fn),
        get: (name: string) => storage.getStore()?.get(name),
        set: (name: string, value: unknown) => storage.getStore()?.set(name, value),
      });
      try {
        let listener!: Promise<unknown>;
        const work = async () => {
          listener = fenced(layer, b.key, () => deposit(layer, layer.root, b.id, 5));
          await deposit(layer, layer.root, a.id, 1);
          throw boom;
        };
        await expect(fenced(layer, a.key, work)).rejects.toBe(boom);
        await listener;
        const undone = layer.transaction(async () => {
          await fenced(layer, a.key, () => deposit(layer, layer.root, a.id, 1));
          throw boom;
        });

        await expect(undone).rejects.toBe(boom);
        expect([await a.balance(), await b.balance()]).toEqual([0, 5]);
      } finally {
        Reflect.deleteProperty(Sequelize, '_cls');
      }
    });

    it('runs afterCommit hooks only after a commit', async () => {
      const layer = layers.Sequelize!;
      const ran: string[] = [];
      await fenced(layer, 'hooks', (tx) => tx.afterCommit(() => ran.push('committed')));
      const aborted = fenced(layer, 'hooks', async (tx) => {
        tx.afterCommit(() => ran.push('aborted'));
        await failureOf(layer.run(tx, 'SELECT 1 / 0'));
      });

      await expect(aborted).rejects.toThrow(/an error had ended it/);
      expect(ran).toEqual(['committed']);
    });
  });

  describe('pg', () => {
    it.each(['COMMIT', 'ROLLBACK'])('undoes work that sends %s itself', async (sql) => {
      const layer = layers.pg!;
      const { id, key, balance } = await bank.openAccount();
      const call = fenced(layer, key, async (client) => {
        await deposit(layer, client, id, 1);
        await failureOf(client.query(sql));
        await failureOf(deposit(layer, client, id, 1));
      });

      await expect(call).rejects.toMatchObject({ code: 'LOCK_USAGE' });
      expect(await balance()).toBe(0);
    });

    it('refuses a client with no transaction, and rolls back one that is released with its own', async () => {
      const layer = layers.pg!;
      const { id, key, balance } = await bank.openAccount();
      const client = await layer.root.connect();
      const add = (amount: number, source?: unknown) =>
        fenced(layer, key, (tx) => deposit(layer, tx, id, amount), source);
      await expect(add(1, client)).rejects.toThrow(/no open transaction/);
      await client.query('BEGIN');
      await add(1, client);
      client.release();
      await add(10);

      expect(await balance()).toBe(10);
    });

    it('takes a callback', async () => {
      const rows = await fenced(layers.pg!, 'callback', (client) => {
        return new Promise((resolve) =>
          client.query('SELECT 7 AS n', (_error: any, result: any) => resolve(result.rows)),
        );
      });

      expect(rows).toEqual([{ n: 7 }]);
    });
  });

  it('refuses Drizzle on a single connection, and leaves it usable', async () => {
    const client = await layers.pg!.root.connect();
    const db = drizzle(client);

    await expect(locks.withLock('single', () => withDrizzle(db, () => 1))).rejects.toThrow(/needs Drizzle on a pool/);
    await db.transaction((tx) => locks.withLock('single', () => withDrizzle(tx, () => 1)));
    expect((await db.execute('SELECT 7 AS n')).rows).toEqual([{ n: 7 }]);
    client.release();
  });

  it("gives Drizzle's relational queries the transaction", async () => {
    const layer = layers.Drizzle!;
    const { id, key } = await bank.openAccount();
    const found = await fenced(layer, key, async (tx) => {
      await layer.write(tx, id, 5);
      return await tx.query.account.findFirst({ where: (row: any, { eq }: any) => eq(row.id, id) });
    });

    expect(found).toEqual({ id, balance: 5 });
  });

  it("gives a nested Kysely call its own instance's plugins, and commits a controlled transaction", async () => {
    const layer = layers.Kysely!;
    const { id, key, balance } = await bank.openAccount();
    await bank.query(`CREATE SCHEMA tenant; CREATE TABLE tenant.account AS SELECT ${id} AS id, 70 AS balance`);
    const trx = await layer.root.startTransaction().execute();
    await fenced(
      layer,
      key,
      async (tx) => {
        await fenced(layer, key, (inner) => deposit(layer, inner, id, 7), layer.root.withSchema('tenant'));
        await layer.write(tx, id, await layer.read(layer.root.withSchema('tenant'), id));
      },
      trx,
    );
    await trx.commit().execute();

    expect(await balance()).toBe(77);
  });
});

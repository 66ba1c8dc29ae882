import { LockDeadlockError, LockLostError, LockUsageError, Once } from 'nestjs-distributed-lock';
import { fencedTransaction as fencedWithPg } from 'nestjs-distributed-lock/pg';
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import { type ClientBase, Pool } from 'pg';
import { DataSource, type EntityManager } from 'typeorm';
import { describe, expect, it, vi } from 'vitest';
import { openDataSource } from '../conformance/drivers/typeorm.js';
import { boot } from '../nest/apps.js';
import { freshDatabase, lacks, until } from '../support/index.js';
import { cluster, Gate } from './support.js';

async function openDatabase() {
  const url = await freshDatabase('postgres');
  const source = await openDataSource(url);
  await source.query('CREATE TABLE notes (note text)');
  return {
    url,
    source,
    note: (text: string) => (manager: typeof source.manager) => manager.query('INSERT INTO notes VALUES ($1)', [text]),
    notes: async () => (await source.query('SELECT note FROM notes')).map(({ note }: any) => note),
    [Symbol.asyncDispose]: () => source.destroy(),
  };
}

describe.skipIf(lacks('postgres')).concurrent('in a fenced transaction', () => {
  it('a reservation writes only while it lasts, and has a row apart from the lock and the once of its key', async () => {
    await using database = await openDatabase();
    const { source, note } = database;
    const { a, b } = cluster();
    const seat = (await a.reserve('k', '1m'))!;
    await a.withLock('k', () => fencedTransaction(source, note('lock')));
    await a.once('k', () => fencedTransaction(source, note('once')).then(() => {}));
    await fencedTransaction(source, await b.resume(seat.ticket), note('reservation'));

    await (await b.resume(seat.ticket))!.release();
    await expect(fencedTransaction(source, seat, note('released'))).rejects.toThrow(LockLostError);
    await expect(fencedTransaction(source, await a.resume(seat.ticket), note('ended'))).rejects.toThrow(LockUsageError);
    const brief = (await a.reserve('k', 500))!;
    const slow = fencedTransaction(source, brief, async (manager) => {
      await note('expired')(manager);
      await until(async () => !(await b.resume(brief.ticket)));
    });
    await expect(slow).rejects.toThrow(LockLostError);
    expect(await database.notes()).toEqual(['lock', 'once', 'reservation']);
  });

  it('a reservation that is released inside an outer transaction lasts until that ends', async () => {
    await using database = await openDatabase();
    const { source, note } = database;
    const { a, b } = cluster();
    const seat = (await a.reserve('seat', '1m'))!;
    await a.withLock('wallet', () =>
      fencedTransaction(source, async () => {
        await fencedTransaction(source, seat, note('booked'));
        await seat.release();
        expect(await b.reserve('seat', '1m')).toBeUndefined();
      }),
    );
    expect([await database.notes(), await b.resume(seat.ticket)]).toEqual([['booked'], undefined]);
  });

  it('a reservation that is resumed inside its transaction extends that, and is released after it', async () => {
    await using database = await openDatabase();
    const { a, b } = cluster();
    const seat = (await a.reserve('seat', '1m'))!;
    await fencedTransaction(database.source, seat, async () => {
      const again = (await a.resume(seat.ticket))!;
      await again.extend('1h');
      expect(seat.expiresAt).toEqual(again.expiresAt);
      await again.release();
      expect(await b.reserve('seat', '1m')).toBeUndefined();
    });
    expect(await b.reserve('seat', '1m')).toBeDefined();
  });

  it("a reservation that is released before the commit of the application's runner lasts until then", async () => {
    await using database = await openDatabase();
    const { a, b } = cluster();
    const seat = (await a.reserve('seat', '1m'))!;
    const runner = database.source.createQueryRunner();
    await runner.startTransaction();
    await fencedTransaction(runner.manager, seat, database.note('booked'));
    await seat.release();
    const taken = await b.reserve('seat', '1m');
    await runner.commitTransaction().finally(() => runner.release());
    expect([taken, await database.notes()]).toEqual([undefined, ['booked']]);
    await until(async () => !(await b.resume(seat.ticket)));
  });

  it.each(['around', 'inside'])(
    'a reservation gets a connection if transactions %s its own fill the pool',
    async (where) => {
      const url = await freshDatabase('postgres');
      const source = await new DataSource({ type: 'postgres', url, poolSize: 1 }).initialize();
      await using app = await boot({ providers: [{ provide: DataSource, useValue: source }] });
      const seat = (await app.locks.reserve('seat', '1m'))!;
      const ask = (manager: EntityManager) => manager.query('SELECT 1 AS one');
      const rows = await (where === 'around'
        ? source.transaction(() => fencedTransaction(source, seat, ask))
        : fencedTransaction(source, seat, () => source.transaction(ask)));
      await source.destroy();
      expect(rows).toEqual([{ one: 1 }]);
    },
  );

  it('reservations that are nested in opposite orders end in one LockDeadlockError', async () => {
    await using database = await openDatabase();
    const { source, note } = database;
    const { a } = cluster();
    const seats = [(await a.reserve('x', '1m'))!, (await a.reserve('y', '1m'))!];
    const inside = [new Gate(), new Gate()];
    const book = (first: number) =>
      fencedTransaction(source, seats[first], async () => {
        inside[first].open();
        await inside[1 - first].opened;
        await fencedTransaction(source, seats[1 - first], note('booked'));
      }).catch((error) => error);
    expect((await Promise.all([book(0), book(1)])).filter(Boolean)).toEqual([expect.any(LockDeadlockError)]);
    expect(await database.notes()).toEqual(['booked']);
  });

  it.skipIf(lacks('mysql'))("those who wait for a key's first fence row go on when MySQL rolls that back", async () => {
    const url = await freshDatabase('mysql');
    const source = await openDataSource(url);
    const seat = (await cluster().a.reserve('seat', '1m'))!;
    const [entered, decline] = [new Gate(), new Gate()];
    const declined = fencedTransaction(source, seat, () => (entered.open(), decline.opened.then(failing)));
    await entered.opened;
    const clicks = Promise.allSettled([1, 2, 3].map((click) => fencedTransaction(source, seat, () => click)));
    const waiting = "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'INSERT INTO%'";
    await until(async () => (await source.query(waiting)).length === 3);
    decline.open();
    await quietly(declined);
    const outcomes = await clicks;
    await source.destroy();
    expect(outcomes).toEqual([1, 2, 3].map((value) => ({ status: 'fulfilled', value })));
  });

  it("once keeps its result only if the caller's transaction commits", async () => {
    await using database = await openDatabase();
    const { a, b } = cluster();
    const work = vi.fn(() => work.mock.calls.length);
    const inTransaction = (after: () => unknown) =>
      a.withLock('outer', () =>
        fencedTransaction(database.source, async () => {
          expect([await a.once('k', work), await a.once('k', work)]).toEqual(Array(2).fill(work.mock.calls.length));
          await after();
        }),
      );
    await expect(inTransaction(() => Promise.reject(new Error('mine')))).rejects.toThrow('mine');

    const [ran, commit] = [new Gate(), new Gate()];
    const committing = inTransaction(() => (ran.open(), commit.opened));
    await ran.opened;
    const other = b.once('k', work);
    commit.open();
    await committing;
    expect([await other, work.mock.calls.length]).toEqual([2, 2]);
  });

  it('@Once runs again after the rollback of its own transaction, inside another that goes on', async () => {
    await using database = await openDatabase();
    class Notes {
      @Once('note') async add(manager: EntityManager) {
        await database.note('added')(manager);
      }
    }
    const { a } = cluster();
    const notes = a.attach(new Notes());
    const runner = database.source.createQueryRunner();
    await a.withLock('outer', () =>
      fencedTransaction(database.source, async () => {
        for (const end of ['rollbackTransaction', 'commitTransaction'] as const) {
          await runner.startTransaction();
          await notes.add(runner.manager);
          await runner[end]();
        }
      }),
    );
    await runner.release();
    expect(await database.notes()).toEqual(['added']);
  });

  const failing = () => Promise.reject(new Error('mine'));
  const quietly = (work: Promise<unknown>) => work.catch(() => {});
  type Add = (manager: EntityManager) => Promise<unknown>;

  it.each<[string, (manager: EntityManager, add: Add) => Promise<unknown>]>([
    ['its savepoint is rolled back', (em, add) => quietly(em.transaction((inner) => add(inner).then(failing)))],
    [
      'its savepoint is rolled back and it is asked again',
      (em, add) => quietly(em.transaction((inner) => add(inner).then(failing))).then(() => add(em)),
    ],
    ['a savepoint around its own is', (em, add) => quietly(em.transaction((sp) => sp.transaction(add).then(failing)))],
    ['only a later savepoint is', (em, add) => em.transaction(add).then(() => quietly(em.transaction(failing)))],
    ['an error has ended the transaction', (em, add) => add(em).then(() => quietly(em.query('SELECT 1/0')))],
    ['an error was confined', (em, add) => add(em).then(() => quietly(em.transaction((sp) => sp.query('SELECT 1/0'))))],
  ])('once leaves one row after a redelivery, if %s', async (_, body) => {
    await using database = await openDatabase();
    const { source, note } = database;
    await using app = await boot({ providers: [{ provide: DataSource, useValue: source }] });
    const add: Add = (manager) => app.locks.once('k', () => note('added')(manager).then(() => {}));
    await source.transaction((manager) => body(manager, add));
    await add(source.manager);
    expect(await database.notes()).toEqual(['added']);
  });

  it('once does not repeat work that committed a fenced transaction of its own inside one that rolls back', async () => {
    await using database = await openDatabase();
    const { source, note } = database;
    await using app = await boot({ providers: [{ provide: DataSource, useValue: source }] });
    const add = () => app.locks.once('k', () => fencedTransaction(source, note('added')).then(() => {}));
    await quietly(source.transaction(() => add().then(failing)));
    await add();
    expect(await database.notes()).toEqual(['added']);
  });

  it("once follows a savepoint and the work's own commit on another data layer too", async () => {
    await using database = await openDatabase();
    const { a } = cluster();
    const pool = new Pool({ connectionString: database.url });
    const insert = (text: string) => (tx: Pick<ClientBase, 'query'>) =>
      tx.query('INSERT INTO notes VALUES ($1)', [text]).then(() => {});
    await a.withLock('outer', () =>
      fencedWithPg(pool, async (tx) => {
        await tx.query('SAVEPOINT part');
        await a.once('undone', () => insert('undone')(tx));
        await tx.query('ROLLBACK TO SAVEPOINT part');
      }),
    );
    await a.once('undone', () => insert('undone')(pool));
    const own = () => a.once('own', (lock) => fencedWithPg(pool, lock, insert('own')));
    await quietly(a.withLock('outer', () => fencedTransaction(database.source, () => own().then(failing))));
    await own();
    await pool.end();
    expect(await database.notes()).toEqual(['undone', 'own']);
  });

  it('@Once does the same for a transaction that is an argument of the method', async () => {
    await using database = await openDatabase();
    class Notes {
      @Once('note') async add(manager: EntityManager) {
        await database.note('added')(manager);
      }
    }
    const notes = cluster().a.attach(new Notes());
    const runner = database.source.createQueryRunner();
    for (const end of ['rollbackTransaction', 'commitTransaction', 'commitTransaction'] as const) {
      await runner.startTransaction();
      await notes.add(runner.manager);
      await runner[end]();
    }
    await runner.release();
    expect(await database.notes()).toEqual(['added']);
  });
});

import 'reflect-metadata';
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import { Logger } from '@nestjs/common';
import { detach, LeaderOnly, LockBackendError, LockLostError, LockUsageError } from 'nestjs-distributed-lock';
import { memoryBackend } from 'nestjs-distributed-lock/testing';
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import type { EntityManager } from 'typeorm';
import { describe, expect, it } from 'vitest';
import { Gate } from '../../lib/testing/tools.js';
import { lacks, until } from '../support/index.js';
import { Account, balanceOf, DATABASES, type DatabaseName, deposit, failureOf } from './scene.js';
import { LEASE_MS, SERVERS, startScene } from './scene.js';

Logger.overrideLogger(false);

async function startBank(name: DatabaseName, lease = 45_000) {
  const scene = await startScene(name);
  const bank = await scene.openBank();
  const locks = scene.start(bank, { backend: memoryBackend(), lease });
  await locks.withLock('a', () => fencedTransaction(bank, () => undefined));
  const balances = async () => [await balanceOf(bank), await balanceOf(bank, 2)];
  /** Calls `listener` once, when the next COMMIT has run and TypeORM does not know yet. */
  const atCommit = (listener: () => unknown) => {
    const arrived = new Gate();
    void arrived.opened.then(listener);
    bank.subscribers.push({ afterQuery: ({ query }) => void (query === 'COMMIT' && arrived.open()) });
  };
  return { scene, bank, locks, balances, atCommit, [Symbol.asyncDispose]: scene[Symbol.asyncDispose] };
}

const undo = () => Promise.reject(new Error('undo'));
const SET_SECOND = 'UPDATE account SET balance = 7 WHERE id = 2';

for (const { name, needs } of DATABASES) {
  describe.skipIf(lacks(...needs)).concurrent(`the edges of a fenced transaction on ${name}`, () => {
    it("commits the application's transaction after a reentrant call has fenced it and returned", async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;
      const pay = (end: () => unknown) =>
        locks.withLock(['a', 'b'], () =>
          bank.transaction(async (tx) => {
            await locks.withLock('a', () => fencedTransaction(tx, () => deposit(tx, 1)));
            await end();
          }),
        );

      await pay(() => undefined);
      await expect(pay(() => locks.forceRelease('a'))).rejects.toThrow(LockLostError);

      expect(await app.balances()).toEqual([1, 0]);
    });

    it('lets a reentrant call join the transaction that holds its fence row', async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;

      await locks.withLock('a', () =>
        bank.transaction(async (tx) => {
          await fencedTransaction(tx, () => deposit(tx, 1));
          await locks.withLock('a', () => fencedTransaction(bank, (inner) => deposit(inner, 2)));
        }),
      );

      expect(await app.balances()).toEqual([3, 0]);
    });

    it('does not deadlock with a rival over a nested key that was taken before the transaction', async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;
      // The label keeps the rival out of the holder's batch, where it would not be listed as a waiter.
      const takeOne = () =>
        locks.withLock('stock', () => fencedTransaction(bank, (tx) => deposit(tx, 1)), { label: 'one' });
      const inside = new Gate();
      const rival = inside.opened.then(takeOne);

      await locks.withLock(['order', 'stock'], () =>
        fencedTransaction(bank, async () => {
          await takeOne();
          inside.open();
          await until(async () => (await locks.inspect('stock')).waiters.length === 1);
          await takeOne();
        }),
      );
      await rival;

      expect(await app.balances()).toEqual([3, 0]);
    });

    it('refuses a commit from inside the work, which would wait for itself', async () => {
      await using app = await startBank(name);
      const work = (tx: EntityManager) => deposit(tx, 1).then(() => tx.queryRunner!.commitTransaction());

      const error = await failureOf(app.locks.withLock('a', () => fencedTransaction(app.bank, work)));

      expect(error).toBeInstanceOf(LockUsageError);
      expect(await app.balances()).toEqual([0, 0]);
    });

    it("refuses the statements of work that outlives the application's rollback", async () => {
      await using app = await startBank(name);
      await using lock = await app.locks.acquire('a');
      const runner = app.bank.createQueryRunner();
      const [entered, rolledBack] = [new Gate(), new Gate()];
      await runner.startTransaction();
      const work = (tx: EntityManager) => (entered.open(), rolledBack.opened.then(() => tx.query(SET_SECOND)));
      const late = failureOf(fencedTransaction(runner.manager, lock, work));
      await entered.opened;

      await runner.rollbackTransaction();
      await deposit(runner.manager, 1);
      rolledBack.open();

      expect(await late).toBeInstanceOf(LockUsageError);
      await runner.release();
      expect(await app.balances()).toEqual([1, 0]);
    });

    it('refuses a manager that was kept past the commit', async () => {
      await using app = await startBank(name);

      const kept = await app.locks.withLock('a', () => fencedTransaction(app.bank, (tx) => tx));

      await expect(kept.query(SET_SECOND)).rejects.toThrow('already released');
    });

    it('runs no work in a transaction whose commit has begun', async () => {
      await using app = await startBank(name);
      await using lock = await app.locks.acquire('a');

      for (const fencedBefore of [true, false]) {
        const runner = app.bank.createQueryRunner();
        await runner.startTransaction();
        if (fencedBefore) await fencedTransaction(runner.manager, lock, () => undefined);
        let late!: Promise<unknown>;
        app.atCommit(() => (late = failureOf(fencedTransaction(runner.manager, lock, (tx) => tx.query(SET_SECOND)))));

        await runner.commitTransaction();

        expect(await late).toBeInstanceOf(LockUsageError);
        await deposit(runner.manager, 1);
        await runner.release();
      }
      expect(await app.balances()).toEqual([2, 0]);
    });

    it('gives a call that arrives during a commit a transaction of its own', async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;
      await using lock = await locks.acquire('a');
      let late!: Promise<unknown>;
      app.atCommit(() => (late = failureOf(fencedTransaction(bank, lock, (tx) => tx.query(SET_SECOND).then(undo)))));

      await bank.transaction((tx) => fencedTransaction(tx, lock, () => deposit(tx, 1)));

      expect(await late).toMatchObject({ message: 'undo' });
      expect(await app.balances()).toEqual([1, 0]);
    });

    it('stays fenced after a rollback to a savepoint from before the call', async () => {
      await using app = await startBank(name);
      await using lock = await app.locks.acquire('a');
      const text = name === 'mysql' ? 'CHAR' : 'TEXT';

      await app.bank.transaction(async (tx) => {
        await failureOf(tx.transaction((inner) => fencedTransaction(inner, lock, () => undefined).then(undo)));

        const fences = await tx.query(`SELECT CAST(token AS ${text}) AS token FROM distributed_lock_fences`);
        expect(fences).toEqual([{ token: String(lock.token) }]);
        if (name !== 'postgres') return;
        expect(await tx.query('SHOW idle_in_transaction_session_timeout')).toEqual([
          { idle_in_transaction_session_timeout: '45s' },
        ]);
      });
    });

    it('rolls back under a subscriber that sends a statement before each statement', async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;
      bank.subscribers.push({
        beforeQuery: ({ query, queryRunner }) =>
          /^(UPDATE|ROLLBACK|COMMIT)/.test(query) ? queryRunner.query('SELECT 2') : undefined,
      });

      await failureOf(locks.withLock('a', () => fencedTransaction(bank, (tx) => deposit(tx, 1).then(undo))));
      await locks.withLock('a', () => fencedTransaction(bank, (tx) => deposit(tx, 10)));

      expect(await app.balances()).toEqual([10, 0]);
    });
  });
}

class Jobs {
  @LeaderOnly('jobs') async run<T>(work: () => T) {
    return await work();
  }
}

for (const { name, needs } of DATABASES) {
  describe.skipIf(lacks(...needs)).concurrent(`calls that share a handle on ${name}`, () => {
    type Bank = Awaited<ReturnType<typeof startBank>>;
    type Enter = (work: () => Promise<unknown>) => Promise<unknown>;

    /** One call fences its own transaction and undoes it. Meanwhile another commits. */
    async function overlap({ bank, balances }: Bank, enter: Enter, fence = fencedTransaction, lastsMs = 0) {
      const [fenced, asked] = [new Gate(), new Gate()];
      const undone = failureOf(
        enter(() =>
          bank.transaction(async (tx) => {
            await fence(tx, () => deposit(tx, 1));
            fenced.open();
            await asked.opened;
            await sleep(lastsMs);
            // Behind the other call's statements, if that call has joined.
            for (let i = 0; i < 10; i++) await balanceOf(tx);
            await undo();
          }),
        ),
      );
      await fenced.opened;

      await enter(() => (asked.open(), fence(bank, (tx) => deposit(tx, 10))));

      expect(await undone).toMatchObject({ message: 'undo' });
      expect(await balances()).toEqual([10, 0]);
    }

    it('keeps overlapping @LeaderOnly calls apart, for longer than a lease too', async () => {
      await using app = await startBank(name, LEASE_MS);
      const jobs = app.locks.attach(new Jobs());
      await overlap(app, (work) => jobs.run(work), undefined, 1.2 * LEASE_MS);
    });

    it('keeps apart the @LeaderOnly calls that an earlier one has left behind', async () => {
      await using app = await startBank(name);
      const jobs = app.locks.attach(new Jobs());
      const left = await jobs.run(() => ({ done: nextTurn().then(() => overlap(app, (work) => jobs.run(work))) }));
      await left.done;
    });

    it('keeps apart the @LeaderOnly calls that a running one makes side by side', async () => {
      await using app = await startBank(name);
      const jobs = app.locks.attach(new Jobs());
      await jobs.run(() => overlap(app, (work) => jobs.run(work)));
    });

    it('keeps the calls of run() apart', async () => {
      await using app = await startBank(name);
      await using lock = await app.locks.acquire('a');
      await overlap(app, (work) => lock.run(work));
    });

    it('keeps apart calls that are given the handle', async () => {
      await using app = await startBank(name);
      await using lock = await app.locks.acquire('a');
      const fence: any = (source: any, work: any) => fencedTransaction(source, lock, work);
      await overlap(app, (work) => work(), fence);
    });

    it('lets a @LeaderOnly method and those that it calls join, whichever of them fenced', async () => {
      await using app = await startBank(name);
      const { bank } = app;
      const jobs = app.locks.attach(new Jobs());
      const join = () => fencedTransaction(bank, (tx) => deposit(tx, 1));
      const callers: Enter[] = [(work) => work(), (work) => jobs.run(work)];

      for (const enter of callers) {
        const work = async (tx: EntityManager) => {
          await enter(() => fencedTransaction(tx, () => undefined));
          await join();
          await jobs.run(join);
          expect(await balanceOf(tx)).toBe(2);
          await undo();
        };
        await expect(jobs.run(() => bank.transaction(work))).rejects.toThrow('undo');
      }

      expect(await app.balances()).toEqual([0, 0]);
    });

    it('ends the wait of a detached call that the other transaction awaits', async () => {
      await using app = await startBank(name, LEASE_MS);
      const { bank } = app;
      const jobs = app.locks.attach(new Jobs());
      // MySQL's own limit is 50 s.
      bank.subscribers.push({
        afterTransactionStart: ({ queryRunner }) =>
          name === 'mysql' ? queryRunner.query('SET innodb_lock_wait_timeout = 1') : undefined,
      });
      const pay = async (tx: EntityManager) => {
        await fencedTransaction(tx, () => deposit(tx, 1));
        await detach(() => jobs.run(() => fencedTransaction(bank, (inner) => deposit(inner, 10))));
      };

      await expect(jobs.run(() => bank.transaction(pay))).rejects.toThrow(LockBackendError);

      expect(await app.balances()).toEqual([0, 0]);
    });

    it('lets a call join with a key that an earlier one brought into the transaction', async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;
      const take = () => locks.withLock('stock', () => fencedTransaction(bank, (tx) => deposit(tx, 1)));
      const order = async (tx: EntityManager) => {
        await fencedTransaction(tx, take);
        await take();
        expect(await balanceOf(tx)).toBe(2);
        await undo();
      };

      const call = locks.withLock('stock', () => locks.withLock('order', () => bank.transaction(order)));

      await expect(call).rejects.toThrow('undo');
      expect(await app.balances()).toEqual([0, 0]);
    });

    it('joins the transaction that awaits it, with a handle that is used outside run()', async () => {
      await using app = await startBank(name, LEASE_MS);
      const { bank } = app;
      await using lock = await app.locks.acquire('a');
      const pay = (end: () => unknown) =>
        bank.transaction(async (tx) => {
          await fencedTransaction(tx, lock, () => deposit(tx, 1));
          await fencedTransaction(bank, lock, (inner) => deposit(inner, 10));
          await end();
        });

      await expect(pay(undo)).rejects.toThrow('undo');
      await pay(() => undefined);

      expect(await app.balances()).toEqual([11, 0]);
    });
  });
}

for (const { name, needs } of SERVERS) {
  describe.skipIf(lacks(...needs)).concurrent(`the edges of a fenced transaction on a ${name} server`, () => {
    it("serves a call that is given the DataSource amid a stream of the same leader's own transactions", async () => {
      await using app = await startBank(name);
      const { bank } = app;
      const jobs = app.locks.attach(new Jobs());
      await Promise.all([1, 2, 3, 4].map(() => balanceOf(bank)));
      let [served, commits] = [false, 0];
      const pay = (tx: EntityManager) => fencedTransaction(tx, () => deposit(tx, 1).then(() => sleep(20)));
      const stream = async () => {
        for (; !served && commits < 100; commits++) await jobs.run(() => bank.transaction(pay));
      };
      const streams = Promise.all([stream(), stream(), stream()]);
      await until(() => commits > 2);

      await jobs.run(() => fencedTransaction(bank, (tx) => deposit(tx, 1, 2)));

      served = true;
      await streams;
      expect(commits).toBeLessThan(100);
    });

    it("ends the wait for a fence row that the caller's own transaction took first", async () => {
      await using app = await startBank(name, LEASE_MS);
      const { bank, locks } = app;
      const [begun, fenced] = [new Gate(), new Gate()];
      const pay = async (tx: EntityManager) => {
        // Holds the next transaction up until this one has the row. MySQL's own limit is 50 s.
        bank.subscribers.push({
          afterTransactionStart: async ({ queryRunner }) => {
            if (name === 'mysql') await queryRunner.query('SET innodb_lock_wait_timeout = 1');
            begun.open();
            await fenced.opened;
          },
        });
        const second = fencedTransaction(bank, (inner) => deposit(inner, 10));
        await begun.opened;
        await fencedTransaction(tx, () => (fenced.open(), deposit(tx, 1)));
        await second;
      };

      const call = locks.withLock('a', () => bank.transaction(pay));

      await expect(call).rejects.toMatchObject({ code: 'LOCK_BACKEND', message: expect.stringContaining('fence row') });
      expect(await app.balances()).toEqual([0, 0]);
    });

    it("commits none of the statements that a deadlock's victim sent side by side", async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;
      let halfway = 0;
      const cross = (first: number, second: number) =>
        locks.withLock(`k${first}`, () =>
          fencedTransaction(bank, async (tx) => {
            await tx.increment(Account, { id: first }, 'balance', 1);
            halfway++;
            await until(() => halfway === 2);
            await Promise.all([
              tx.query(`UPDATE account SET balance = balance + 1 WHERE id = ${second}`),
              tx.query(`INSERT INTO account (id, balance) VALUES (${10 + first}, 0)`),
            ]);
          }),
        );

      const outcomes = await Promise.allSettled([cross(1, 2), cross(2, 1)]);

      expect(outcomes.map(({ status }) => status).sort()).toEqual(['fulfilled', 'rejected']);
      expect(await bank.manager.count(Account)).toBe(3);
    });

    it('refuses a statement that would follow the COMMIT', async () => {
      await using app = await startBank(name);
      let late!: Promise<unknown>;

      await app.locks.withLock('a', () =>
        fencedTransaction(app.bank, (tx) => app.atCommit(() => (late = failureOf(tx.query(SET_SECOND))))),
      );

      expect(await late).toBeInstanceOf(LockUsageError);
      expect(await app.balances()).toEqual([0, 0]);
    });

    it('refuses a second transaction inside the work, which would wait for the fence row for good', async () => {
      await using app = await startBank(name);
      const { bank, locks } = app;
      const second = () => bank.transaction((tx) => fencedTransaction(tx, () => deposit(tx, 1)));

      await expect(locks.withLock('a', () => fencedTransaction(bank, second))).rejects.toThrow(/wait for itself/);
      await locks.withLock('a', () => fencedTransaction(bank, () => locks.withLock('b', second)));

      expect(await app.balances()).toEqual([1, 0]);
    });
  });
}

it("commits nothing after a statement has made SQLite roll back, in its own transaction or the application's", async () => {
  await using app = await startBank('sqlite');
  await using lock = await app.locks.acquire('a');
  const work = (tx: EntityManager) =>
    Promise.allSettled([tx.query('INSERT OR ROLLBACK INTO account (id, balance) VALUES (1, 0)'), tx.query(SET_SECOND)]);

  await expect(fencedTransaction(app.bank, lock, work)).rejects.toThrow('UNIQUE');
  await expect(app.bank.transaction((tx) => fencedTransaction(tx, lock, work))).rejects.toThrow('UNIQUE');

  expect(await app.balances()).toEqual([0, 0]);
});

it.skipIf(lacks('postgres'))("leaves PostgreSQL's lock_timeout as the application set it, for the work", async () => {
  await using app = await startBank('postgres');
  const seenWith = (setting: string) =>
    app.locks.withLock('a', () =>
      app.bank.transaction(async (tx) => {
        await tx.query(`SET LOCAL lock_timeout = '${setting}'`);
        return (await fencedTransaction(tx, () => tx.query('SHOW lock_timeout')))[0].lock_timeout;
      }),
    );

  expect([await seenWith('0'), await seenWith('7s')]).toEqual(['0', '7s']);
});

it.skipIf(lacks('postgres'))('lifts the bound after it has waited for a shared row that was written', async () => {
  await using app = await startBank('postgres');
  const { bank, locks } = app;
  const waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
  const show = () => fencedTransaction(bank, (tx) => tx.query('SHOW lock_timeout'));

  const afterRows = await locks.withLock('outer', async () => {
    // The first nested call raises the outer row, and later ones only share it.
    await locks.withLock('a', show);
    const written = new Gate();
    const writer = fencedTransaction(bank, async () => {
      written.open();
      await detach(() => until(async () => (await bank.query(waiting)).length > 0));
    });
    await written.opened;
    return await locks.withLock('a', show).finally(() => writer);
  });

  expect(afterRows).toEqual([{ lock_timeout: '0' }]);
});

it.skipIf(lacks('postgres'))('bounds the wait for each of several rows, and lifts the bound after them', async () => {
  await using app = await startBank('postgres');
  const { bank, locks } = app;
  // A trigger runs while the fence's settings are in force for the row.
  await bank.query(`
    CREATE TABLE seen (bound text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
      $$ BEGIN INSERT INTO seen VALUES (current_setting('lock_timeout')); RETURN NEW; END $$;
    CREATE TRIGGER note BEFORE INSERT ON distributed_lock_fences FOR EACH ROW EXECUTE FUNCTION note()`);
  const show = () => fencedTransaction(bank, (tx) => tx.query('SHOW lock_timeout'));

  // The outer key's row is shared, and the inner ones are raised by one statement.
  const afterRows = await locks.withLock('outer', () => locks.withLock(['a', 'b', 'c'], show));

  expect(afterRows).toEqual([{ lock_timeout: '0' }]);
  expect(await bank.query('SELECT bound, count(*)::int FROM seen GROUP BY bound')).toEqual([
    { bound: '136s', count: 4 },
  ]);
});

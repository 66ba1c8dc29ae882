// A reservation that fences a transaction which the application opened, and which goes on after the fenced call.
import { getEventListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { Client } from 'pg';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { lacks, until } from '../support/index.js';
import { type Bank, deposit, failureOf, openBank } from './bank.js';
import { VARIANTS } from './layers/index.js';
import type { Connected } from './layers/layer.js';

/** A COMMIT waits for the advisory lock with its account's id, and then refuses a negative balance. */
const GUARDED_COMMIT = [
  `CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN PERFORM pg_advisory_xact_lock(NEW.id); ASSERT NEW.balance >= 0; RETURN NULL; END $$`,
  'CREATE CONSTRAINT TRIGGER guard AFTER UPDATE ON account INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION guard()',
];

for (const { name, dialect, connect } of VARIANTS.filter(({ custom, ownOnly }) => !custom && !ownOnly)) {
  describe.skipIf(lacks(dialect)).concurrent(name, () => {
    let bank: Bank;
    let layer: Connected;
    beforeAll(async () => {
      bank = await openBank(dialect);
      layer = await connect(bank.url, dialect, 12);
      await bank.start().withLock('table', () => layer.fenced(layer.root, () => {}));
      if (dialect === 'postgres') for (const sql of GUARDED_COMMIT) await bank.query(sql);
    });
    afterAll(() => Promise.all([layer.close(), bank.close()]));

    it('commits after waiting for longer than the idle limit', async () => {
      const { id, key, balance } = await bank.openAccount();
      const seat = await bank.start({ lease: '3s' }).reserve(key, '1m');
      await layer.transaction(async (tx) => {
        await layer.fenced(tx, seat, (inner: any) => deposit(layer, inner, id, 1));
        await sleep(3500);
      });

      expect(await balance()).toBe(1);
    });

    it.each(['in', 'after'])(
      'stays reserved until the commit, if it is resumed and released %s the work',
      async (when) => {
        const { id, key, balance } = await bank.openAccount();
        const [locks, rival] = [bank.start(), bank.start()];
        const seat = (await locks.reserve(key, '1m'))!;
        const taken = await layer.transaction(async (tx) => {
          await layer.fenced(tx, seat, async (inner: any) => {
            await deposit(layer, inner, id, 1);
            if (when === 'in') await (await locks.resume(seat.ticket))!.release();
          });
          if (when === 'after') await (await locks.resume(seat.ticket))!.release();
          return await rival.reserve(key, '1m');
        });

        expect([taken, await balance()]).toEqual([undefined, 1]);
        await until(async () => !(await rival.resume(seat.ticket)));
      },
    );

    if (dialect === 'postgres') {
      it.each([1, -1])('is freed only once the COMMIT of a deposit of %d has been answered', async (amount) => {
        const { id, key, balance } = await bank.openAccount();
        const holder = new Client({ connectionString: bank.url });
        await holder.connect();
        await holder.query(`SELECT pg_advisory_lock(${id})`);
        const rival = bank.start();
        const seat = (await bank.start().reserve(key, '1m'))!;
        const booking = failureOf(
          layer.transaction(async (tx) => {
            await layer.fenced(tx, seat, (inner: any) => deposit(layer, inner, id, amount));
            await seat.release();
          }),
        );
        const waiting = `SELECT 1 FROM pg_locks JOIN pg_database d ON d.oid = database
          WHERE datname = current_database() AND locktype = 'advisory' AND objid = ${id} AND NOT granted`;
        await until(async () => (await bank.query(waiting)).length === 1);
        const duringCommit = await rival.resume(seat.ticket);
        await holder.end();
        await booking;

        expect([duringCommit?.key, await balance()]).toEqual([key, Math.max(amount, 0)]);
        await until(async () => !(await rival.resume(seat.ticket)));
      });
    }

    it('listens to the reservation once, however many calls it fences', async () => {
      const { key } = await bank.openAccount();
      const seat: any = await bank.start().reserve(key, '1m');
      const { signal } = await seat[Symbol.for('nestjs-distributed-lock.fenceLock')]();
      const listeners = await layer.transaction(async (tx) => {
        for (let call = 0; call < 3; call++) await layer.fenced(tx, seat, () => {});
        return getEventListeners(signal, 'abort').length;
      });

      expect([listeners, getEventListeners(signal, 'abort').length]).toEqual([1, 0]);
    });

    if (name.startsWith('pg')) {
      it.each(['/* app */ COMMIT', '-- app\ncommit'])('refuses %j once the reservation has ended', async (commit) => {
        const { id, key, balance } = await bank.openAccount();
        const locks = bank.start({ lease: '1m' });
        const seat = (await locks.reserve(key, '3s'))!;
        const client = await layer.root.connect();
        await client.query('BEGIN');
        await layer.fenced(client, seat, (inner: any) => deposit(layer, inner, id, 1));
        await until(async () => !(await locks.resume(seat.ticket)));
        const outcome = await failureOf(client.query(commit));
        client.release();

        expect([outcome.code, await balance()]).toEqual(['LOCK_LOST', 0]);
      });
    }

    it('does not commit once the reservation has run out', async () => {
      const { id, key, balance } = await bank.openAccount();
      const locks = bank.start({ lease: '1m' });
      const seat = (await locks.reserve(key, '3s'))!;
      const late = layer.transaction(async (tx) => {
        await layer.fenced(tx, seat, (inner: any) => deposit(layer, inner, id, 1));
        await until(async () => !(await locks.resume(seat.ticket)));
      });

      expect([await failureOf(late), await balance()]).toEqual([expect.any(Error), 0]);
    });

    it('frees the rows for the next reservation once it has run out', async () => {
      const { id, key, balance } = await bank.openAccount();
      const [locks, rival] = [bank.start({ lease: '3s' }), bank.start()];
      const seat = (await locks.reserve(key, '3s'))!;
      const late = layer.transaction(async (tx) => {
        await layer.fenced(tx, seat, (inner: any) => deposit(layer, inner, id, 1));
        const next = await rival.reserve(key, '1m', { wait: '20s' });
        // MikroORM's own context would lead its root EntityManager into this transaction.
        await layer.fenced(layer.root.fork?.() ?? layer.root, next, (inner: any) => deposit(layer, inner, id, 10));
      });

      expect([await failureOf(late), await balance()]).toEqual([expect.any(Error), 10]);
    });
  });
}

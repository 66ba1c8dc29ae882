// A reservation that fences a transaction which the application opened, and which goes on after the fenced call.
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { lacks, until } from '../support/index.js';
import { type Bank, deposit, failureOf, openBank } from './bank.js';
import { VARIANTS } from './layers/index.js';
import type { Connected } from './layers/layer.js';

for (const { name, dialect, connect } of VARIANTS.filter(({ custom, ownOnly }) => !custom && !ownOnly)) {
  describe.skipIf(lacks(dialect)).concurrent(name, () => {
    let bank: Bank;
    let layer: Connected;
    beforeAll(async () => {
      bank = await openBank(dialect);
      layer = await connect(bank.url, dialect, 10);
      await bank.start().withLock('table', () => layer.fenced(layer.root, () => {}));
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

    it.each(['in', 'after'])('stays reserved until the commit, if it is released %s the work', async (when) => {
      const { id, key, balance } = await bank.openAccount();
      const [locks, rival] = [bank.start(), bank.start()];
      const seat = (await locks.reserve(key, '1m'))!;
      const taken = await layer.transaction(async (tx) => {
        await layer.fenced(tx, seat, async (inner: any) => {
          await deposit(layer, inner, id, 1);
          if (when === 'in') await (await locks.resume(seat.ticket))!.release();
        });
        if (when === 'after') await seat.release();
        return await rival.reserve(key, '1m');
      });

      expect([taken, await balance()]).toEqual([undefined, 1]);
      await until(async () => !(await rival.resume(seat.ticket)));
    });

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

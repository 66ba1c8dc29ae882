// The database's deadlocks on fence rows. Reservations meet them, since several requests may fence with one at once.
import { LockDeadlockError } from 'nestjs-distributed-lock';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { type Bank, checkpoint, failureOf, openBank } from './bank.js';
import { VARIANTS } from './layers/index.js';
import type { Connected } from './layers/layer.js';
import { lacks, until } from '../support/index.js';

/** A row for each transaction that waits for a fence row. */
const WAITING = {
  mysql: "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'INSERT INTO%'",
  postgres: "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
};

for (const { name, dialect, connect } of VARIANTS) {
  describe.skipIf(lacks(dialect))(name, () => {
    let bank: Bank;
    let layer: Connected;
    beforeAll(async () => {
      bank = await openBank(dialect);
      layer = await connect(bank.url, dialect, 10);
    });
    afterAll(() => Promise.all([layer.close(), bank.close()]));

    it("begins again when a key's first fence row is rolled back", async () => {
      const seat = (await bank.start().reserve('seat', '1m'))!;
      const [entered, decline] = [checkpoint(), checkpoint()];
      const declined = failureOf(
        layer.fenced(layer.root, seat, async () => {
          entered.pass();
          await decline.passed;
          throw new Error('declined');
        }),
      );
      await entered.passed;
      const clicks = Promise.all(
        [1, 2, 3].map((click) => layer.fenced(layer.root, seat, async () => click).catch((error) => error.message)),
      );
      await until(async () => (await bank.query(WAITING[dialect])).length === 3);
      decline.pass();
      await declined;
      expect(await clicks).toEqual([1, 2, 3]);
    });

    it('gives a LockDeadlockError for reservations that are nested in opposite orders', async () => {
      const locks = bank.start();
      const seats = [(await locks.reserve('x', '1m'))!, (await locks.reserve('y', '1m'))!];
      const inside = [checkpoint(), checkpoint()];
      const book = (first: number) =>
        layer
          .fenced(layer.root, seats[first], async () => {
            inside[first].pass();
            await inside[1 - first].passed;
            await layer.fenced(layer.root, seats[1 - first], async () => {});
          })
          .catch((error) => error);
      const errors = (await Promise.all([book(0), book(1)])).filter(Boolean);
      expect(errors.map((error) => error instanceof LockDeadlockError || error.message)).toEqual([true]);
    });
  });
}

import { afterAll, beforeAll, expect, it } from '@jest/globals';
import { LockService } from 'nestjs-distributed-lock';
import { fencedTransaction, typeormBackend } from 'nestjs-distributed-lock/typeorm';
import { DataSource } from 'typeorm';
import { expectNoOverselling } from './shop.js';

const url = process.env.STORE_URL!;
const dataSource = new DataSource(url.startsWith('mysql') ? { type: 'mysql', url } : { type: 'postgres', url });

beforeAll(() => dataSource.initialize());
afterAll(() => dataSource.destroy());

it('locks on SQL', () => expectNoOverselling(() => typeormBackend(dataSource)));

it('commits a fenced transaction', async () => {
  const locks = new LockService({ backend: typeormBackend(dataSource) });
  await dataSource.query('CREATE TABLE sale (id int)');

  await locks
    .withLock('sale', (lock) =>
      fencedTransaction(dataSource, lock, (manager) => manager.query('INSERT INTO sale VALUES (7)')),
    )
    .finally(() => locks.close());

  expect(await dataSource.query('SELECT id FROM sale')).toEqual([{ id: 7 }]);
});

import { setTimeout as sleep } from 'node:timers/promises';
import { ConflictException, Controller, NotImplementedException, Post } from '@nestjs/common';
import { DataSource } from 'typeorm';
import { Product } from './product.entity.js';
import { assertInStock, type Receipt, recordSale, sell } from './sell.js';

const OPTIMISTIC_TRIES = 20;

/** Sales without a distributed lock: the control, and the database's own two ways. */
@Controller()
export class UnlockedSalesController {
  constructor(private readonly dataSource: DataSource) {}

  /** The control. It oversells. */
  @Post('noLock')
  noLock(): Promise<Receipt> {
    return sell(this.dataSource.manager, 'noLock');
  }

  /** Writes only if the row is still the one that it read, and otherwise starts again. */
  @Post('optimistic')
  async optimistic(): Promise<Receipt> {
    for (let tries = 1; tries <= OPTIMISTIC_TRIES; tries++) {
      const product = await this.dataSource.manager.findOneByOrFail(Product, { name: 'optimistic' });
      assertInStock(product);
      const receipt = await this.dataSource.transaction(async (manager) => {
        const { id, version, stock } = product;
        const { affected } = await manager.update(Product, { id, version }, { stock: stock - 1 });
        return affected === 1 ? recordSale(manager, product) : undefined;
      });
      if (receipt) return receipt;
      // A random pause that grows, or the losers of one race would all meet again in the next.
      await sleep(Math.random() * Math.min(2 ** tries * 5, 500));
    }
    throw new ConflictException(`Other buyers changed the stock during each of ${OPTIMISTIC_TRIES} tries.`);
  }

  /** `SELECT … FOR UPDATE`: the database keeps other buyers off the row until the commit. */
  @Post('pessimistic')
  pessimistic(): Promise<Receipt> {
    if (this.dataSource.options.type === 'better-sqlite3') {
      throw new NotImplementedException('SQLite has no row locks. Set DATABASE_URL to PostgreSQL or MySQL.');
    }
    return this.dataSource.transaction((manager) => sell(manager, 'pessimistic', { mode: 'pessimistic_write' }));
  }
}

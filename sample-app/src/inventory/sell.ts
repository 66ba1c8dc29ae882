import { GoneException } from '@nestjs/common';
import type { EntityManager, FindOneOptions } from 'typeorm';
import { Product } from './product.entity.js';
import { Sale } from './sale.entity.js';

/** What a buyer gets. */
export interface Receipt {
  readonly product: string;
  readonly stockLeft: number;
}

/**
 * Sells one unit: read, check, write. It is wrong by itself, since two buyers can both read the same stock. The routes
 * differ only in what they put around it.
 */
export async function sell(manager: EntityManager, name: string, rowLock?: FindOneOptions['lock']): Promise<Receipt> {
  const product = await manager.findOneOrFail(Product, { where: { name }, lock: rowLock });
  assertInStock(product);
  await manager.update(Product, product.id, { stock: product.stock - 1 });
  return recordSale(manager, product);
}

/** Answers 410 when nothing is left, which keeps "sold out" apart from the 409 of a busy lock. */
export function assertInStock(product: Product): void {
  if (product.stock < 1) throw new GoneException(`${product.name} is sold out.`);
}

/** Records the sale of one unit of `product`, as it was read before the sale. */
export async function recordSale(manager: EntityManager, product: Product): Promise<Receipt> {
  const stockLeft = product.stock - 1;
  await manager.insert(Sale, { productId: product.id, stockLeft });
  return { product: product.name, stockLeft };
}

import { type MigrationInterface, type QueryRunner, Table, type TableColumnOptions } from 'typeorm';
import { PRODUCT_BACKENDS } from '../inventory/products.js';

const id: TableColumnOptions = {
  name: 'id',
  type: 'integer',
  isPrimary: true,
  isGenerated: true,
  generationStrategy: 'increment',
};

/** Creates the two tables, and 100 units of each product. */
export class CreateInventory implements MigrationInterface {
  // TypeORM orders migrations by the 13 digits at the end of their names.
  readonly name = 'CreateInventory0000000000001';

  async up(runner: QueryRunner): Promise<void> {
    await runner.createTable(
      new Table({
        name: 'product_lock',
        columns: [
          id,
          { name: 'name', type: 'varchar', length: '64', isUnique: true },
          { name: 'stock', type: 'integer' },
          { name: 'version', type: 'integer', default: 1 },
        ],
      }),
    );
    await runner.createTable(
      new Table({
        name: 'product_sale',
        columns: [id, { name: 'product_id', type: 'integer' }, { name: 'stock_left', type: 'integer' }],
        indices: [{ columnNames: ['product_id'] }],
      }),
    );
    const products = [...PRODUCT_BACKENDS.keys()].map((name) => ({ name, stock: 100 }));
    await runner.manager.insert('product_lock', products);
  }

  async down(runner: QueryRunner): Promise<void> {
    await runner.dropTable('product_sale');
    await runner.dropTable('product_lock');
  }
}

import { Column, Entity, PrimaryGeneratedColumn } from 'typeorm';

/** One unit that was promised to a buyer. More of these than there was stock is overselling. */
@Entity('product_sale')
export class Sale {
  @PrimaryGeneratedColumn()
  id!: number;

  @Column('integer', { name: 'product_id' })
  productId!: number;

  /** Two sales that left the same stock behind sold the same unit. */
  @Column('integer', { name: 'stock_left' })
  stockLeft!: number;
}

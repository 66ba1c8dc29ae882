import { Column, Entity, PrimaryGeneratedColumn, VersionColumn } from 'typeorm';

/** Something to sell. */
@Entity('product_lock')
export class Product {
  @PrimaryGeneratedColumn()
  id!: number;

  @Column('varchar', { length: 64, unique: true })
  name!: string;

  @Column('integer')
  stock!: number;

  /** TypeORM raises it on every update. Only the optimistic route reads it. */
  @VersionColumn({ type: 'integer' })
  version!: number;
}

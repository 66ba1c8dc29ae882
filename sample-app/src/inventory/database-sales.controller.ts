import { Controller, Post } from '@nestjs/common';
import { Locked } from 'nestjs-distributed-lock';
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import { DataSource } from 'typeorm';
import { type Receipt, sell } from './sell.js';

/** Sales under a lock in a SQL table. That is the module's default back end, so the decorators need not name it. */
@Controller()
export class DatabaseSalesController {
  constructor(private readonly dataSource: DataSource) {}

  @Post('dbLock')
  @Locked('stock:dbLock')
  fenced(): Promise<Receipt> {
    return fencedTransaction(this.dataSource, (manager) => sell(manager, 'dbLock'));
  }

  @Post('dbLockUnfenced')
  @Locked('stock:dbLockUnfenced')
  unfenced(): Promise<Receipt> {
    return sell(this.dataSource.manager, 'dbLockUnfenced');
  }
}

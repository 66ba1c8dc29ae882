import { Controller, Post } from '@nestjs/common';
import { LockService } from 'nestjs-distributed-lock';
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import { DataSource } from 'typeorm';
import { type Receipt, sell } from './sell.js';

/** Sales under a ZooKeeper lock, with `LockService` by hand. The decorator would work here as well. */
@Controller()
export class ZooKeeperSalesController {
  constructor(
    private readonly dataSource: DataSource,
    private readonly locks: LockService,
  ) {}

  @Post('zkLock')
  fenced(): Promise<Receipt> {
    return this.locks.withLock(
      'stock:zkLock',
      (lock) => fencedTransaction(this.dataSource, lock, (manager) => sell(manager, 'zkLock')),
      { backend: 'zookeeper' },
    );
  }

  @Post('zkLockUnfenced')
  unfenced(): Promise<Receipt> {
    return this.locks.withLock('stock:zkLockUnfenced', () => sell(this.dataSource.manager, 'zkLockUnfenced'), {
      backend: 'zookeeper',
    });
  }
}

import { Controller, Post } from '@nestjs/common';
import { Locked } from 'nestjs-distributed-lock';
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import { DataSource } from 'typeorm';
import { type Receipt, sell } from './sell.js';

/** Sales under a Redis lock, with the decorator. */
@Controller()
export class RedisSalesController {
  constructor(private readonly dataSource: DataSource) {}

  /** The way to copy. The lock keeps buyers apart, and the fence refuses the write of one who has lost it. */
  @Post('redisLock')
  @Locked('stock:redisLock', { backend: 'redis' })
  fenced(): Promise<Receipt> {
    return fencedTransaction(this.dataSource, (manager) => sell(manager, 'redisLock'));
  }

  /** The lock alone: /noLock with one line added. */
  @Post('redisLockUnfenced')
  @Locked('stock:redisLockUnfenced', { backend: 'redis' })
  unfenced(): Promise<Receipt> {
    return sell(this.dataSource.manager, 'redisLockUnfenced');
  }
}

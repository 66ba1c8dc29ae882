// The library comes before Nest on purpose: under ESM that order breaks a package that is CommonJS only.
import { DistributedLockModule, type LockBackend, Locked, LockService } from 'nestjs-distributed-lock';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect } from '@jest/globals';
import { Controller, type INestApplication, Inject, Module, Param, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Adapter } from './platform.js';

interface Stock {
  units: number;
}

@Controller()
class ShopController {
  constructor(
    @Inject('STOCK') private readonly stock: Stock,
    private readonly locks: LockService,
  ) {}

  @Post('buy/:sku')
  @Locked('stock:{0}')
  async buy(@Param('sku') sku: string) {
    const units = await this.locks.withLock(`stock:${sku}`, () => this.stock.units);
    await sleep(5);
    if (units > 0) this.stock.units = units - 1;
    return { sold: units > 0 };
  }

  @Locked((sku: string) => `stock:${sku}`, { wait: 0 })
  @Post('count/:sku')
  async count(@Param('sku') sku: string) {
    return { sku, units: this.stock.units };
  }
}

/** Starts an instance of the shop, on the HTTP platform that this project has installed. */
export async function openShop(backend: LockBackend, stock: Stock): Promise<INestApplication> {
  @Module({
    imports: [DistributedLockModule.forRoot({ backend })],
    controllers: [ShopController],
    providers: [{ provide: 'STOCK', useValue: stock }],
  })
  class ShopModule {}

  const app = await NestFactory.create(ShopModule, new Adapter(), { logger: ['error'], abortOnError: false });
  await app.listen(0, '127.0.0.1');
  return app;
}

/** Two instances that share only the store sell each unit once, and answer 409 while the other holds the lock. */
export async function expectNoOverselling(makeBackend: () => LockBackend): Promise<void> {
  const stock = { units: 10 };
  const shops = [await openShop(makeBackend(), stock), await openShop(makeBackend(), stock)];
  const post = async (instance: number, path: string) =>
    fetch(`${await shops[instance % 2]!.getUrl()}/${path}`, { method: 'POST' });
  try {
    const sales = await Promise.all(
      Array.from({ length: 20 }, async (_, buyer) => (await post(buyer, 'buy/tea')).text()),
    );
    expect(sales.sort()).toEqual([...Array(10).fill('{"sold":false}'), ...Array(10).fill('{"sold":true}')]);

    const busy = await shops[0]!.get(LockService).withLock('stock:tea', () => post(1, 'count/tea'));
    expect([busy.status, busy.headers.get('retry-after')]).toEqual([409, '1']);
  } finally {
    await Promise.all(shops.map((shop) => shop.close()));
  }
}

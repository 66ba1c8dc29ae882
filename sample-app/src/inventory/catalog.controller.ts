import { BadRequestException, Body, Controller, Get, Param, Put } from '@nestjs/common';
import type { Sale } from './sale.entity.js';
import { type Stock, StockService } from './stock.service.js';

const MAX_STOCK = 1_000_000_000;

/** Everything but selling. */
@Controller()
export class CatalogController {
  constructor(private readonly stock: StockService) {}

  @Get('stock')
  list(): Promise<Stock[]> {
    return this.stock.list();
  }

  @Get('stock/:product')
  read(@Param('product') product: string): Promise<Stock> {
    return this.stock.read(product);
  }

  @Put('stock/:product')
  reset(@Param('product') product: string, @Body('stock') value: unknown): Promise<Stock> {
    const stock = typeof value === 'string' && /^\d+$/.test(value.trim()) ? Number(value) : value;
    if (typeof stock !== 'number' || !Number.isInteger(stock) || stock < 0 || stock > MAX_STOCK) {
      throw new BadRequestException(`Expected a body such as {"stock": 100}: a whole number from 0 to ${MAX_STOCK}.`);
    }
    return this.stock.reset(product, stock);
  }

  @Get('sales')
  exportSales(): Promise<Sale[]> {
    return this.stock.exportSales();
  }
}

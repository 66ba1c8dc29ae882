// One of the processes that sell the same product, as the README does or in one of the ways that it competes with.
import { on } from 'node:events';
import type * as SqlEntry from 'nestjs-distributed-lock/typeorm';
import type { Client, QueryResult } from 'pg';
import { DataSource, type EntityManager, EntitySchema } from 'typeorm';
import { built, openService } from './contenders.js';
import { sharedNowMs, type Window } from './job.js';

/** The servers, or the proxies in front of them. */
export interface Addresses {
  readonly redis: string;
  readonly postgres: string;
}

/** One run of one process. */
export interface SaleJob extends Addresses, Window {
  readonly productId: number;
  readonly buyers: number;
}

/** What one process sold. */
export interface Sales {
  /** Those before and after the window included, for the check against the stock. */
  all: number;
  measured: number;
}

export type SellerName = keyof typeof SELLERS;

const Product = new EntitySchema<{ id: number; stock: number }>({
  name: 'product',
  columns: { id: { type: Number, primary: true }, stock: { type: Number } },
});

type Sell = (productId: number) => Promise<unknown>;
type Seller = (source: DataSource, redis: string) => Promise<Sell> | Sell;

async function takeOne(manager: EntityManager, id: number, lock?: { mode: 'pessimistic_write' }): Promise<void> {
  const { stock } = await manager.findOneOrFail(Product, {
    where: { id },
    lock,
  });
  await manager.update(Product, id, { stock: stock - 1 });
}

async function takeOneFencedByHand(source: DataSource, id: number, token: bigint): Promise<void> {
  const runner = source.createQueryRunner();
  const client = (await runner.connect()) as Client;
  const [, raised] = (await client.query(
    `BEGIN; INSERT INTO fence VALUES (${id}, ${token}) ` +
      'ON CONFLICT (id) DO UPDATE SET token = GREATEST(fence.token, excluded.token) RETURNING token',
  )) as unknown as QueryResult<{ token: string }>[];
  if (raised?.rows[0]?.token !== String(token)) throw new Error('A later holder has written.');
  await takeOne(runner.manager, id);
  await runner.query('COMMIT');
  await runner.release();
}

const SELLERS = {
  'ours, fenced': async (source, redis) => {
    const locks = await openService(redis);
    const { fencedTransaction } = await built<typeof SqlEntry>('typeorm');
    return (id) => locks.withLock(`stock:${id}`, () => fencedTransaction(source, (tx) => takeOne(tx, id)));
  },
  // The least that any fence can cost: it watches no statement, joins nothing and sets no time limit.
  'ours, a fence by hand': async (source, redis) => {
    const locks = await openService(redis);
    return (id) => locks.withLock(`stock:${id}`, ({ token }) => takeOneFencedByHand(source, id, token));
  },
  'ours, a plain transaction': async (source, redis) => {
    const locks = await openService(redis);
    return (id) => locks.withLock(`stock:${id}`, () => source.transaction((tx) => takeOne(tx, id)));
  },
  'SELECT … FOR UPDATE': (source) => (id) => source.transaction((tx) => takeOne(tx, id, { mode: 'pessimistic_write' })),
  pg_advisory_xact_lock: (source) => (id) =>
    source.transaction(async (tx) => {
      await tx.query('SELECT pg_advisory_xact_lock($1)', [id]);
      await takeOne(tx, id);
    }),
} satisfies Record<string, Seller>;

async function connect(seller: SellerName, { redis, postgres }: Addresses): Promise<Sell> {
  const source = await new DataSource({ type: 'postgres', url: postgres, entities: [Product] }).initialize();
  return await SELLERS[seller](source, redis);
}

async function run(sell: Sell, { productId, buyers, fromMs, toMs }: SaleJob): Promise<Sales> {
  const sales: Sales = { all: 0, measured: 0 };
  const buy = async (): Promise<void> => {
    while (sharedNowMs() < toMs) {
      await sell(productId);
      const soldAtMs = sharedNowMs();
      sales.all++;
      if (soldAtMs >= fromMs && soldAtMs < toMs) sales.measured++;
    }
  };
  await Promise.all(Array.from({ length: buyers }, buy));
  return sales;
}

async function main(): Promise<void> {
  const seller = process.argv[2] as SellerName;
  const byDatabase = new Map<string, Sell>();
  process.send?.('ready');
  for await (const [job] of on(process, 'message') as AsyncIterable<[SaleJob]>) {
    const sell = byDatabase.get(job.postgres) ?? (await connect(seller, job));
    byDatabase.set(job.postgres, sell);
    process.send?.(await run(sell, job));
  }
}

void main();

// The README's fenced sale of one hot product, beside PostgreSQL's own locks. It prints a Markdown table.
import { join } from 'node:path';
import { Client } from 'pg';
import { type Child, startChild, startPostgres, startProxy, startRedis } from '../test/support/index.js';
import { sharedNowMs } from './job.js';
import { median, show } from './report.js';
import type { Addresses, SaleJob, Sales, SellerName } from './sale-worker.js';

const PROCESSES = 4;
const BUYERS = 16;

/** How often each seller runs, and for how long before and during the measurement. */
interface Plan {
  readonly rounds: number;
  readonly leadMs: number;
  readonly measuredMs: number;
}

const JUST_STARTED: Plan = { rounds: 1, leadMs: 3000, measuredMs: 2000 };
/** A process makes only a few hundred sales a second, and V8 needs thousands to optimise TypeORM. */
const WARM_UP: Plan = { rounds: 1, leadMs: 0, measuredMs: 15_000 };
/** The lead lets a pool open the connections again that it has closed while the others ran. */
const WARM: Plan = { rounds: 5, leadMs: 700, measuredMs: 2000 };

const YARDSTICK: SellerName = 'SELECT … FOR UPDATE';
const SELLERS: readonly SellerName[] = [
  'ours, fenced',
  'ours, a fence by hand',
  'ours, a plain transaction',
  YARDSTICK,
  'pg_advisory_xact_lock',
];

/** Each seller has processes of its own, since `AsyncLocalStorage` slows all promises of one that takes locks. */
interface Shop {
  readonly seller: SellerName;
  readonly workers: readonly Child[];
}

async function openShop(seller: SellerName): Promise<Shop> {
  const file = join(__dirname, 'sale-worker.ts');
  // While other sellers run, V8 would take these processes for idle, and throw away much of their optimised code.
  const nodeArgs = ['--no-memory-reducer'];
  const workers = Array.from({ length: PROCESSES }, () => startChild(file, { args: [seller], nodeArgs }));
  await Promise.all(workers.map((worker) => worker.next()));
  return { seller, workers };
}

/** Sells a new product, and throws if the stock does not show every sale. */
async function salesPerSecond(database: Client, shop: Shop, addresses: Addresses, plan: Plan): Promise<number> {
  const product = await database.query<{ id: number }>('INSERT INTO product (stock) VALUES (0) RETURNING id');
  const productId = product.rows[0]?.id ?? NaN;
  const fromMs = sharedNowMs() + plan.leadMs;
  const job: SaleJob = { ...addresses, productId, buyers: BUYERS, fromMs, toMs: fromMs + plan.measuredMs };
  for (const worker of shop.workers) worker.send(job);
  const sales = (await Promise.all(shop.workers.map((worker) => worker.next()))) as Sales[];
  const total = (name: keyof Sales): number => sales.reduce((sum, each) => sum + each[name], 0);
  const left = await database.query<{ stock: number }>('SELECT stock FROM product WHERE id = $1', [productId]);
  const lost = total('all') + (left.rows[0]?.stock ?? NaN);
  if (lost !== 0) throw new Error(`"${shop.seller}" lost ${lost} updates.`);
  return (total('measured') * 1000) / plan.measuredMs;
}

/** The rate of each seller in each round. */
type Rates = Map<SellerName, number[]>;

async function measure(database: Client, shops: readonly Shop[], addresses: Addresses, plan: Plan): Promise<Rates> {
  const rates: Rates = new Map(shops.map(({ seller }) => [seller, []]));
  // Interleaved, and each round starts with another seller, so that a noisy spell hits all alike.
  for (let round = 0; round < plan.rounds; round++) {
    const first = round % shops.length;
    for (const shop of [...shops.slice(first), ...shops.slice(0, first)]) {
      rates.get(shop.seller)?.push(await salesPerSecond(database, shop, addresses, plan));
    }
  }
  return rates;
}

function medianAndRange(values: number[], format: (value: number) => string): string {
  const range = values.length > 1 ? ` (${format(Math.min(...values))}–${format(Math.max(...values))})` : '';
  return format(median(values)) + range;
}

function printRows(setting: string, rates: Rates): void {
  for (const [seller, rounds] of rates) {
    const ratios = rounds.map((rate, round) => rate / (rates.get(YARDSTICK)?.[round] ?? NaN));
    const ratio = seller === YARDSTICK ? '' : medianAndRange(ratios, (each) => `${each.toFixed(2)}×`);
    console.log(`| ${setting} | ${seller} | ${medianAndRange(rounds, show)} | ${ratio} |`);
  }
}

async function main(): Promise<void> {
  await using redis = await startRedis();
  await using postgres = await startPostgres();
  await using farRedis = await startProxy(redis.url);
  await using farPostgres = await startProxy(postgres.url);
  for (const proxy of [farRedis, farPostgres]) proxy.delay(1);
  const near = { redis: redis.url, postgres: postgres.url };
  const far = { redis: farRedis.url, postgres: farPostgres.url };
  const database = new Client(postgres.url);
  await database.connect();
  const shops: Shop[] = [];
  try {
    await database.query('CREATE TABLE product (id serial PRIMARY KEY, stock integer NOT NULL)');
    await database.query('CREATE TABLE fence (id integer PRIMARY KEY, token bigint NOT NULL)');
    for (const seller of SELLERS) shops.push(await openShop(seller));
    console.log('| Delay each way | Seller | Sales per second | Beside `FOR UPDATE` |\n| --- | --- | --: | --: |');
    printRows('none, 3 s after the start', await measure(database, shops, near, JUST_STARTED));
    await measure(database, shops, near, WARM_UP);
    printRows('none', await measure(database, shops, near, WARM));
    printRows('1 ms', await measure(database, shops, far, WARM));
  } finally {
    await Promise.all(shops.flatMap(({ workers }) => workers.map((worker) => worker.kill())));
    await database.end();
  }
}

void main();

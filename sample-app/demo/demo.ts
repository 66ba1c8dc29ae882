// `npm run demo`: the same rush of buyers on each route, and one table of what was sold.
import { parseArgs } from 'node:util';
import type { Stock } from '../src/inventory/stock.service.js';
import { type Cluster, startCluster } from './cluster.js';
import { runCommand } from './command.js';
import { expectOk } from './http.js';
import { buyers, type LoadTool } from './load.js';
import { jmeter, k6 } from './load-tools.js';
import { faultOf, formatTable, formatVerdict, type Result, type Row } from './report.js';
import { parseRoutes, type Route, ROUTES } from './routes.js';

const STOCK = 100;
const BUYERS = 100;

function parsePurchases(text: string): number {
  const purchases = Number(text);
  if (purchases > STOCK && purchases <= 100_000 && purchases % BUYERS === 0) return purchases;
  throw new Error(`--purchases is ${JSON.stringify(text)}. Expected a multiple of ${BUYERS} from 200 to 100000.`);
}

async function rush({ instances }: Cluster, route: Route, purchases: number, tool: LoadTool): Promise<Result> {
  const stockUrl = `${instances[0].url}/stock/${route.name}`;
  await expectOk('PUT', stockUrl, { stock: STOCK });
  process.stdout.write(`  /${route.name} `.padEnd(22));
  const urls = instances.map(({ url }) => url);
  const tally = await tool({ urls, route: route.name, stock: STOCK, buyers: BUYERS, purchases }, (done) => {
    if (done % (purchases / 20) === 0) process.stdout.write('.');
  });
  const { sold, stock } = await expectOk<Stock>('GET', stockUrl);
  console.log(` ${sold} sold`);
  return { ...tally, route, offered: STOCK, sold, stock };
}

runCommand(async (defer) => {
  const { values: flags } = parseArgs({
    options: {
      routes: { type: 'string' },
      purchases: { type: 'string', default: '1000' },
      jmeter: { type: 'boolean' },
      k6: { type: 'boolean' },
    },
  });
  if (flags.jmeter && flags.k6) throw new Error('Choose one of --jmeter and --k6.');
  const routes = flags.routes === undefined ? ROUTES : parseRoutes(flags.routes);
  const purchases = parsePurchases(flags.purchases);
  const tool = flags.jmeter ? jmeter(defer) : flags.k6 ? k6(defer) : buyers;
  const cluster = await startCluster({ entry: 'src/main.js', routes, firstPort: 0, env: process.env }, defer);

  console.log(`\nEach route has ${STOCK} units, and gets ${purchases} purchases from ${BUYERS} buyers.`);
  const rows: Row[] = [];
  for (const route of routes) {
    const obstacle = cluster.obstacle(route);
    rows.push(obstacle ? { route, obstacle } : await rush(cluster, route, purchases, tool));
  }
  console.log(`\n${formatTable(rows)}\n\n${formatVerdict(rows)}`);
  return rows.some(faultOf) ? 1 : 0;
});

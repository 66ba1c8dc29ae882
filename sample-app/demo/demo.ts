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

const RUSH = { stock: 100, buyers: 100, purchases: 1_000 };

async function rush({ instances }: Cluster, route: Route, tool: LoadTool): Promise<Result> {
  const stockUrl = `${instances[0].url}/stock/${route.name}`;
  await expectOk('PUT', stockUrl, { stock: RUSH.stock });
  process.stdout.write(`  /${route.name} `.padEnd(22));
  const tally = await tool({ ...RUSH, route: route.name, urls: instances.map(({ url }) => url) }, (done) => {
    if (done % (RUSH.purchases / 20) === 0) process.stdout.write('.');
  });
  const { sold, stock } = await expectOk<Stock>('GET', stockUrl);
  console.log(` ${sold} sold`);
  return { ...tally, route, offered: RUSH.stock, sold, stock };
}

runCommand(async (defer) => {
  const { values: flags } = parseArgs({
    options: { routes: { type: 'string' }, jmeter: { type: 'boolean' }, k6: { type: 'boolean' } },
  });
  if (flags.jmeter && flags.k6) throw new Error('Choose one of --jmeter and --k6.');
  const routes = flags.routes === undefined ? ROUTES : parseRoutes(flags.routes);
  const tool = flags.jmeter ? jmeter(defer) : flags.k6 ? k6(defer) : buyers;
  const cluster = await startCluster({ entry: 'src/main.js', routes, firstPort: 0, env: process.env }, defer);

  console.log(`\nEach route has ${RUSH.stock} units, and gets ${RUSH.purchases} purchases from ${RUSH.buyers} buyers.`);
  const rows: Row[] = [];
  for (const route of routes) {
    const obstacle = cluster.obstacle(route);
    rows.push(obstacle ? { route, obstacle } : await rush(cluster, route, tool));
  }
  console.log(`\n${formatTable(rows)}\n\n${formatVerdict(rows)}`);
  return rows.some(faultOf) ? 1 : 0;
});

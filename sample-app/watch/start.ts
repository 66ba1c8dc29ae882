// `npm start`: the instances and the page, until Ctrl-C.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { startCluster } from '../demo/cluster.js';
import { runCommand } from '../demo/command.js';
import { ROUTES } from '../demo/routes.js';
import { readSettings } from '../src/settings.js';
import { pageServer } from './server.js';

/** Shorter than the library's default, so that nobody has to watch a frozen holder for ten seconds. */
const LEASE = '3s';

runCommand(async (defer) => {
  const { host, port, lease = LEASE } = readSettings(process.env);
  // Taken first, so that a port in use is reported before anything else has started.
  const server = createServer();
  await once(server.listen(port, host), 'listening').catch((cause: Error) => {
    throw new Error(`${cause.message}. Set PORT to another port, or to 0 for any free one.`, { cause });
  });

  const secret = randomUUID();
  const env = { ...process.env, LOCK_LEASE: lease, WATCH_SECRET: secret };
  const starting = startCluster(
    { entry: 'watch/instance.js', routes: ROUTES, firstPort: port && port + 1, env },
    defer,
  );
  const serving = starting.then((cluster) => pageServer(cluster, secret));
  // Whoever connects early is kept waiting until the instances are up.
  server.on('request', (request, response) => {
    serving.then((serve) => serve(request, response)).catch(() => response.destroy());
  });
  const [cluster] = await Promise.all([starting, serving]);

  for (const route of ROUTES) if (cluster.obstacle(route)) console.log(`/${route.name} ${cluster.obstacle(route)}`);
  const url = `http://${host.includes(':') ? `[${host}]` : host}:${(server.address() as AddressInfo).port}`;
  console.log(`\nOpen ${url} to watch. It also spreads a load tool's requests over the instances. Ctrl-C stops all.`);
  return await new Promise<never>(() => undefined);
});

import { type INestApplication, Logger } from '@nestjs/common';
import { RegistryService } from './registry/registry.service.js';
import type { Settings } from './settings.js';

/** Starts to serve, tells the other instances so, and returns the address. */
export async function listen(app: INestApplication, settings: Settings): Promise<string> {
  // On SIGTERM, running sales finish and their locks pass on at once, instead of after a lease.
  app.enableShutdownHooks();
  await app.listen(settings.port, settings.host);
  const url = await app.getUrl();
  if (settings.zookeeperServers) app.get(RegistryService).register(url);
  Logger.log(`Listening on ${url}`, 'Sample');
  return url;
}

import { join } from 'node:path';
import type { DataSourceOptions } from 'typeorm';
import type { Settings } from '../settings.js';

/** How to reach the database. */
export function connection({ databaseUrl: url, dataDir }: Settings): DataSourceOptions {
  if (!url) return { type: 'better-sqlite3', database: join(dataDir, 'inventory.sqlite'), enableWAL: true };
  return url.startsWith('postgres') ? { type: 'postgres', url } : { type: 'mysql', url };
}

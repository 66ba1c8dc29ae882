import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { demand } from '../system/needs.js';
import { LOOPBACK } from '../system/ports.js';
import { type ManagedServer, startServer } from './managed.js';

export interface PostgresServerOptions {
  /** Server settings, which override ours. */
  settings?: Record<string, string | number>;
  port?: number;
  /** Makes it a streaming standby of the server at this URL. */
  standbyOf?: string;
}

/** Starts a PostgreSQL that asks for no password. Its `url` is `postgres://postgres@127.0.0.1:<port>/postgres`. */
export async function startPostgres(options: PostgresServerOptions = {}): Promise<ManagedServer> {
  const { settings, port, standbyOf } = options;
  demand('postgres-server');
  const allSettings = {
    listen_addresses: LOOPBACK,
    unix_socket_directories: '',
    max_connections: 500,
    // Commits still survive kill -9: only a crash of the machine would lose them.
    fsync: 'off',
    // Keeps shared memory in the data directory, so that kill -9 leaves none in /dev/shm.
    dynamic_shared_memory_type: 'mmap',
    ...settings,
  };
  return await startServer({
    name: 'postgres',
    port,
    unprivileged: true,
    childrenLeaveGroup: true,
    stopSignal: 'SIGQUIT',
    url: ({ port }) => `postgres://postgres@${LOOPBACK}:${port}/postgres`,
    prepare: (server) =>
      standbyOf
        ? server.run('pg_basebackup', '-d', standbyOf, '-D', 'data', '-R', '-c', 'fast', '--no-sync', '--no-manifest')
        : server.run('initdb', '-D', 'data', '-U', 'postgres', '-A', 'trust', '-E', 'UTF8', '--no-locale', '--no-sync'),
    command: ({ port }) => [
      'postgres',
      ...['-D', 'data', '-p', String(port)],
      ...Object.entries(allSettings).flatMap(([name, value]) => ['-c', `${name}=${value}`]),
    ],
    ready({ dir, pid }) {
      // After kill -9 the file still says "ready", under the old pid.
      const lines = readFileSync(join(dir, 'data/postmaster.pid'), 'utf8').split('\n');
      return Number(lines[0]) === pid && lines[7]?.trim() === 'ready';
    },
  });
}

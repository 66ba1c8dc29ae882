/** What the sample reads from its environment. */
export interface Settings {
  readonly host: string;
  readonly port: number;
  /** PostgreSQL or MySQL. Without it, the data is kept in SQLite files under `dataDir`. */
  readonly databaseUrl: string | undefined;
  readonly dataDir: string;
  readonly redisUrl: string | undefined;
  readonly zookeeperServers: string | undefined;
  readonly lease: string | undefined;
}

/** A blank variable counts as unset. No server has a default address: the sample connects only where it is told to. */
export function readSettings(env: NodeJS.ProcessEnv): Settings {
  const read = (name: string): string | undefined => (env[name]?.trim() === '' ? undefined : env[name]?.trim());
  const port = read('PORT') ?? '3000';
  if (!/^\d+$/.test(port) || Number(port) > 65_535) {
    throw new Error(`PORT is ${JSON.stringify(port)}. Expected a number up to 65535, or 0 for any free port.`);
  }
  const databaseUrl = read('DATABASE_URL');
  // The value stays out of these messages, since it may hold a password. A driver's own error would show it.
  if (databaseUrl && !URL.canParse(databaseUrl)) {
    throw new Error('DATABASE_URL is not a valid URL. Percent-encode any special character of its password.');
  }
  if (databaseUrl && !/^(postgres|postgresql|mysql|mariadb):\/\//.test(databaseUrl)) {
    throw new Error('DATABASE_URL must start with postgres://, mysql:// or mariadb://. Leave it unset for SQLite.');
  }
  return {
    host: read('HOST') ?? '127.0.0.1',
    port: Number(port),
    databaseUrl,
    dataDir: read('DATA_DIR') ?? 'sample-app/data',
    redisUrl: read('REDIS_URL'),
    zookeeperServers: read('ZOOKEEPER_SERVERS'),
    lease: read('LOCK_LEASE'),
  };
}

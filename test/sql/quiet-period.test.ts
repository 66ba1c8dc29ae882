import { Logger } from '@nestjs/common';
import { LockService } from 'nestjs-distributed-lock';
import { sqlBackend } from 'nestjs-distributed-lock/sql';
import pg from 'pg';
import { describe, expect, it, type TestContext } from 'vitest';
import { QuietPeriod } from '../../lib/backends/sql/quiet-period.js';
import { startPostgresPair } from '../../scripts/servers/postgres-pair.js';
import { lacks, startMariaDb, startPostgres, until } from '../support/index.js';

Logger.overrideLogger(false);

const LEASE_MS = 8000;

async function connect(url: string, { onTestFinished }: TestContext): Promise<LockService> {
  const locks = new LockService({ backend: sqlBackend(url), lease: LEASE_MS, shutdownTimeout: 0 });
  onTestFinished(() => locks.close());
  await locks.withLock('first', () => undefined);
  return locks;
}

describe.concurrent('a process that knew the server before', { timeout: 90_000 }, () => {
  it.skipIf(lacks('postgres-server'))('waits out a holder whose claim a fail-over lost', async (test) => {
    await using pair = await startPostgresPair();
    const link = await pair.addRoute();
    await connect(pair.url, test);
    await pair.addStandby();
    const [holder, rival] = [await connect(link.url, test), await connect(pair.url, test)];
    pair.stallStandby();
    const held = await holder.acquire('k');

    link.silence();
    await pair.primary.kill();
    await pair.promote();

    await until(async () => (await rival.inspect('k')).holders.length === 0);
    await expect(rival.tryAcquire('k', { wait: 500 })).rejects.toThrow('leases from before');
    await expect(rival.ping()).rejects.toThrow('leases from before');
    // A single try waits too, so that a job which skips when busy still runs.
    const next = await rival.acquire('k', { wait: 0 });
    expect(() => held.assertHeld()).toThrow('Lost the lock');
    expect(next.token).toBeGreaterThan(held.token);
  });

  it.skipIf(lacks('postgres-server'))('takes no lock for a lease after PostgreSQL has crashed', async (test) => {
    await using server = await startPostgres();
    const locks = await connect(server.url, test);
    const client = new pg.Client(server.url).on('error', () => undefined);
    await client.connect();
    const { rows } = await client.query('SELECT pg_backend_pid() AS pid');

    const killedAt = performance.now();
    // As for lack of memory. The main process lives on, drops the shared memory and recovers from the log.
    process.kill(rows[0].pid, 'SIGKILL');

    await until(() =>
      locks.ping().then(
        () => false,
        (error) => error.message.includes('leases from before'),
      ),
    );
    await locks.withLock('k', () => undefined);
    expect(performance.now() - killedAt).toBeGreaterThan(LEASE_MS);
  });

  it.skipIf(lacks('mariadb-server'))('takes no lock for a lease after MariaDB has restarted', async (test) => {
    await using server = await startMariaDb();
    const locks = await connect(server.url, test);
    // It tells its start only to the second.
    const connectedAt = Date.now();
    await until(() => Date.now() - connectedAt > 1000);
    await server.kill();
    const killedAt = performance.now();
    await server.restart();
    await locks.withLock('k', () => undefined);
    expect(performance.now() - killedAt).toBeGreaterThan(LEASE_MS);
  });
});

describe('the quiet period', () => {
  it.each([
    ['does not start on the same server', 'a', 70, -Infinity],
    ['counts from the start of a restarted server', 'b', 4, 66_000],
    ['is long over for a process that was idle', 'b', 40, 30_000],
    ['counts from now on a server that was a standby', 'b', 3600, 70_000],
  ])('%s', (_, server, up_seconds, endsAtMonoMs) => {
    const quiet = new QuietPeriod({ name: 'postgres' } as never, 10_000);
    quiet.answered({ server: 'a', up_seconds: 10 }, 0);
    quiet.connected();
    quiet.answered({ server, up_seconds }, 60_000);
    expect(quiet.endsAtMonoMs).toBe(endsAtMonoMs);
  });
});

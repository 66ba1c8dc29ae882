// What locks cost the database as queues grow. load.test.ts runs these small, and measure-load.ts at full size.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { type DistributedLockOptions, LockService } from 'nestjs-distributed-lock';
import { typeormBackend } from 'nestjs-distributed-lock/typeorm';
import { DataSource } from 'typeorm';
import { times } from '../../lib/testing/tools.js';
import { type FaultProxy, startProxy, until } from '../support/index.js';

const optionsOf = (url: string) => ({ type: url.startsWith('postgres') ? 'postgres' : 'mysql', url }) as any;

function start(url: string, settings: DistributedLockOptions = {}) {
  const defaults = { shutdownTimeout: 0, wait: Infinity, maxWaiters: 1_000_000, lease: '10m' };
  const locks = new LockService({ backend: typeormBackend(optionsOf(url)), ...defaults, ...settings });
  return Object.assign(locks, { [Symbol.asyncDispose]: () => locks.close() });
}

async function connect(url: string) {
  const source = await new DataSource(optionsOf(url)).initialize();
  return Object.assign(source, { [Symbol.asyncDispose]: () => source.destroy() });
}

/** The bytes that the database sends, and the time that passes, during `work`. */
async function costOf(proxy: FaultProxy, work: () => Promise<unknown>) {
  const [before, startedAt] = [proxy.bytes.replies, performance.now()];
  await work();
  return { bytes: proxy.bytes.replies - before, ms: Math.round(performance.now() - startedAt) };
}

/** Taking more holders than this one by one would take minutes. */
const MOST_TAKEN = 10_000;

/** Puts `count` copies of all claims behind them. */
async function copyClaims(url: string, count: number) {
  await using admin = await connect(url);
  const step = 1e9;
  for (let copy = 1; copy <= count; copy++) {
    await admin.query(`
      INSERT INTO distributed_lock_claims
      SELECT CONCAT('x${copy}', id), lock_key, kind, ticket + ${copy * step}, mode, permits, expires_ms, since_ms, host, pid, label
      FROM distributed_lock_claims WHERE id NOT LIKE 'x%'`);
  }
  await admin.query(`UPDATE distributed_lock_tickets SET last_ticket = last_ticket + ${count * step}`);
}

/** One more take of a shared key: while it is free, beside another process's holders, and beside its own. */
export async function sharedTakes(url: string, holders: number, mode: 'semaphore' | 'read') {
  const options = mode === 'read' ? { mode } : { permits: holders + 1 };
  await using ownProxy = await startProxy(url);
  await using proxy = await startProxy(url);
  await using filler = start(ownProxy.url);
  await using other = start(proxy.url);
  const take = (locks: LockService) => () => locks.acquire(mode, options).then((lock) => lock.release());
  await other.withLock('connect', () => undefined);

  const first = await costOf(proxy, take(other));
  await Promise.all(times(Math.min(holders, MOST_TAKEN), () => filler.acquire(mode, options)));
  if (holders > MOST_TAKEN) await copyClaims(url, holders / MOST_TAKEN - 1);
  const further = await costOf(proxy, take(other));
  const own = await costOf(ownProxy, take(filler));
  await filler.acquire(mode, options);
  const exclusive = mode === 'read' ? {} : options;
  const refused = await costOf(proxy, async () => {
    await other.acquire(mode, { ...exclusive, wait: 0 }).catch(() => undefined);
    // The look-up for the error's message may outlast the call.
    for (let i = 0; i < 2; i++) await other.ping();
  });
  return { first, further, own, refused };
}

/** What it takes a process to queue behind others' waiters, and to reconnect there. */
export async function behindWaiters(url: string, waiters: number) {
  await using admin = await connect(url);
  await using proxy = await startProxy(url);
  await using crowd = start(url, { batchWindow: 0 });
  await using late = start(proxy.url);
  const queue = (locks: LockService) => void locks.acquire('queue').catch(() => undefined);
  const untilQueued = (count: number) =>
    until(async () => (await admin.query('SELECT COUNT(*) AS n FROM distributed_lock_claims'))[0].n >= count, {
      timeoutMs: 600_000,
    });
  await late.withLock('connect', () => undefined);
  times(waiters, () => queue(crowd));
  await untilQueued(waiters);

  const join = await costOf(proxy, async () => {
    queue(late);
    await late.ping();
  });
  const reconnect = await costOf(proxy, async () => {
    proxy.disconnect();
    await late.ping();
  });
  return { join, reconnect };
}

/** Takes many free keys at once, while the process holds another on the default lease. */
export async function burst(url: string, calls: number) {
  await using proxy = await startProxy(url);
  await using locks = start(proxy.url, { lease: '10s' });
  const held = await locks.acquire('unrelated');
  const failures: string[] = [];
  const call = (i: number) => locks.withLock(`k${i}`, () => undefined).catch((error) => failures.push(error.name));
  const cost = await costOf(proxy, async () => {
    const started: Promise<unknown>[] = [];
    for (let i = 0; i < calls; i++) {
      started.push(call(i));
      // On a busy machine, one loop that starts them all would itself stall the process for longer than a lease.
      if (i % 1000 === 999) await nextTurn();
    }
    await Promise.all(started);
  });
  return { ...cost, failures: failures.length, kinds: [...new Set(failures)], keptUnrelated: !held.signal.aborted };
}

/** PostgreSQL's page reads for each lock of a hot key: at first, and after `count` locks under an open snapshot. */
export async function pagesUnderSnapshot(url: string, count: number) {
  await using admin = await connect(url);
  await using a = start(url);
  await using b = start(url);
  let taken = 0;
  const take = () => (taken++ % 2 ? a : b).withLock('hot', () => undefined);
  const totals = async () => {
    const [row] = await admin.query(`
      SELECT sum(heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read)::int AS pages, max(n_tup_del)::int AS locks
      FROM pg_statio_user_tables JOIN pg_stat_user_tables USING (relid)`);
    return row as { pages: number; locks: number };
  };
  // A connection reports its counts about once a second.
  const report = async (atLeast: number) => {
    for (;;) {
      for (let i = 0; i < 10; i++) await take();
      const now = await totals();
      if (now.locks >= atLeast) return now;
    }
  };
  const pagesPerLock = async () => {
    const before = await report(taken + 20);
    const after = await report(before.locks + 100);
    return Math.round((after.pages - before.pages) / (after.locks - before.locks));
  };

  // Enough for both processes to change to the plain statements, which the snapshot must make them give up.
  for (let i = 0; i < 900; i++) await take();
  const before = await pagesPerLock();
  const dump = admin.createQueryRunner();
  await dump.startTransaction('REPEATABLE READ');
  await dump.query('SELECT 1');
  for (let i = 0; i < count; i++) {
    await take();
    // As autovacuum does, at a time of its own. The statistics then count almost no rows.
    if (i === count / 2) await admin.query('VACUUM ANALYZE distributed_lock_claims, distributed_lock_tickets');
  }
  const after = await pagesPerLock();
  await dump.rollbackTransaction().finally(() => dump.release());
  return { before, after };
}

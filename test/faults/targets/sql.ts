import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { BackendSpec } from '../../conformance/backend-spec.js';
import { openDataSource } from '../../conformance/drivers/typeorm.js';
import { type ManagedServer, startMariaDb, startPostgres, tempDir } from '../../support/index.js';
import { startPostgresPair } from '../../../scripts/servers/postgres-pair.js';
import { monoMs } from '../history.js';
import type { FaultKind } from '../schedule.js';
import { type Blow, freeze, NAMESPACE, restart, singleServer, slowDown, type Target } from './target.js';

const specOf = (address: string): BackendSpec => ({ driver: 'typeorm', address, namespace: `${NAMESPACE}_` });

async function claimsIn(address: string): Promise<string[]> {
  const source = await openDataSource(address);
  const rows = await source
    .query<any[]>(`SELECT id, lock_key FROM ${NAMESPACE}_claims`)
    .finally(() => source.destroy());
  return rows.map(({ id, lock_key }) => `the claim ${id} on ${lock_key}`);
}

/** The two faults in which a server comes back as it was installed: without tables, claims or tickets. */
function dataLoss(current: () => ManagedServer, install: () => Promise<ManagedServer>) {
  let unused: ManagedServer | undefined;
  const wipe = async (blow: Blow) => {
    const server = current();
    await server.kill();
    blow.forgot();
    await server.run('rm', '-r', 'data');
    await server.run('cp', '-a', join(unused!.dir, 'data'), 'data');
    await blow.stayDown();
    await server.restart();
  };
  const faults = { 'data loss': wipe, 'unseen restart': wipe };
  return {
    faults,
    /** Installing takes about a lease, after which no holder would be left to meet the empty server. */
    async prepare(kind: FaultKind) {
      if (kind in faults && !unused) await (unused = await install()).kill('SIGTERM');
    },
    stop: () => unused?.stop(),
  };
}

export const postgres: Target = {
  title: 'PostgreSQL',
  needs: ['postgres-server'],
  data: 'postgres',
  notForReleased: ['data loss', 'unseen restart', 'fail-over'],
  async start() {
    const pair = await startPostgresPair();
    const spec = specOf(pair.url);
    const loss = dataLoss(() => pair.primary, startPostgres);
    let laggingSince = 0;
    return {
      spec,
      async route() {
        const proxy = await pair.addRoute();
        return { spec: specOf(proxy.url), proxies: [proxy] };
      },
      async prepare(kind) {
        await loss.prepare(kind);
        if (kind === 'fail-over' || kind === 'planned fail-over') await pair.addStandby();
        if (kind !== 'fail-over') return;
        // Before the victim takes its lock, so that its claim is among the commits that are lost.
        laggingSince = monoMs();
        pair.stallStandby();
      },
      faults: {
        ...loss.faults,
        restart: (blow) => restart(pair.primary, blow),
        'store freeze': (blow) => freeze(pair.primary, blow),
        'slow store': slowDown,
        async 'fail-over'(blow) {
          await pair.primary.kill();
          blow.forgot(laggingSince);
          await blow.stayDown();
          await pair.promote();
        },
        async 'planned fail-over'(blow) {
          // A fast shutdown, which ends once the standby has everything.
          await pair.primary.kill('SIGINT');
          await blow.stayDown();
          await pair.promote();
        },
      },
      entries: () => claimsIn(pair.url),
      [Symbol.asyncDispose]: async () => void (await Promise.all([pair.stop(), loss.stop()])),
    };
  },
};

export const mariadb: Target = {
  title: 'MariaDB',
  needs: ['mariadb-server'],
  data: 'mysql',
  notForReleased: ['data loss', 'unseen restart'],
  async start() {
    const server = await startMariaDb();
    const target = singleServer(server, specOf(server.url), () => claimsIn(server.url));
    const loss = dataLoss(() => server, startMariaDb);
    return {
      ...target,
      prepare: loss.prepare,
      faults: { ...target.faults, ...loss.faults },
      [Symbol.asyncDispose]: async () => void (await Promise.all([server.stop(), loss.stop()])),
    };
  },
};

export const sqlite: Target = {
  title: 'SQLite',
  needs: [],
  data: 'postgres',
  async start() {
    const dir = tempDir('faults');
    const spec = specOf(join(dir.path, 'app.sqlite'));
    const claimsFile = `${spec.address}-locks`;
    // TypeORM fails if several processes turn a new file to WAL at once.
    await (await openDataSource(spec.address)).destroy();
    const holdFile = async (meanwhile: () => Promise<void>) => {
      const source = await openDataSource(claimsFile);
      await source.query('BEGIN IMMEDIATE');
      await meanwhile();
      await source.destroy();
    };
    return {
      spec,
      embedded: true,
      route: async () => ({ spec, proxies: [] }),
      faults: {
        'store freeze': (blow) => holdFile(blow.stayDown),
        async 'slow store'({ answerMs, stayDown }) {
          let isOver = false;
          void stayDown().then(() => (isOver = true));
          for (; !isOver; await sleep(answerMs / 4)) await holdFile(() => sleep(answerMs));
        },
      },
      entries: () => claimsIn(claimsFile),
      [Symbol.asyncDispose]: async () => dir.remove(),
    };
  },
};

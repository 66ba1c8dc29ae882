import { once } from 'node:events';
import { LeaderService } from 'nestjs-distributed-lock';
import { describe, expect, it } from 'vitest';
import { lacks, startProxy, until } from '../support/index.js';
import { boot } from './apps.js';
import { msBetween, startInstance } from './processes.js';
import { connect, newStore, SIMPLE_STORES, sqlite, STORES } from './stores.js';
import type { BackendSpec } from '../conformance/backend-spec.js';

const lease = 4000;

/** A server's tick or a poll, and a busy machine. */
const SLACK_MS = 2500;

/** An application in this process, which watches the election and stands last. */
async function startWatcher(store: BackendSpec) {
  const connection = await connect(store);
  const app = await boot({}, { backend: connection.backend, lease });
  return {
    leaders: app.get(LeaderService),
    queued: () =>
      until(async () => connection.backend.exclusiveOnly || (await app.locks.inspect('chief')).waiters.length === 1),
    async [Symbol.asyncDispose]() {
      await app.app.close();
      await connection[Symbol.asyncDispose]();
    },
  };
}

for (const kind of [...STORES, ...SIMPLE_STORES]) {
  describe.skipIf(lacks(...kind.needs)).concurrent(`an election among processes on ${kind.name}`, () => {
    const hasLink = kind !== sqlite;

    // One story for each store, since starting a process costs more than any step of it.
    it(
      `survives ${hasLink ? 'a silent link, ' : ''}a killed leader and a clean shutdown`,
      { timeout: 120_000 },
      async () => {
        await using store = await newStore(kind);
        await using link = hasLink ? await startProxy(store.spec.address) : undefined;
        await using watcher = await startWatcher(store.spec);
        await using first = await startInstance({
          store: { ...store.spec, address: link?.url ?? store.spec.address },
          lease,
        });
        await using second = await startInstance({ store: store.spec, lease });
        const tokens: bigint[] = [];
        const leads = async (instance: typeof first) => {
          const report = await instance.reported('leading');
          tokens.push(report.token!);
          expect((await watcher.leaders.leaderOf('chief'))?.pid).toBe(instance.pid);
          return report.atNs;
        };
        expect(await watcher.leaders.leaderOf('chief')).toBeUndefined();

        if (link) {
          first.send('stand');
          await leads(first);
          second.send('stand');
          await watcher.queued();
          link.silence();
          const succeededAtNs = await leads(second);
          expect((await first.reported('deposed')).atNs).toBeLessThan(succeededAtNs);
          await link.heal();
        } else {
          second.send('stand');
          await leads(second);
          first.send('stand');
        }

        await watcher.queued();
        await second.kill();
        const killedAtNs = process.hrtime.bigint();
        expect(msBetween(killedAtNs, await leads(first))).toBeLessThan(lease + SLACK_MS);

        let ledAtNs = 0n;
        watcher.leaders.elect('chief', (lock) => {
          ledAtNs = process.hrtime.bigint();
          tokens.push(lock.token);
          return once(lock.signal, 'abort');
        });
        await watcher.queued();
        await first.kill('SIGTERM');
        await until(() => ledAtNs);
        const handOverMs = msBetween((await first.reported('deposed')).atNs, ledAtNs);
        // A claim that was left to expire would last for three quarters of a lease at least.
        expect(handOverMs).toBeGreaterThan(0);
        expect(handOverMs).toBeLessThan(lease / 2);

        expect(tokens).toHaveLength(link ? 4 : 3);
        expect(tokens.slice(1).every((token, index) => token > tokens[index]!)).toBe(true);
      },
    );
  });
}

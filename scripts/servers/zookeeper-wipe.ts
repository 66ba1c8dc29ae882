import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { ask } from '../system/ports.js';
import { until } from '../system/until.js';
import type { ManagedServer } from './managed.js';

/** The upper half of a running server's latest transaction id, or for a member of an ensemble the epoch that it is in. */
export async function epochOf(server: ManagedServer): Promise<number> {
  const file = join(server.dir, 'version-2/acceptedEpoch');
  if (existsSync(file)) return Number(readFileSync(file, 'utf8'));
  const zxid = await until(async () => /Zxid: (\w+)/.exec(await ask(server.port, 'srvr'))?.[1]);
  return Number(BigInt(zxid) >> 32n);
}

/** Empties a server that is down, and has its transaction ids go on from `epoch`, by the steps in docs/zookeeper.md. */
export function wipeZooKeeper({ dir }: ManagedServer, epoch: number): void {
  const [data, empty] = [join(dir, 'version-2'), join(dir, 'empty-snapshot')];
  const isMember = existsSync(join(dir, 'myid'));
  // What a single server writes when it first starts.
  if (!isMember && !existsSync(empty)) writeFileSync(empty, readFileSync(join(data, 'snapshot.0')));
  rmSync(data, { recursive: true });
  mkdirSync(data);
  if (isMember) for (const name of ['acceptedEpoch', 'currentEpoch']) writeFileSync(join(data, name), String(epoch));
  else writeFileSync(join(data, `snapshot.${epoch.toString(16)}00000000`), readFileSync(empty));
}

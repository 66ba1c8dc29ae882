import type { Redis } from 'ioredis';
import type { Script } from './script.js';

/** What a server says about itself. */
export interface ServerFacts {
  /** Changes with a restart and with a promotion. Where INFO is forbidden, it is only the address. */
  readonly identity: string;
  /** Whether INFO answered, so that every client gets the same `identity`. */
  readonly named: boolean;
  readonly hasReplica: boolean;
}

/** A section of INFO, or `undefined` where the server forbids it, as managed services do. */
async function readInfo(client: Redis, section: string): Promise<string | undefined> {
  try {
    return await client.info(section);
  } catch (error) {
    if (error instanceof Error && /^(NOPERM|ERR)/.test(error.message)) return undefined;
    throw error;
  }
}

function field(info: string, name: string): string | undefined {
  return new RegExp(`^${name}:(\\S+)`, 'm').exec(info)?.[1];
}

/** Both requests are sent before this returns. */
export async function readFacts(client: Redis): Promise<ServerFacts> {
  const address = `${client.stream.remoteAddress}:${client.stream.remotePort}`;
  const [server = '', replication = ''] = await Promise.all([
    readInfo(client, 'server'),
    readInfo(client, 'replication'),
  ]);
  const runId = field(server, 'run_id');
  if (runId === undefined) return { identity: address, named: false, hasReplica: false };
  if (field(replication, 'role') === 'slave') throw new Error('the server is a replica');
  return {
    // A promotion moves the old history's id into master_replid2.
    identity: `${runId.slice(0, 16)}-${field(replication, 'master_replid2')?.slice(0, 16) ?? ''}`,
    named: true,
    hasReplica: /^slave\d+:.*state=online/m.test(replication),
  };
}

/** Whether the server has the script in its cache, which a restart empties. */
export async function knowsScript(client: Redis, { sha }: Script): Promise<boolean> {
  try {
    await client.evalsha(sha, 0);
    return true;
  } catch (error) {
    if (error instanceof Error && error.message.startsWith('NOSCRIPT')) return false;
    throw error;
  }
}

/** The server's eviction policy, if it is one that can drop a lock's key. */
export async function readRiskyEviction(client: Redis): Promise<string | undefined> {
  const memory = (await readInfo(client, 'memory')) ?? '';
  const policy = field(memory, 'maxmemory_policy');
  return policy !== 'noeviction' && field(memory, 'maxmemory') !== '0' ? policy : undefined;
}

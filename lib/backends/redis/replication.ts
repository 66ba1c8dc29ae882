import type { Redis } from 'ioredis';
import type { Link } from './link.js';
import { readFacts, type ServerFacts } from './server-facts.js';

/** How many replicas must have a grant before it counts. It outlives links, since a replica may go away. */
export class ReplicaPolicy {
  /** The identities of the servers that have had a replica. */
  readonly seenOn = new Set<string>();

  constructor(readonly acks: number | 'auto') {}

  acksOn({ identity }: ServerFacts): number {
    if (this.acks !== 'auto') return this.acks;
    return this.seenOn.has(identity) ? 1 : 0;
  }
}

/** WAIT covers only what its own connection wrote, so it follows a write. The HDEL lets that through on a full server. */
const MARK_LUA = "redis.call('HDEL', KEYS[1], '-') return redis.call('HINCRBY', KEYS[1], 'marks', 1)";

/** Long enough for a busy replica in another region to answer. Without one, connecting takes this much longer. */
const LOOK_FOR_REPLICA_MS = 250;

/** Waits for a link's replicas, on a connection of its own, since WAIT blocks one and renewals must go on. */
export class Replication {
  private client: Promise<Redis> | undefined;
  private running: Promise<unknown> = Promise.resolve();
  private next: Promise<boolean> | undefined;

  constructor(private readonly link: Link) {}

  /** Whether a grant counts only after `catchUp`. */
  get needed(): boolean {
    return this.link.settings.replicas.acksOn(this.link.facts) > 0;
  }

  /** Notes whether the server has a replica. Where INFO is forbidden, only WAIT can tell. */
  async look(facts: ServerFacts): Promise<void> {
    const { replicas } = this.link.settings;
    if (replicas.acks !== 'auto' || this.needed) return;
    if (facts.named ? facts.hasReplica : await this.answersWait()) replicas.seenOn.add(facts.identity);
  }

  /** Whether the replicas got, in time, all that the server had done before this call. Callers share a round. */
  catchUp(metaKey: string): Promise<boolean> {
    if (this.next) return this.next;
    const round = this.running.then(() => {
      this.next = undefined;
      return this.markAndWait(metaKey);
    });
    this.running = round;
    return (this.next = round);
  }

  private async markAndWait(metaKey: string): Promise<boolean> {
    const { replicas, silenceMs } = this.link.settings;
    const wanted = replicas.acksOn(this.link.facts);
    try {
      const client = await this.connect();
      const timeoutMs = Math.min(1000, Math.ceil(silenceMs / 2));
      const [, acks] = await Promise.all([client.eval(MARK_LUA, 1, metaKey), client.wait(wanted, timeoutMs)]);
      return acks >= wanted;
    } catch (error) {
      this.link.fail(error);
      return false;
    }
  }

  private async answersWait(): Promise<boolean> {
    const client = await this.connect();
    try {
      const timeoutMs = Math.min(LOOK_FOR_REPLICA_MS, Math.ceil(this.link.settings.silenceMs / 4));
      return (await client.wait(1, timeoutMs)) > 0;
    } catch (error) {
      if (this.link.failure || !(error instanceof Error) || !/^(NOPERM|ERR unknown)/.test(error.message)) throw error;
      throw new Error(
        'NOPERM this Redis user may run neither INFO nor WAIT, so replicas cannot be seen. ' +
          'Allow one of them, or set replicaAcks: 0',
        { cause: error },
      );
    }
  }

  private connect(): Promise<Redis> {
    return (this.client ??= this.open());
  }

  private async open(): Promise<Redis> {
    if (this.link.failure) throw this.link.failure;
    const client = this.link.addClient();
    await client.connect();
    // During a fail-over a new connection may reach the new primary, whose replicas say nothing about our grants.
    const { identity, named } = await readFacts(client);
    if (named && identity !== this.link.facts.identity) throw new Error('the server was replaced or promoted');
    return client;
  }
}

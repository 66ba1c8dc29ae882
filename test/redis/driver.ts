import { redisBackend, redisSimpleBackend } from 'nestjs-distributed-lock/redis';
import type { BackendSpec, BuiltBackend } from '../conformance/backend-spec.js';

export interface DriverOptions {
  /** Makes `address` a list of sentinels, for the primary with this name. */
  sentinel?: string;
  /** Makes `address` a list of a Cluster's nodes. */
  cluster?: boolean;
  simple?: boolean;
  ioredis5?: boolean;
  keyPrefix?: string;
  /** Sends the connections to these addresses elsewhere, such as to proxies. */
  natMap?: Record<string, { host: string; port: number }>;
}

/** Any Redis back end, from an application's own client. `address` is a URL, or `host:port,host:port`. */
export async function build({ address, namespace, options = {} }: BackendSpec): Promise<BuiltBackend> {
  const { sentinel, cluster, simple, ioredis5, keyPrefix, natMap } = options as DriverOptions;
  const ioredis: unknown = await (ioredis5 ? import('ioredis5') : import('ioredis'));
  const { Redis, Cluster } = ioredis as typeof import('ioredis');
  const nodes = address.split(',').map((node) => ({ host: node.split(':')[0]!, port: Number(node.split(':')[1]) }));
  const common = { lazyConnect: true, keyPrefix, natMap };
  const client = cluster
    ? new Cluster(nodes, common)
    : sentinel
      ? new Redis({ ...common, name: sentinel, sentinels: nodes })
      : new Redis(address, common);
  return { backend: (simple ? redisSimpleBackend : redisBackend)(client, { prefix: namespace }) };
}

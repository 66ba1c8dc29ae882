import { zookeeperBackend } from 'nestjs-distributed-lock/zookeeper';
import type { BackendSpec, BuiltBackend } from '../backend-spec.js';

export function build({ address, namespace, options }: BackendSpec): BuiltBackend {
  return { backend: zookeeperBackend(address, { root: `/${namespace}`, ...options }) };
}

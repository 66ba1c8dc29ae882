import { zookeeperSimpleBackend } from 'nestjs-distributed-lock/zookeeper';
import type { BackendSpec, BuiltBackend } from '../conformance/backend-spec.js';

export function build({ address, namespace }: BackendSpec): BuiltBackend {
  return { backend: zookeeperSimpleBackend(address, { root: `/${namespace}` }) };
}

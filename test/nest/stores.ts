import { join } from 'node:path';
import { type BackendSpec, buildBackend } from '../conformance/backend-spec.js';
import type { Store } from '../conformance/store.js';
import { redis } from '../conformance/stores/redis.js';
import { mariadb, postgres, sqlite } from '../conformance/stores/sql.js';
import { zookeeper } from '../conformance/stores/zookeeper.js';
import { uniqueName } from '../support/index.js';

export { redis, sqlite, zookeeper };
export const STORES = [redis, zookeeper, postgres, mariadb, sqlite];

function withDriver(store: Store, name: string, driver: string): Store {
  const changes = { driver: join(__dirname, '..', driver), options: { simple: true } };
  return {
    ...store,
    name,
    async start() {
      const running = await store.start();
      return { ...running, spec: (namespace) => ({ ...running.spec(namespace), ...changes }) };
    },
  };
}

/** The back ends with exclusive locks only, which keep no list of waiters. */
export const SIMPLE_STORES = [
  withDriver(redis, 'simple Redis', 'redis/driver.ts'),
  withDriver(zookeeper, 'simple ZooKeeper', 'zookeeper/simple-driver.ts'),
];

/** A new name space in a store. */
export async function newStore(kind: Store) {
  const running = await kind.start();
  return { spec: running.spec(uniqueName()), [Symbol.asyncDispose]: async () => await running.stop?.() };
}

/** A back end, with the client that an application would own. */
export async function connect(spec: BackendSpec) {
  const built = await buildBackend(spec);
  return { backend: built.backend, [Symbol.asyncDispose]: async () => await built.close?.() };
}

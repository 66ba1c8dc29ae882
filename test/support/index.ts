// Nothing here imports vitest: the demo, the fault runner and the benchmark use it too.
export { Child, type ChildOptions, type Exit, ROOT, startChild } from './child.js';
export { classPath, demand, findProgram, installCommand, lacks, missingPackages } from './needs.js';
export type { Need, SharedName } from './needs.js';
export { ask, freePort, isListening, LOOPBACK } from './ports.js';
export { type Address, addressOf, FaultProxy, startProxy } from './proxy.js';
export { ManagedServer, type ServerSpec, startServer } from './servers/managed.js';
export { startMariaDb } from './servers/mariadb.js';
export { ServerPool, uniqueName } from './servers/pool.js';
export { startPostgres } from './servers/postgres.js';
export { startRedis } from './servers/redis.js';
export { startZooKeeper } from './servers/zookeeper.js';
export { freshDatabase, sharedServer } from './shared.js';
export { until, type UntilOptions } from './until.js';
export { spawnSupervised, type TempDir, tempDir } from './watchdog.js';

// Imports no test runner and no driver, so that any child process can use it, and loads only what it needs.
import { resolve } from 'node:path';
import type { LockBackend } from 'nestjs-distributed-lock';

/** A back end as plain data, which can be sent to a child process. */
export interface BackendSpec {
  /** The name of a file in ./drivers, or the absolute path of another module that exports a `build`. */
  driver: string;
  /** A URL, a ZooKeeper connect string or a SQLite file. */
  address: string;
  /** The prefix or root. */
  namespace: string;
  /** Anything else that the driver needs. */
  options?: Record<string, any>;
}

export interface BuiltBackend {
  backend: LockBackend;
  /** Closes the client that the application would own, if there is one. Call it after closing the service. */
  close?(): void | Promise<void>;
}

export async function buildBackend(spec: BackendSpec): Promise<BuiltBackend> {
  const driver = await import(resolve(__dirname, 'drivers', spec.driver.replace(/(\.ts)?$/, '.ts')));
  return await driver.build(spec);
}

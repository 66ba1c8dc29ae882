import { typeormBackend } from 'nestjs-distributed-lock/typeorm';
import { DataSource, type DataSourceOptions } from 'typeorm';
import type { BackendSpec, BuiltBackend } from '../backend-spec.js';

/** Connects to a `postgres://` or `mysql://` URL, or opens a SQLite file. */
export function openDataSource(address: string, options: object = {}): Promise<DataSource> {
  const type = /^(\w+):\/\//.exec(address)?.[1];
  const target = type ? { type, url: address } : { type: 'better-sqlite3', database: address, enableWAL: true };
  return new DataSource({ ...target, ...options } as DataSourceOptions).initialize();
}

export async function build({ address, namespace, options }: BackendSpec): Promise<BuiltBackend> {
  const dataSource = await openDataSource(address, options);
  return { backend: typeormBackend(dataSource, { prefix: namespace }), close: () => dataSource.destroy() };
}

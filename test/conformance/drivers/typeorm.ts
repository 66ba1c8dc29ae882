import { typeormBackend } from 'nestjs-distributed-lock/typeorm';
import { DataSource, type DataSourceOptions } from 'typeorm';
import type { BackendSpec, BuiltBackend } from '../backend-spec.js';

function dataSourceOf(address: string, options: object = {}): DataSource {
  const type = /^(\w+):\/\//.exec(address)?.[1];
  const target = type ? { type, url: address } : { type: 'better-sqlite3', database: address, enableWAL: true };
  return new DataSource({ ...target, ...options } as DataSourceOptions);
}

/** Connects to a `postgres://` or `mysql://` URL, or opens a SQLite file. */
export function openDataSource(address: string, options?: object): Promise<DataSource> {
  return dataSourceOf(address, options).initialize();
}

/** The back end has a connection of its own, so the application's pool stays closed. */
export function build({ address, namespace, options }: BackendSpec): BuiltBackend {
  return { backend: typeormBackend(dataSourceOf(address, options), { prefix: namespace }) };
}

import 'reflect-metadata';
import { type INestApplication, type LoggerService, Module, type ModuleMetadata } from '@nestjs/common';
import { type AbstractHttpAdapter, NestFactory } from '@nestjs/core';
import { DistributedLockModule, type DistributedLockOptions, LockService } from 'nestjs-distributed-lock';
import { memoryBackend } from 'nestjs-distributed-lock/testing';
import { LOOPBACK } from '../support/index.js';

/** Keeps what Nest's logger was told. */
export class RecordingLogger implements LoggerService {
  readonly lines: { level: string; message: string; context: unknown }[] = [];
  log = this.recorder('log');
  warn = this.recorder('warn');
  error = this.recorder('error');

  of(context: string) {
    return this.lines.filter((line) => line.context === context);
  }

  private recorder(level: string) {
    return (message: unknown, ...rest: unknown[]) =>
      void this.lines.push({ level, message: String(message), context: rest.at(-1) });
  }
}

export function moduleOf(metadata: ModuleMetadata) {
  @Module(metadata)
  class AppModule {}
  return AppModule;
}

export function withLocks(metadata: ModuleMetadata, options: DistributedLockOptions = {}): ModuleMetadata {
  const locks = DistributedLockModule.forRoot(options.backends ? options : { backend: memoryBackend(), ...options });
  return { ...metadata, imports: [locks, ...(metadata.imports ?? [])] };
}

/** Boots an application without a server. */
export async function bootBare(metadata: ModuleMetadata) {
  const logger = new RecordingLogger();
  const app = await NestFactory.createApplicationContext(moduleOf(metadata), { logger, abortOnError: false });
  return { app, logger, get: app.get.bind(app), [Symbol.asyncDispose]: () => app.close() };
}

/** The same with the lock module, on the memory back end unless the options name another. */
export async function boot(metadata: ModuleMetadata, options?: DistributedLockOptions) {
  const booted = await bootBare(withLocks(metadata, options));
  return { ...booted, locks: booted.get(LockService) };
}

export interface ServeOptions {
  adapter?: AbstractHttpAdapter;
  prepare?: (app: INestApplication) => unknown;
}

/** Serves an application over HTTP on a free loopback port. */
export async function serve(metadata: ModuleMetadata, { adapter, prepare }: ServeOptions = {}) {
  const logger = new RecordingLogger();
  const options = { logger, abortOnError: false, forceCloseConnections: true };
  const root = moduleOf(metadata);
  const app = await (adapter ? NestFactory.create(root, adapter, options) : NestFactory.create(root, options));
  await prepare?.(app);
  await app.listen(0, LOOPBACK);
  const url = await app.getUrl();
  return {
    app,
    url,
    logger,
    locks: app.get(LockService),
    post: (path: string, body: unknown = {}) =>
      fetch(url + path, {
        method: 'POST',
        headers: { 'content-type': 'application/json' },
        body: JSON.stringify(body),
      }),
    [Symbol.asyncDispose]: () => app.close(),
  };
}

/** Counts how many sections run at once. */
export class Overlap {
  now = 0;
  most = 0;
  runs = 0;

  async during(work: () => Promise<unknown>) {
    this.most = Math.max(this.most, ++this.now);
    await work();
    this.now--;
    this.runs++;
  }
}

export function times<T>(count: number, call: (index: number) => Promise<T>): Promise<T[]> {
  return Promise.all(Array.from({ length: count }, (_, index) => call(index)));
}

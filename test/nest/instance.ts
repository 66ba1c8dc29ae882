// An application in a process of its own, which a test steers with messages.
import 'reflect-metadata';
import { once } from 'node:events';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { DistributedLockModule, LeaderService, Locked } from 'nestjs-distributed-lock';
import { type BackendSpec, buildBackend } from '../conformance/backend-spec.js';

export interface InstanceSettings {
  store: BackendSpec;
  lease: number;
}

export type Command = 'stand' | 'work' | 'finish' | 'close';

export interface Report {
  type: 'ready' | 'leading' | 'deposed' | 'working' | 'worked' | 'destroying';
  /** `process.hrtime`, which all processes of a machine share. */
  atNs: bigint;
  token?: bigint;
}

function report(type: Report['type'], token?: bigint) {
  process.send!({ type, token, atNs: process.hrtime.bigint() } satisfies Report);
}

function command(wanted: Command) {
  return new Promise<void>((resolve) => process.on('message', (message) => message === wanted && resolve()));
}

class Job {
  @Locked('job') async work() {
    const finish = command('finish');
    report('working');
    await finish;
    await this.record();
    report('worked');
  }
  @Locked('journal') async record() {}

  onModuleDestroy() {
    report('destroying');
  }
}

async function main() {
  const { store, ...options } = JSON.parse(process.argv[2]!) as InstanceSettings;
  const { backend } = await buildBackend(store);
  @Module({ imports: [DistributedLockModule.forRoot({ backend, ...options })], providers: [Job] })
  class AppModule {}
  const app = await NestFactory.createApplicationContext(AppModule, { logger: ['warn', 'error'] });
  app.enableShutdownHooks();

  void command('work').then(() => app.get(Job).work());
  void command('stand').then(() =>
    app.get(LeaderService).elect('chief', async (lock) => {
      report('leading', lock.token);
      await once(lock.signal, 'abort');
      report('deposed');
    }),
  );
  // From here on, only what the library left open could keep the process alive.
  void command('close').then(async () => {
    await app.close();
    process.disconnect();
  });
  report('ready');
}

void main();

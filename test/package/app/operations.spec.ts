import { expect, it } from '@jest/globals';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { TerminusModule } from '@nestjs/terminus';
import { DistributedLockModule, LockService } from 'nestjs-distributed-lock';
import { LockTelemetryModule } from 'nestjs-distributed-lock/opentelemetry';
import { LockHealthIndicator } from 'nestjs-distributed-lock/terminus';
import { memoryBackend } from 'nestjs-distributed-lock/testing';

@Module({
  imports: [DistributedLockModule.forRoot({ backend: memoryBackend() }), LockTelemetryModule, TerminusModule],
  providers: [LockHealthIndicator],
})
class AppModule {}

it('locks with telemetry on, and reports its health', async () => {
  const app = await NestFactory.createApplicationContext(AppModule, { logger: ['error'], abortOnError: false });
  try {
    expect(await app.get(LockService).withLock('job', () => 'done')).toBe('done');
    expect(await app.get(LockHealthIndicator).pingCheck('locks')).toMatchObject({ locks: { status: 'up' } });
  } finally {
    await app.close();
  }
});

import { afterEach, beforeEach, expect, it, jest } from '@jest/globals';
import { Locked, LockService, LockTimeoutError } from 'nestjs-distributed-lock';
import { memoryBackend } from 'nestjs-distributed-lock/testing';

class Reports {
  @Locked('report', { wait: '5m' })
  async write(takesMs: number) {
    await new Promise((resolve) => setTimeout(resolve, takesMs));
    return 'written';
  }
}

const MINUTE_MS = 60_000;
let locks: LockService;
let reports: Reports;

beforeEach(() => {
  jest.useFakeTimers();
  locks = new LockService({ backend: memoryBackend() });
  reports = locks.attach(new Reports());
});

afterEach(async () => {
  await locks.close();
  jest.useRealTimers();
});

it('keeps a lock for many leases of fake time, and then passes it on', async () => {
  const written: string[] = [];
  void reports.write(2 * MINUTE_MS).then(() => written.push('slow'));
  void reports.write(1).then(() => written.push('quick'));

  await jest.advanceTimersByTimeAsync(MINUTE_MS);
  expect(written).toEqual([]);
  await jest.advanceTimersByTimeAsync(2 * MINUTE_MS);
  expect(written).toEqual(['slow', 'quick']);
});

it('ends a wait in fake time', async () => {
  const holder = reports.write(6 * MINUTE_MS);
  const waiter = reports.write(1).catch((error: unknown) => error);

  await jest.advanceTimersByTimeAsync(7 * MINUTE_MS);

  expect(await waiter).toBeInstanceOf(LockTimeoutError);
  expect(await holder).toBe('written');
});

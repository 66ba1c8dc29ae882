import { memoryBackend } from 'nestjs-distributed-lock/testing';
import { fencedTransaction } from 'nestjs-distributed-lock/typeorm';
import { expect, it } from 'vitest';
import { lacks } from '../support/index.js';
import { balanceOf, failureOf, startScene } from './scene.js';

it.skipIf(lacks('postgres'))('gives no later caller the connection that was ended under a frozen holder', async () => {
  await using scene = await startScene('postgres');
  const bank = await scene.openBank({ poolSize: 1 });
  const locks = scene.start(bank, { backend: memoryBackend() });

  const failure = await failureOf(
    locks.withLock('a', () =>
      fencedTransaction(bank, async (tx) => {
        await tx.query('SET LOCAL idle_in_transaction_session_timeout = 50');
        // The server's last message is still unread when the ROLLBACK is sent.
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 400);
        throw new Error('undo');
      }),
    ),
  );

  expect(failure).toMatchObject({ message: 'undo' });
  expect(await balanceOf(bank)).toBe(0);
});

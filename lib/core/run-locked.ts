import { LockUsageError, quote } from '../common/errors.js';
import { Taking } from './acquiring/take.js';
import type { Call, Keys } from './application/call.js';
import { holdForStream } from './holding/result-stream.js';
import { isLazy } from './lazy.js';
import type { Lock } from './types/lock.js';

function lazyWorkError(key: string): LockUsageError {
  return new LockUsageError(
    `The work under the lock ${quote(key)} gave an Observable or a generator, which would run after the release. ` +
      'Finish it inside, as with lastValueFrom(), or wrap it in an object if it needs no lock.',
    { key },
  );
}

/** Takes the keys, runs `fn` as their holder, and releases them. Gives `undefined` if an optional call finds one busy. */
export async function runLocked<T>(call: Call, keys: Keys, fn: (lock: Lock) => T): Promise<Awaited<T> | undefined> {
  const taking = new Taking(call, keys);
  try {
    do await taking.wait();
    while (!taking.isDone());
  } catch (error) {
    taking.fail(error);
    throw error;
  }
  const { lock, scope } = taking;
  if (!lock) return undefined;
  let result: Awaited<T>;
  lock.countUsers(1);
  try {
    lock.assertHeld();
    result = await lock.runBody(scope, fn);
    if (isLazy(result)) throw lazyWorkError(lock.key);
    const streaming = holdForStream(result, lock, call.connection.runtime.clock);
    if (streaming) return streaming as Awaited<T>;
  } catch (error) {
    lock.countUsers(-1);
    await lock.release();
    throw lock.lossOr(error);
  }
  lock.countUsers(-1);
  await lock.release();
  if (lock.loss) throw lock.loss;
  return result;
}

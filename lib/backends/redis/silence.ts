import type { Redis } from 'ioredis';

const LOOKS_PER_SILENCE = 4;

/**
 * Calls `onSilence` when one of `clients` has owed an answer for `silenceMs` and read nothing. Stop it with
 * `clearInterval`.
 *
 * It counts looks and not time, and sockets are read between two looks. ioredis's `socketTimeout` would blame the server
 * whenever this process has stalled, and costs a timer for each request.
 */
export function watchForSilence(clients: readonly Redis[], silenceMs: number, onSilence: () => void): NodeJS.Timeout {
  const seen = new Map<Redis, { bytesRead: number; looks: number }>();
  return setInterval(() => {
    for (const client of clients) {
      const before = seen.get(client);
      if (client.commandQueue.length === 0) {
        seen.delete(client);
      } else if (before?.bytesRead !== client.stream.bytesRead) {
        seen.set(client, { bytesRead: client.stream.bytesRead, looks: 0 });
      } else if (++before.looks >= LOOKS_PER_SILENCE) {
        return onSilence();
      }
    }
  }, silenceMs / LOOKS_PER_SILENCE).unref();
}

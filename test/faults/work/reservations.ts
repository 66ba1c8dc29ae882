// Tickets go from one process to the others through a file.
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { RecipeLocker } from '../../../lib/recipes/recipe-locker.js';
import { monoMs } from '../history.js';
import { chance, isWorking, job, journal, leases, random, someWait } from './process.js';
import { use } from './use.js';

/** The store's clock counts in whole milliseconds. */
const ROUNDING_MS = 2;

const fileOf = (key: string) => join(job.historyDir, `ticket-${key}`);

async function reserve(locks: RecipeLocker, key: string): Promise<void> {
  // Some end before the next round, some during it, and some only if they are released.
  const lastsMs = leases(isWorking() ? random.pick([0.1, 0.5, 2, 3]) : 3);
  await use({ recipe: 'reservation', key, lastsMs }, async (call) => {
    let askedAt = monoMs();
    const seat = await locks.reserve(key, lastsMs, { wait: isWorking() ? random.pick([0, 0, leases(0.25)]) : 0 });
    if (!seat) return;
    journal.record({ type: 'worked', call, value: String(seat.token) });
    writeFileSync(fileOf(call), JSON.stringify({ of: call, ticket: seat.ticket }));
    renameSync(fileOf(call), fileOf(key));
    if (chance(0.3)) {
      await sleep(leases(0.05));
      askedAt = monoMs();
      await seat.extend(lastsMs);
    }
    return String(askedAt + lastsMs - ROUNDING_MS);
  });
}

/** Resumes the latest ticket if it is another process's, whether or not its reservation has ended. */
async function resume(locks: RecipeLocker, key: string): Promise<void> {
  if (!existsSync(fileOf(key))) return;
  const { of, ticket } = JSON.parse(readFileSync(fileOf(key), 'utf8'));
  if (of.startsWith(`${job.name}.`)) return;
  await use({ recipe: 'reservation resume', key, of }, async (call) => {
    const seat = await locks.resume(ticket, { wait: someWait() });
    if (seat && chance(0.2)) {
      journal.record({ type: 'worked', call });
      await seat.release();
    }
    return seat && String(seat.token);
  });
}

export async function reserveAndResume(locks: RecipeLocker, key: string): Promise<void> {
  await resume(locks, key);
  await reserve(locks, key);
  for (const endAt = monoMs() + leases(1); !existsSync(fileOf(key)) && monoMs() < endAt;) await sleep(50);
  await resume(locks, key);
}

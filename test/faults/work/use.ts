import type { EntryOf } from '../history.js';
import { failureOf, job, journal, nextCall } from './process.js';

type Start = Omit<EntryOf<'began'>, 'type' | 'at' | 'call' | 'worker'>;

/** Records one call of a recipe, and what came of it. */
export async function use(start: Start, run: (call: string) => Promise<string | void>): Promise<void> {
  const call = nextCall();
  journal.record({ type: 'began', call, worker: job.name, ...start });
  try {
    journal.record({ type: 'returned', call, value: (await run(call)) ?? undefined });
  } catch (error) {
    journal.record({ type: 'returned', call, ...failureOf(error) });
  }
}

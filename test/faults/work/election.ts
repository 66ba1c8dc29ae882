import { setTimeout as sleep } from 'node:timers/promises';
import type { Leadership, Lock } from 'nestjs-distributed-lock';
import { monoMs } from '../history.js';
import { ask, believes, type Hold, whileHolding } from './holder.js';
import { isWorking, journal, leases, pause, random } from './process.js';

export interface Candidate {
  elect(name: string, lead: (lock: Lock) => Promise<void>): Leadership;
}

const KEY = 'leader';

/** Terms are long, so that most faults meet a leader. */
async function lead(hold: Hold): Promise<void> {
  const endAt = monoMs() + leases(random.between(0.3, 1.5));
  while (isWorking() && monoMs() < endAt && believes(hold) && !hold.lock.signal.aborted) await pause(leases(0.05));
}

/** One candidacy, which lasts until what `stay` gives resolves. Each term is recorded as a call. */
async function stand(locks: Candidate, stay: (elected: Promise<void>) => Promise<unknown>): Promise<void> {
  const askForTerm = () => ask({ keys: [KEY], mode: 'exclusive', kind: 'terms as leader' });
  let call = askForTerm();
  let onTerm!: () => void;
  const elected = new Promise<void>((resolve) => (onTerm = resolve));
  const leadership = locks.elect(KEY, async (lock) => {
    try {
      onTerm();
      await whileHolding({ call, lock }, lead);
    } finally {
      journal.record({ type: 'ended', call });
      call = askForTerm();
    }
  });
  await stay(elected);
  await leadership.close();
  journal.record({ type: 'ended', call });
}

/** Joins and leaves the election, and has one more term after it was told to rest. */
export async function standForElection(locks: Candidate): Promise<void> {
  while (isWorking()) {
    await stand(locks, () => pause(leases(random.between(1, 2.5))));
    await pause(leases(random.between(1, 3)));
  }
  await stand(locks, (elected) => Promise.race([elected, sleep(leases(3), undefined, { ref: false })]));
}

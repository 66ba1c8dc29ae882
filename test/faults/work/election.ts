import { setTimeout as sleep } from 'node:timers/promises';
import type { Leadership, Lock } from 'nestjs-distributed-lock';
import { monoMs } from '../history.js';
import { ask, believes, type Hold, whileHolding } from './holder.js';
import { isWorking, journal, leases, pause, random, toldToRest } from './process.js';

export interface Candidate {
  elect(name: string, lead: (lock: Lock) => Promise<void>): Leadership;
}

const KEY = 'leader';

/** Terms are long, so that most faults meet a leader. */
async function lead(hold: Hold): Promise<void> {
  const endAt = monoMs() + leases(random.between(0.3, 1.5));
  while (isWorking() && monoMs() < endAt && believes(hold)) await pause(leases(0.05));
}

/** Stands for election until it has had one more term after it was told to rest. Each term is recorded as a call. */
export async function standForElection(locks: Candidate): Promise<void> {
  const askForTerm = () => ask({ keys: [KEY], mode: 'exclusive', kind: 'terms as leader' });
  let call = askForTerm();
  let hadLastTerm!: () => void;
  const lastTerm = new Promise<void>((resolve) => (hadLastTerm = resolve));
  const leadership = locks.elect(KEY, async (lock) => {
    try {
      if (!isWorking()) hadLastTerm();
      await whileHolding({ call, lock }, lead);
    } finally {
      journal.record({ type: 'ended', call });
      call = askForTerm();
    }
  });
  await toldToRest;
  await Promise.race([lastTerm, sleep(leases(3), undefined, { ref: false })]);
  await leadership.close();
  journal.record({ type: 'ended', call });
}

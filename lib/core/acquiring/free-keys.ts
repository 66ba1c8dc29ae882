import type { Call } from '../application/call.js';
import type { ReentryFrame } from '../holding/reentry-frame.js';
import { queueInStore } from './key-state.js';
import { Waiter } from './waiter.js';

/** Up to this many keys are taken one by one. A transfer's two are often busy, and a try cannot share a claim. */
const FEW_KEYS = 4;
const LONGEST_RUN = 512;
const RUN_AFTER_MISS = 2;

/**
 * Saves a call with many keys a round trip for each. After each key that it has waited for, it tries a run of the next
 * ones at once. It keeps only those before the first busy one, so it never waits for a key while it holds a later one.
 */
export class FreeKeys {
  private readonly tryCall: Call;
  /** It shrinks after a miss and then doubles, so that the wasted tries stay in proportion to the number of keys. */
  private runLength = LONGEST_RUN;

  private constructor(private readonly waiter: Waiter) {
    const { call } = waiter;
    this.tryCall = { ...call, optional: true, limits: { ...call.limits, waitMs: 0 } };
  }

  /** Nothing for a call that is itself a try: two of those could each make the other find a key busy. */
  static for(waiter: Waiter, keyCount: number): FreeKeys | undefined {
    return keyCount > FEW_KEYS && waiter.call.limits.waitMs > 0 ? new FreeKeys(waiter) : undefined;
  }

  /** Adds to `frames` the next of `keys` that are free. A key that the call may re-enter ends the run. */
  async take(keys: readonly string[], frames: ReentryFrame[], mayReenter: (key: string) => boolean): Promise<void> {
    const { waiter, tryCall } = this;
    const run = keys.slice(frames.length, frames.length + this.runLength);
    const tries: Waiter[] = [];
    try {
      for (const key of run) {
        if (!waiter.waiting || mayReenter(key)) break;
        const attempt = new Waiter(tryCall, key, waiter.fromHolder, waiter.askedAtMonoMs);
        tries.push(attempt);
        attempt.queueWith(queueInStore);
      }
      this.runLength = Math.min(2 * this.runLength, LONGEST_RUN);
      for (const attempt of tries) {
        await this.answerTo(attempt);
        const frame = attempt.takeFrame();
        // Whatever the reason, the call now waits for this key in the usual way, which reports a lasting one.
        if (!frame) return void (this.runLength = RUN_AFTER_MISS);
        frames.push(frame);
      }
    } finally {
      waiter.batch = undefined;
      for (const attempt of tries) attempt.close();
    }
  }

  private async answerTo(attempt: Waiter): Promise<void> {
    const { waiter } = this;
    while (attempt.waiting && waiter.waiting) {
      // The call's deadline goes by these to tell a silent store from a busy key.
      waiter.key = attempt.key;
      waiter.batch = attempt.batch;
      await Promise.race([attempt.nextChange(), waiter.nextChange()]);
    }
  }
}

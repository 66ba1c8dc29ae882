import { select, type Select } from './script.js';

/**
 * PostgreSQL's statistics count only live rows, so it would read a whole table of old versions. A statement that has no
 * index then looks costly, and would be compiled.
 */
export const PREFER_INDEXES = 'SET LOCAL enable_seqscan = off; SET LOCAL jit = off';

const DRAWS_PER_LOOK = 16;

/** A page takes about 200 versions of a counter, so one whose old versions are kept moves within this many looks. */
const LOOKS_TO_BE_CALM = 24;

/** A backup may have begun since an older look, and other processes may have left many versions behind it. */
const LOOK_LASTS_MS = 1000;

/**
 * Tells whether PostgreSQL may be keeping the old versions of the counters, as it does while a backup holds a snapshot.
 * The statements that pass over them are slower to plan, so a busy process uses plain ones otherwise. A counter stays
 * on its page for as long as its old versions are removed. Both kinds of statement are right at all times.
 */
export class CounterPages {
  private readonly pageOfSlot = new Map<number, number>();
  private calmLooks = 0;
  private drawsSinceLook = 0;
  private lookedAtMonoMs = -Infinity;
  private asked: { readonly slot: number; readonly place: Select } | undefined;

  mayKeepOldVersions(nowMonoMs: number): boolean {
    this.readAnswer();
    return this.calmLooks < LOOKS_TO_BE_CALM || nowMonoMs - this.lookedAtMonoMs > LOOK_LASTS_MS;
  }

  /** Notes a draw from `slot`. Now and then it gives a look to send along, whose answer counts from the next request on. */
  noteDraw(selectPlace: string, slot: number, nowMonoMs: number): Select | undefined {
    if (++this.drawsSinceLook < DRAWS_PER_LOOK) return undefined;
    this.drawsSinceLook = 0;
    this.lookedAtMonoMs = nowMonoMs;
    this.asked = { slot, place: select(selectPlace) };
    return this.asked.place;
  }

  private readAnswer(): void {
    if (!this.asked) return;
    const { slot, place } = this.asked;
    this.asked = undefined;
    // Such as "(12,7)". A request that failed gives NaN, which counts as a move.
    const page = parseInt(String(place.rows[0]?.ctid).slice(1));
    const earlier = this.pageOfSlot.get(slot);
    this.pageOfSlot.set(slot, page);
    if (earlier !== undefined) this.calmLooks = page === earlier ? this.calmLooks + 1 : 0;
  }
}

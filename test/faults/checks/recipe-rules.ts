// The promise of each recipe, for the calls on one key. The simulation is judged by these rules too.
import type { RecipeFact, RecipeName } from '../history.js';

export const PARTIES = 3;
export const LATCH_COUNT = 3;
export const RATE = { limit: 3, per: 2000 };

type Timed<Type> = Extract<RecipeFact, { type: Type }> & { at: number };

/** All that the history says about one call of a recipe. */
export interface Use extends Timed<'began'> {
  worked?: Timed<'worked'>;
  returned?: Timed<'returned'>;
}

/** Whether the store kept its data between two times. The recipes promise nothing across a loss of it. */
export type Kept = (from: number, to: number) => boolean;

type Breach = [at: number, text: string];
type Rule = (uses: Use[], kept: Kept) => Generator<Breach>;

export const succeeded = ({ returned }: Use) => returned !== undefined && returned.code === undefined;
export const endOf = ({ returned }: Use) => returned?.at ?? Infinity;
const lastSeen = ({ at, worked, returned }: Use) => returned?.at ?? worked?.at ?? at;
const byStart = (uses: Use[]) => uses.filter(({ worked }) => worked).sort((a, b) => a.worked!.at - b.worked!.at);
const only = (uses: Use[], name: RecipeName) => uses.filter(({ recipe }) => recipe === name);

/** All callers get one result, which is that of a run, and no work starts once somebody has it. */
const once: Rule = function* (uses, kept) {
  for (const first of uses.filter(succeeded)) {
    if (!uses.some(({ call, worked }) => worked && call === first.returned!.value)) {
      return yield [endOf(first), `${first.call} got a result that no run gave`];
    }
    for (const other of uses) {
      if (!kept(Math.min(first.at, other.at), Math.max(endOf(first), lastSeen(other)))) continue;
      if (succeeded(other) && other.returned!.value !== first.returned!.value) {
        return yield [endOf(other), `${first.call} and ${other.call} got different results`];
      }
      if (other.worked && (other.worked.before ?? other.worked.at) > endOf(first)) {
        return yield [other.worked.at, `${other.call} ran the work after ${first.call} had the result`];
      }
    }
  }
};

const tick: Rule = function* (uses, kept) {
  const runs = byStart(uses);
  for (const [index, run] of runs.entries()) {
    const before = runs[index - 1];
    if (before && kept(Math.min(before.at, run.at), run.worked!.at)) {
      yield [run.worked!.at, `${before.call} and ${run.call} both ran ${run.key}`];
    }
  }
};

/** Without the store's own time, a grant lies between the call and its work, on a clock that counts whole milliseconds. */
const rateLimit: Rule = function* (uses, kept) {
  const grants = byStart(uses)
    .map((use) => {
      const { at, value } = use.worked!;
      return { use, earliest: Number(value ?? use.at), latest: Number(value ?? at + 1) };
    })
    .sort((a, b) => a.earliest - b.earliest);
  for (const [index, first] of grants.entries()) {
    const window: Use[] = [];
    for (let next = index; (grants[next]?.earliest ?? Infinity) < first.earliest + RATE.per; next++) {
      const { use, latest } = grants[next]!;
      if (latest < first.earliest + RATE.per && window.length <= RATE.limit) window.push(use);
    }
    const [from, to] = [Math.min(...window.map(({ at }) => at)), Math.max(...window.map(({ worked }) => worked!.at))];
    if (window.length <= RATE.limit || !kept(from, to)) continue;
    yield [to, `${window.map(({ call }) => call).join(', ')} were granted within ${RATE.per} ms`];
  }
};

const releasesOf = (uses: Use[], { call }: Use) => byStart(uses.filter(({ of }) => of === call));
const tokenOf = ({ worked }: Use) => BigInt(worked!.value!);

/** Until when a reservation certainly stood: as its result says, unless another process began to release it sooner. */
function stoodUntil(uses: Use[], reserved: Use): number {
  return Math.min(Number(reserved.returned?.value ?? -Infinity), releasesOf(uses, reserved)[0]?.worked!.at ?? Infinity);
}

/** From when it certainly no longer stood. */
function endedBy(uses: Use[], reserved: Use): number {
  const expiry = succeeded(reserved) ? endOf(reserved) + (reserved.lastsMs ?? Infinity) : Infinity;
  const successors = byStart(only(uses, 'reservation')).filter(({ at }) => at > reserved.worked!.at);
  const releases = releasesOf(uses, reserved).filter(succeeded);
  return Math.min(expiry, successors[0]?.worked!.at ?? Infinity, ...releases.map(endOf));
}

/** A ticket resumes its own reservation, for as long as that stands and no longer. */
const resume: Rule = function* (uses, kept) {
  for (const use of only(uses, 'resume').filter(succeeded)) {
    const reserved = uses.find(({ call }) => call === use.of)!;
    const { at, value } = use.returned!;
    if (value !== undefined && BigInt(value) !== tokenOf(reserved)) {
      yield [at, `${use.call} resumed ${reserved.call} with another token`];
    }
    if (!kept(reserved.at, at)) continue;
    if (value === undefined && at < stoodUntil(uses, reserved)) {
      yield [at, `${use.call} could not resume ${reserved.call}, which still stood`];
    }
    if (value !== undefined && use.at > endedBy(uses, reserved)) {
      yield [at, `${use.call} resumed ${reserved.call}, which had ended`];
    }
  }
};

/** A key has one reservation at a time, and their tokens rise. */
const reservation: Rule = function* (uses, kept) {
  const held = byStart(only(uses, 'reservation'));
  for (const earlier of held) {
    const until = stoodUntil(uses, earlier);
    for (const later of held) {
      if (earlier === later) continue;
      const { at } = later.worked!;
      const isAfter = later.at > earlier.worked!.at;
      if (isAfter && tokenOf(later) <= tokenOf(earlier)) {
        yield [at, `${later.call} got no higher token than ${earlier.call}`];
      }
      const overlaps = tokenOf(later) >= tokenOf(earlier) && at < until;
      if (overlaps && kept(Math.min(earlier.at, later.at), Math.max(endOf(earlier), at))) {
        yield [at, `${later.call} reserved what ${earlier.call} still had`];
      }
    }
  }
  yield* resume(uses, kept);
};

/** It opens when enough ids have counted, and no sooner. */
const latch: Rule = function* (uses, kept) {
  const counts = only(uses, 'latch count');
  const ids = (matches: (count: Use) => boolean) =>
    new Set(counts.filter(matches).map(({ id, worker }) => id ?? worker)).size;
  const startedAt = Math.min(...uses.map(({ at }) => at));
  for (const wait of only(uses, 'latch wait')) {
    if (succeeded(wait) && ids(({ at }) => at < endOf(wait)) < LATCH_COUNT) {
      yield [endOf(wait), `${wait.call} passed a latch that too few had counted`];
    }
    const wasOpen = ids((count) => succeeded(count) && endOf(count) < wait.at) >= LATCH_COUNT;
    if (wait.returned?.code === 'LOCK_TIMEOUT' && wasOpen && kept(startedAt, endOf(wait))) {
      yield [endOf(wait), `${wait.call} timed out at an open latch`];
    }
  }
};

/** Parties pass in full groups. One that died or could not reach the store may have been in a group. */
const barrier: Rule = function* (uses, kept) {
  const passed = uses.filter(succeeded);
  const unknown = uses.filter((use) => !succeeded(use) && use.returned?.code !== 'LOCK_TIMEOUT');
  const [startedAt, endedAt] = [Math.min(...uses.map(({ at }) => at)), Math.max(...uses.map(lastSeen))];
  const missing = (PARTIES - (passed.length % PARTIES)) % PARTIES;
  if (missing > unknown.length && kept(startedAt, endedAt)) {
    yield [endedAt, `${passed.length} of ${uses.map(({ call }) => call).join(', ')} passed a barrier for ${PARTIES}`];
  }
  for (const use of passed) {
    if (uses.filter(({ at }) => at < endOf(use)).length < PARTIES) yield [endOf(use), `${use.call} passed too soon`];
  }
};

const RULES = { once, tick, 'rate-limit': rateLimit, reservation, latch, barrier };

export type RuleName = keyof typeof RULES;

function ruleFor({ recipe }: Use): RuleName {
  return recipe === 'resume' ? 'reservation' : recipe === 'latch count' || recipe === 'latch wait' ? 'latch' : recipe;
}

export function usesOf(history: readonly { type: string }[]): Use[] {
  const uses = new Map<string, Use>();
  for (const entry of history as readonly (RecipeFact & { at: number })[]) {
    if (entry.type === 'began') uses.set(entry.call, { ...entry });
    else if (entry.type === 'worked') uses.get(entry.call)!.worked = entry;
    else if (entry.type === 'returned') uses.get(entry.call)!.returned = entry;
  }
  return [...uses.values()];
}

/** Judges each key by the rule of its recipe. */
export function* breachesOf(
  uses: readonly Use[],
  kept: Kept,
): Generator<{ check: RuleName; at: number; text: string }> {
  const byKey = new Map<string, Use[]>();
  for (const use of uses) byKey.set(use.key, [...(byKey.get(use.key) ?? []), use]);
  for (const ofKey of byKey.values()) {
    const check = ruleFor(ofKey[0]!);
    for (const [at, text] of RULES[check](ofKey, kept)) yield { check, at, text };
  }
}

// The promises that need no time from the store's clock. The simulation is judged by these rules too.
import { byStart, endOf, lastSeen, only, type Rule, succeeded, type Use } from './uses.js';

export const PARTIES = 3;
export const LATCH_COUNT = 3;

/** All callers get one result, which is that of a run, and no work starts once somebody has it. */
export const once: Rule = function* (uses, { kept }) {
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

export const tick: Rule = function* (uses, { kept }) {
  const runs = byStart(uses);
  for (const [index, run] of runs.entries()) {
    const before = runs[index - 1];
    if (before && kept(Math.min(before.at, run.at), run.worked!.at)) {
      yield [run.worked!.at, `${before.call} and ${run.call} both ran ${run.key}`];
    }
  }
};

/** It opens when enough ids have counted, and no sooner. */
export const latch: Rule = function* (uses, { kept }) {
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
export const barrier: Rule = function* (uses, { kept }) {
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

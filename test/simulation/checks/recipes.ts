import { entriesOf, LATCH_COUNT, PARTIES } from '../history.js';
import type { Entry, Finding, Setup } from '../history.js';
import { faultsIn, tripsIn } from './faults.js';
import { interval, leaderTick, tick } from './jobs.js';
import { rateLimit } from './rate-limit.js';
import { reservation } from './reservation.js';
import { type Conditions, endOf, type Rule, succeeded, type Use } from './uses.js';

const EXPECTED_CODES = ['LOCK_TIMEOUT', 'LOCK_RATE_LIMIT', 'LOCK_BACKEND', 'LOCK_LOST'];

/** All callers get one result, and no work starts once somebody has it. */
const once: Rule = function* (uses, { kept }) {
  for (const first of uses.filter(succeeded)) {
    for (const other of uses) {
      if (!kept(Math.min(first.at, other.at), Math.max(endOf(first), endOf(other)))) continue;
      if (succeeded(other) && other.returned!.value !== first.returned!.value) {
        return yield [endOf(other), `${first.call} and ${other.call} got different results`];
      }
      if (other.worked && other.worked.at > endOf(first)) {
        return yield [other.worked.at, `${other.call} ran the work after ${first.call} had the result`];
      }
    }
  }
};

/** It opens when enough ids have counted, and no sooner. Each process is one id. */
const latch: Rule = function* (uses, { kept }) {
  const counts = uses.filter(({ recipe }) => recipe === 'latch count');
  const ids = (matches: (count: Use) => boolean) => new Set(counts.filter(matches).map(({ worker }) => worker)).size;
  for (const wait of uses.filter(({ recipe }) => recipe === 'latch wait')) {
    if (succeeded(wait) && ids(({ at }) => at < endOf(wait)) < LATCH_COUNT) {
      yield [endOf(wait), `${wait.call} passed a latch that too few had counted`];
    }
    const wasOpen = ids((count) => succeeded(count) && endOf(count) < wait.at) >= LATCH_COUNT;
    if (wait.returned?.code === 'LOCK_TIMEOUT' && wasOpen && kept(uses[0]!.at, endOf(wait))) {
      yield [endOf(wait), `${wait.call} timed out at an open latch`];
    }
  }
};

/** Parties pass in full groups. One that died or could not reach the store may have been in a group. */
const barrier: Rule = function* (uses, { kept }) {
  const passed = uses.filter(succeeded);
  const unknown = uses.filter((use) => !succeeded(use) && use.returned?.code !== 'LOCK_TIMEOUT');
  const endedAt = Math.max(...uses.map((use) => use.returned?.at ?? use.at));
  const missing = (PARTIES - (passed.length % PARTIES)) % PARTIES;
  if (missing > unknown.length && kept(uses[0]!.at, endedAt)) {
    yield [endedAt, `${passed.length} of ${uses.map(({ call }) => call).join(', ')} passed a barrier for ${PARTIES}`];
  }
  for (const use of passed) {
    if (uses.filter(({ at }) => at < endOf(use)).length < PARTIES) yield [endOf(use), `${use.call} passed too soon`];
  }
};

const RULES: Record<string, Rule> = {
  once,
  tick,
  interval,
  'leader-tick': leaderTick,
  'rate-limit': rateLimit,
  reservation,
  latch,
  barrier,
};

/** Each recipe keeps its promise for each key, and blames the store only near a fault. */
export function* checkRecipes(history: readonly Entry[], setup: Setup): Generator<Finding> {
  const uses = new Map<string, Use>(entriesOf(history, 'began').map((entry) => [entry.call, { ...entry }]));
  for (const entry of entriesOf(history, 'worked')) uses.get(entry.call)!.worked = entry;
  for (const entry of entriesOf(history, 'returned')) uses.get(entry.call)!.returned = entry;
  const faults = entriesOf(history, 'fault');
  const losses = faults.filter(({ kind }) => kind.startsWith('forget'));
  const drains = faults.filter(({ kind }) => kind === 'drain');
  const faultsOf = faultsIn(history, setup);
  const conditions: Conditions = {
    kept: (from, to) => !losses.some(({ at }) => from <= at && at <= to),
    faultsOf,
    tripOf: tripsIn(history, setup),
    isAfterFault: (from, to) => faults.some(({ at }) => from - 2 * setup.leaseMs <= at && at <= to),
    hasDrained: (worker, by) => drains.some(({ victim, at }) => victim === worker && at <= by),
  };
  const byKey = new Map<string, Use[]>();
  for (const use of uses.values()) {
    byKey.set(use.key, [...(byKey.get(use.key) ?? []), use]);
    if (!use.returned?.code) continue;
    const { at, code, message } = use.returned;
    const isUntrue = code === 'LOCK_BACKEND' && faultsOf(use.worker, use.at, at).length === 0;
    if (isUntrue || !EXPECTED_CODES.includes(code)) yield { check: 'errors', at, text: `${use.call} got: ${message}` };
  }
  for (const ofKey of byKey.values()) {
    const check = ofKey[0]!.recipe.split(' ')[0]!;
    for (const [at, text] of RULES[check]!(ofKey, conditions)) yield { check, at, text };
  }
}

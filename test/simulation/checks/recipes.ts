import { barrier, latch, once, tick } from '../../faults/checks/recipes/shared-rules.js';
import { entriesOf } from '../history.js';
import type { Entry, Finding, Setup } from '../history.js';
import { faultsIn, tripsIn } from './faults.js';
import { interval, leaderTick } from './jobs.js';
import { rateLimit } from './rate-limit.js';
import { reservation } from './reservation.js';
import { type Conditions, type Rule, type Use } from './uses.js';

const EXPECTED_CODES = ['LOCK_TIMEOUT', 'LOCK_RATE_LIMIT', 'LOCK_BACKEND', 'LOCK_LOST'];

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

import { entriesOf, type Entry } from '../../history.js';
import type { Finding } from '../calls.js';
import { breachesOf } from './rules.js';
import { endOf, type Kept, succeeded, type Use } from './uses.js';

const EXPECTED_CODES = ['LOCK_TIMEOUT', 'LOCK_RATE_LIMIT', 'LOCK_BACKEND', 'LOCK_LOST'];

/** A tick is skipped only if another call ran it, failed or died over it, or was busy with another tick. */
function* checkMissedTicks(uses: readonly Use[], deaths: Map<string, number>): Generator<Finding> {
  const ticks = uses.filter(({ recipe }) => recipe === 'tick');
  const lastsUntil = (use: Use) => Math.min(endOf(use), deaths.get(use.worker) ?? Infinity);
  for (const skipped of ticks.filter(succeeded)) {
    const { call, key, dueAt } = skipped;
    const explains = (other: Use) =>
      other.key === key ? other.worked || !succeeded(other) : other.at < endOf(skipped) && lastsUntil(other) > dueAt!;
    if (!ticks.some(explains))
      yield { check: 'tick', at: endOf(skipped), text: `${call} skipped ${key}, and nobody ran it` };
  }
}

/** Each recipe keeps its promise, unless the store lost its data during the calls in question. */
export function* checkRecipes(history: readonly Entry[], uses: readonly Use[]): Generator<Finding> {
  const ends = [...entriesOf(history, 'killed'), ...entriesOf(history, 'crashed')];
  const deaths = new Map(ends.map(({ worker, at }) => [worker, at]));
  for (const { at, call, worker, returned } of uses) {
    if (!returned && !deaths.has(worker)) yield { check: 'errors', at, text: `${call} never ended` };
    if (returned?.code === undefined || EXPECTED_CODES.includes(returned.code)) continue;
    yield { check: 'errors', at: returned.at, text: `${call} failed with ${returned.message}` };
  }
  yield* checkMissedTicks(uses, deaths);

  const losses = entriesOf(history, 'forgot');
  const kept: Kept = (from, to) => !losses.some((loss) => from <= loss.at && loss.from <= to);
  const violations = [...breachesOf(uses, kept)];
  yield* violations;
  for (const breach of breachesOf(uses, () => true)) {
    if (!violations.some(({ text }) => text === breach.text)) yield { ...breach, excuse: 'forgot' };
  }
}

import { readFileSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { check } from './checker.js';
import { entriesOf, format, RECIPE_NAMES } from './history.js';
import { PLANTED_BUGS } from './planted-bugs.js';
import { describeFailure } from './report.js';
import { FAULT_KINDS, simulate } from './run.js';

describe('the simulation', () => {
  it('finds no broken promise under every kind of fault, with every recipe', async () => {
    const [kinds, recipes] = [new Set(), new Set()];
    for (let seed = 1; seed <= 60; seed++) {
      const outcome = await simulate(seed);
      if (outcome.violations.length > 0) expect.fail(describeFailure(seed, outcome));
      for (const { kind } of entriesOf(outcome.history, 'fault')) kinds.add(kind);
      for (const { recipe } of entriesOf(outcome.history, 'began')) recipes.add(recipe);
    }
    expect(kinds).toEqual(new Set(FAULT_KINDS));
    expect(recipes).toEqual(new Set(RECIPE_NAMES));
  });

  it('gives one history for one seed, whatever ran before, and another for the next', async () => {
    const seeds = [101, 102, 103, 104, 105, 106, 107, 108];
    const historyOf = async (seed: number) => JSON.stringify((await simulate(seed)).history);
    const first = new Map<number, string>();
    for (const seed of seeds) first.set(seed, await historyOf(seed));
    for (const seed of seeds.reverse()) expect(await historyOf(seed)).toBe(first.get(seed));
    expect(new Set(first.values()).size).toBe(seeds.length);
  });

  it('reports a failure with a short history and the command that replays it', async () => {
    const outcome = await simulate(1, 'exclusive');
    const ended = entriesOf(outcome.history, 'ended')[0]!;
    const asked = entriesOf(outcome.history, 'asked').find(({ call }) => call === ended.call)!;
    ended.code = 'UNHEARD_OF';
    const report = describeFailure(1, { ...outcome, violations: check(outcome.history, outcome.setup) });
    expect(report).toContain('fails the check "errors"');
    expect(report).toContain(format(asked));
    expect(report).toContain('npm run simulate -- --seed 1 --runs 1');
    expect(report.split('\n').length).toBeLessThan(45);
  });

  it.each(PLANTED_BUGS)('can still plant this bug: $name', ({ file, right }) => {
    expect(readFileSync(`lib/${file}`, 'utf8').split(right)).toHaveLength(2);
  });
});

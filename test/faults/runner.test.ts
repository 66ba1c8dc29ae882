import { appendFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { tempDir } from '../support/index.js';
import { readArguments } from './arguments.js';
import { HistoryReader, Journal } from './history.js';
import { plansOf } from './plans.js';
import { reportOn } from './report.js';
import type { RunResult } from './run.js';
import { FAULTS, schedule } from './schedule.js';

function steps(seed: string, count: number) {
  const source = schedule(seed, FAULTS);
  return Array.from({ length: count }, () => source.next().value);
}

describe('the schedule', () => {
  it('depends on the seed and on nothing else', () => {
    expect(steps('7', 50)).toEqual(steps('7', 50));
    expect(steps('7', 50)).not.toEqual(steps('8', 50));
  });

  it('has every kind of fault before any comes twice', () => {
    expect(new Set(steps('7', FAULTS.length).map(({ kind }) => kind))).toEqual(new Set(FAULTS));
  });
});

describe('the history', () => {
  it('is read in whole lines, each once', () => {
    using dir = tempDir();
    using journal = new Journal(dir.path, 'w1');
    const reader = new HistoryReader(dir.path);
    const first = journal.record({ type: 'log', message: 'é' });
    appendFileSync(join(dir.path, 'w1.jsonl'), '{"type":"killed",');
    expect(reader.read()).toEqual([first]);
    appendFileSync(join(dir.path, 'w1.jsonl'), '"worker":"w1"}\n');
    expect(reader.read()).toEqual([first, { type: 'killed', worker: 'w1' }]);
  });
});

describe('the arguments', () => {
  it('run everything by default, with a new seed', () => {
    const { backends, controls, seed } = readArguments([]);
    expect(backends).toHaveLength(8);
    expect(controls).toEqual(['unfenced', 'broken']);
    expect(seed).toMatch(/^\d+$/);
  });

  it('are read as people type them', () => {
    const args = ['--backend', 'Redis, sqlite', '--duration=10m', '--only', 'kill -9, cut-link', '--seed', '5'];
    expect(readArguments(args)).toMatchObject({
      backends: ['redis', 'sqlite'],
      durationMs: 600_000,
      only: ['kill -9', 'cut link'],
      controls: [],
      seed: '5',
    });
  });

  it.each([
    ['--backend', 'etcd'],
    ['--faults', '0'],
    ['--duration', 'soon'],
    ['--lease', '10'],
    ['--mixed', '2'],
    ['--total', '0'],
    ['--sed', '1'],
  ])('refuse %s %s', (option, value) => {
    expect(() => readArguments([option, value])).toThrow(option);
  });
});

describe('several runs on a back end', () => {
  const args = ['--backend', 'redis', '--runs', '2', '--mixed', 'redis', '--total', '90', '--seed', '5'];
  const settings = readArguments(args);
  const plans = plansOf(settings);

  it('have a schedule each, and the mixed one comes on top', () => {
    expect(plans.map(({ seed, isMixed }) => [seed, isMixed])).toEqual([
      ['5', false],
      ['5.2', false],
      ['5.3', true],
    ]);
  });

  it('are summed in the report, which names a run that gave no verdict', () => {
    const result = {
      asExpected: true,
      counts: { faults: 1, holds: 20, losses: 0, acknowledged: 7, lostUpdates: 0, refused: 0, refusedByToken: 0 },
      blows: [{ type: 'fault', kind: 'stall' }],
      exercised: { reservations: 3 },
      ...{ steps: [], recoveries: [], violations: [], excused: [] },
    } as unknown as RunResult;
    const outcomes = plans.map((plan) => ({ plan, result: plan.isMixed ? undefined : result }));
    const report = reportOn(outcomes, settings, args, 1).replace(/ +/g, ' ');
    expect(report).toContain('| Redis | 2 | 40 | 0 | 14 |');
    expect(report).toContain('| stall | 2 | 2 |');
    expect(report).toContain('| reservations | 6 | 6 |');
    expect(report).toContain('did not go as they must:** Redis, mixed #3.');
  });
});

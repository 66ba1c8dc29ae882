import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { ROOT } from '../support/index.js';

const read = (path: string) => readFileSync(join(ROOT, path), 'utf8');
const section = read('README.md').split('## Figures')[1]!.split('\n## ')[0]!;

/** The medians in one row of one of the benchmark report's tables. */
function medians(table: string, row: string) {
  const lines = read('docs/reports/benchmark.md').split(`## ${table}\n`)[1]!.split('\n## ')[0]!.split('\n');
  const cells = lines.map((line) => line.split('|').map((cell) => cell.trim())).find((each) => each[1] === row)!;
  return cells.slice(2).map((cell) => cell.split(' ')[0]!);
}

/** The median of a warm seller of the fenced sale, on loopback. */
const sales = (seller: string) =>
  new RegExp(`\\| none +\\| ${seller} +\\| +(\\S+)`).exec(read('docs/performance.md'))![1];

it("gives the benchmark report's figures in the README", () => {
  const [hot, crowd, idle, few] = [
    'One key, 4 processes × 16 callers',
    'One key, 4 × 250',
    '1,000 idle waiters in 4 processes',
    'One key, 4 × 1',
  ];
  const [zookeeper, alone] = ['ZooKeeper, one key, 4 × 16', 'Uncontended, 1 caller'];
  const expected = [
    [...medians(hot, 'ours').slice(0, 2), ...medians(hot, 'redis-semaphore').slice(0, 2)],
    [medians(crowd, 'ours')[0], medians(crowd, 'redlock')[0], medians(crowd, 'redlock')[2]],
    [medians(idle, 'ours')[0], medians(idle, 'verrou')[0], medians(idle, 'redis-semaphore')[0]],
    [medians(zookeeper, 'ours')[0], medians(zookeeper, 'Curator')[0]],
    [medians(few, 'ours')[1], medians(few, 'redis-semaphore')[1]],
    [medians(alone, 'ours')[0], medians(alone, 'redis-semaphore')[0]],
    [sales('ours, fenced'), sales('SELECT … FOR UPDATE')],
  ];
  const rows = section.split('\n').filter((line) => line.startsWith('|'));
  expect(
    rows.slice(2).map((row) =>
      row
        .split('|')
        .slice(2)
        .join()
        .match(/\d+(?:[,.]\d+)*/g),
    ),
  ).toEqual(expected);
});

it.each([
  ['README.md', section],
  ['docs/guarantees.md', read('docs/guarantees.md').split('## Figures')[1]!],
])("gives the fault report's totals in %s", (_page, text) => {
  const total = read('docs/reports/faults.md')
    .split('\n')
    .find((line) => line.includes('**All**'))!;
  const [faults, , , acknowledged, lost] = total
    .split('|')
    .slice(2)
    .map((cell) => cell.trim());
  expect(lost).toBe('0');
  expect(text.replaceAll('\n', ' ')).toMatch(
    new RegExp(`${faults} injected faults.*none of ${acknowledged} acknowledged`),
  );
});

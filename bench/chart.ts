import { medianOf, show, type Outcome } from './report.js';

const [WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT] = [860, 180, 250, 20];

const PANELS = [
  { figure: 'sectionsPerSecond', title: 'sections/s, more is better', x: LABEL_WIDTH },
  { figure: 'longestWaitMs', title: 'longest wait in ms, less is better', x: LABEL_WIDTH + BAR_WIDTH + 90 },
] as const;

function drawScenario(outcome: Outcome, top: number): string[] {
  const names = [...outcome.samples.keys()];
  const yOf = (row: number): number => top + 44 + row * ROW_HEIGHT;
  const panels = PANELS.flatMap(({ figure, title, x }) => {
    const values = names.map((name) => medianOf(outcome, name, figure));
    const bars = values.map((value, row) => {
      const width = Math.max(1, Math.round((BAR_WIDTH * value) / Math.max(...values)));
      const fill = names[row]?.startsWith('ours') ? '#1f6feb' : '#afb8c1';
      return (
        `<rect x="${x}" y="${yOf(row)}" width="${width}" height="14" fill="${fill}"/>` +
        `<text x="${x + width + 6}" y="${yOf(row) + 12}">${show(value)}</text>`
      );
    });
    return [`<text x="${x}" y="${top + 36}" fill="#57606a">${title}</text>`, ...bars];
  });
  return [
    `<text x="12" y="${top + 16}" font-weight="bold" font-size="15">${outcome.scenario.title}</text>`,
    ...names.map((name, row) => `<text x="${LABEL_WIDTH - 8}" y="${yOf(row) + 12}" text-anchor="end">${name}</text>`),
    ...panels,
  ];
}

/** Throughput beside the longest wait, as SVG. */
export function drawChart(outcomes: readonly Outcome[]): string {
  let height = 8;
  const parts = outcomes.flatMap((outcome) => {
    const top = height;
    height += 60 + outcome.samples.size * ROW_HEIGHT;
    return drawScenario(outcome, top);
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${height}" font-family="sans-serif" font-size="13">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    ...parts,
    '</svg>\n',
  ].join('\n');
}

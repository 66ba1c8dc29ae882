import { byStart, type Rule, type Use } from './uses.js';

export const RATE = { limit: 3, per: 2000 };

/** No window has more grants than the limit. A grant lies between the call and its work, on a clock that counts whole milliseconds. */
export const rateLimit: Rule = function* (uses, { kept }) {
  const grants = byStart(uses)
    .map((use) => ({ use, earliest: use.at, latest: use.worked!.at + 1 }))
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

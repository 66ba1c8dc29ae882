import { describe, expect, it } from 'vitest';
import { check } from './checker.js';
import type { Entry, EntryOf, RecipeName } from './history.js';
import type { WorkKind } from './work-kinds.js';

interface UseOptions extends Partial<Pick<EntryOf<'began'>, 'key' | 'id' | 'of' | 'lastsMs' | 'dueAt'>> {
  /** Its work started at this time. */
  worked?: number;
  token?: string;
  value?: string;
  code?: string;
}

/** The call `<worker>.<n>` of a recipe lasts from `from` to `to`. */
function use(recipe: RecipeName, call: string, from: number, to: number, options: UseOptions = {}): Entry[] {
  const { worked, token, value, code, ...start } = options;
  return [
    { type: 'began', at: from, call, worker: call.split('.')[0]!, recipe, key: 'k', ...start },
    ...(worked === undefined ? [] : [{ type: 'worked' as const, at: worked, call, value: token }]),
    { type: 'returned', at: to, call, value, code },
  ];
}

function judge(...parts: (Entry | Entry[])[]) {
  return check([...parts.flat(), { type: 'final', at: 1e6, counters: {}, leftovers: [] }], [], 1000);
}

const failed = (...parts: (Entry | Entry[])[]) => judge(...parts).violations.map(({ text }) => text);
const forgot = (at: number): Entry => ({ type: 'forgot', from: at - 1, at });

describe('the check of once', () => {
  const first = use('once', 'a.1', 10, 20, { worked: 11, value: 'a.1' });
  const second = use('once', 'b.1', 30, 40, { worked: 31, value: 'b.1' });

  it('passes a run that lost its lock, and callers that share the next result', () => {
    const lost = use('once', 'c.1', 1, 25, { worked: 2, code: 'LOCK_LOST' });
    expect(failed(lost, first, use('once', 'b.1', 12, 22, { value: 'a.1' }))).toEqual([]);
  });

  it('finds two results', () => {
    expect(failed(first, second)).toEqual(['a.1 and b.1 got different results']);
  });

  it('finds a run after the result was given', () => {
    const late = use('once', 'b.1', 30, 40, { worked: 31, value: 'a.1' });
    expect(failed(first, late)).toEqual(['b.1 ran the work after a.1 had the result']);
  });

  it('finds a result that no run gave', () => {
    expect(failed(use('once', 'a.1', 10, 20))).toEqual(['a.1 got a result that no run gave']);
  });

  it('excuses, and counts, only a loss of data during the two calls', () => {
    expect(judge(first, forgot(25), second)).toMatchObject({ violations: [], excused: [{ excuse: 'forgot' }] });
    expect(failed(forgot(5), first, second, forgot(45))).toHaveLength(1);
    expect(failed(first, { type: 'evicted', key: 'k', from: 24, at: 25 }, second)).toHaveLength(1);
  });
});

describe('the check of ticks', () => {
  const due = { dueAt: 10 };
  const skipped = use('tick', 'b.1', 10, 20, due);

  it('finds a tick that ran twice', () => {
    const runs = ['a.1', 'b.1'].map((call, index) => use('tick', call, 10, 20, { ...due, worked: 11 + index }));
    expect(failed(...runs)).toEqual(['a.1 and b.1 both ran k']);
  });

  it('finds a tick that all skipped, unless it came due during a run', () => {
    const earlier = (until: number) => use('tick', 'a.1', 1, until, { key: 'earlier', dueAt: 0, worked: 2 });
    expect(failed(earlier(9), skipped)).toEqual(['b.1 skipped k, and nobody ran it']);
    expect(failed(earlier(11), skipped)).toEqual([]);
  });

  it('passes a tick that another ran, or died over', () => {
    expect(failed(use('tick', 'a.1', 10, 20, { ...due, worked: 11 }), skipped)).toEqual([]);
    expect(failed(use('tick', 'a.1', 10, 20, due)[0]!, { type: 'killed', at: 12, worker: 'a' }, skipped)).toEqual([]);
  });
});

describe('the check of rate limits', () => {
  const grant = (call: string, from: number, at = from + 5) => use('rate-limit', call, from, at, { worked: at });
  const three = [grant('a.1', 0), grant('b.1', 10), grant('c.1', 20)];

  it('finds a fourth grant in one window', () => {
    expect(failed(...three, grant('a.2', 1990))).toEqual(['a.1, b.1, c.1, a.2 were granted within 2000 ms']);
  });

  it('passes one that may have come after it, and finds the next that cannot have', () => {
    expect(failed(...three, grant('a.2', 30, 2500))).toEqual([]);
    expect(failed(...three, grant('a.2', 30, 2500), grant('b.2', 40))).toHaveLength(1);
  });
});

describe('the check of reservations', () => {
  const first = use('reservation', 'a.1', 10, 20, { worked: 15, token: '7', value: '110', lastsMs: 100 });
  const next = (at: number, token = '8') => use('reservation', 'b.1', at, at + 2, { worked: at + 1, token });
  const resume = (at: number, value?: string) => use('reservation resume', 'c.1', at, at + 2, { of: 'a.1', value });
  const release = use('reservation resume', 'd.1', 40, 50, { of: 'a.1', worked: 45, value: '7' });

  it('passes one after the other, by expiry or by a release in another process', () => {
    expect(failed(first, resume(30, '7'), next(110))).toEqual([]);
    expect(failed(first, release, resume(55), next(60))).toEqual([]);
  });

  it.each<[string, (Entry | Entry[])[]]>([
    ['b.1 reserved what a.1 still had', [next(60)]],
    ['b.1 got no higher token than a.1', [forgot(120), next(130, '6')]],
    ['c.1 resumed a.1 with another token', [resume(30, '8')]],
    ['c.1 could not resume a.1, which still stood', [resume(30)]],
    ['c.1 resumed a.1, which had ended', [resume(121, '7')]],
    ['c.1 resumed a.1, which had ended', [release, resume(55, '7')]],
    ['c.1 resumed a.1, which had ended', [next(110), resume(115, '7')]],
  ])('finds that %s', (text, rest) => {
    expect(failed(first, ...rest)).toEqual([text]);
  });
});

describe('the check of latches', () => {
  const counts = (ids: string) => [...ids].flatMap((id, index) => use('latch count', `a.${index}`, 1, 2, { id }));

  it('finds a latch that opened for an id that counted twice', () => {
    expect(failed(counts('xyz'), use('latch wait', 'b.1', 3, 4))).toEqual([]);
    expect(failed(counts('xyy'), use('latch wait', 'b.1', 3, 4))).toEqual([
      'b.1 passed a latch that too few had counted',
    ]);
  });

  it('finds a latch that stayed shut', () => {
    const wait = use('latch wait', 'b.1', 3, 4, { code: 'LOCK_TIMEOUT' });
    expect(failed(counts('xyy'), wait)).toEqual([]);
    expect(failed(counts('xyz'), wait)).toEqual(['b.1 timed out at an open latch']);
  });
});

describe('the check of barriers', () => {
  const two = [...use('barrier', 'a.1', 1, 10), ...use('barrier', 'b.1', 2, 10)];

  it('passes a full group, also if one of it could not hear that it passed', () => {
    expect(failed(two, use('barrier', 'c.1', 3, 10))).toEqual([]);
    expect(failed(two, use('barrier', 'c.1', 3, 10, { code: 'LOCK_BACKEND' }))).toEqual([]);
  });

  it('finds a group that counted a party which gave up', () => {
    const gaveUp = use('barrier', 'c.1', 3, 5, { code: 'LOCK_TIMEOUT' });
    expect(failed(two, gaveUp)).toEqual(['2 of a.1, b.1, c.1 passed a barrier for 3']);
  });

  it('finds parties that passed before the last had come', () => {
    expect(failed(two, use('barrier', 'c.1', 11, 12))).toEqual(['a.1 passed too soon', 'b.1 passed too soon']);
  });
});

describe('the check of errors', () => {
  it('finds a call of a recipe that never ended, or failed with an error of the wrong kind', () => {
    expect(failed(use('barrier', 'a.1', 1, 2)[0]!)).toEqual(['a.1 never ended']);
    expect(judge(use('barrier', 'a.1', 1, 2, { code: 'LOCK_USAGE' })).violations).toMatchObject([{ check: 'errors' }]);
  });
});

describe('the check of what was exercised', () => {
  const planned = (...kinds: WorkKind[]): Entry => ({ type: 'planned', at: 0, kinds });
  const faults = (length: number) =>
    Array.from({ length }, (_, step): Entry => ({ type: 'fault', at: 100 + step, step, kind: 'stall', victim: 'a' }));
  const grant = (at: number) => use('rate-limit', `a.${at}`, at, at + 1, { worked: at });
  const limit = planned('grants of a rate limit');

  it('counts what succeeded', () => {
    const refused = use('rate-limit', 'b.1', 1, 2, { code: 'LOCK_RATE_LIMIT' });
    const verdict = judge(limit, refused, grant(50), faults(20), grant(200));
    expect(verdict).toMatchObject({ violations: [], exercised: { 'grants of a rate limit': 2 } });
  });

  it('finds work that the faults put an end to', () => {
    expect(failed(limit, grant(50), faults(1))).toEqual(['no grants of a rate limit after the last fault']);
  });

  it('finds work that no fault of a long run can have met', () => {
    expect(failed(limit, faults(20), grant(200))).toEqual(['no grants of a rate limit among the faults']);
  });

  it('counts an update only if it was acknowledged', () => {
    const [call, kind] = ['a.1', 'updates through Kysely'] as const;
    const update: Entry[] = [
      { type: 'asked', at: 1, call, worker: 'a', keys: ['k'], mode: 'exclusive', kind },
      { type: 'entered', at: 2, before: 2, call, tokens: { k: '64' } },
      { type: 'ended', at: 4, call },
    ];
    expect(failed(planned(kind), update)).toEqual(['no updates through Kysely after the last fault']);
    expect(failed(planned(kind), update, { type: 'acknowledged', at: 3, call })).toEqual([]);
  });
});

import type { LockMode } from 'nestjs-distributed-lock';
import { describe, expect, it } from 'vitest';
import { check } from './checker.js';
import type { Goal } from './checks/progress.js';
import type { Entry, EntryOf } from './history.js';

const LEASE_MS = 1000;

interface HoldOptions {
  key?: string;
  mode?: LockMode;
  permits?: number;
  askedAt?: number;
  /** Its place in a batch. */
  turn?: number;
  outcome?: 'acknowledged' | 'refused' | 'undone';
  code?: string;
}

/** The call `<worker>.<n>` believes that it holds a key from `from` to `to`, under the store's token `claim`. */
function hold(call: string, claim: number, from: number, to: number, options: HoldOptions = {}): Entry[] {
  const { key = 'k', permits, mode = permits ? 'semaphore' : 'exclusive', askedAt = from - 1, turn = 0 } = options;
  const { outcome, code } = options;
  return [
    { type: 'asked', at: askedAt, call, worker: call.split('.')[0]!, keys: [key], mode, permits },
    { type: 'entered', at: from, before: from - 0.1, call, tokens: { [key]: String(claim * 64 + turn) } },
    ...(to > from ? [{ type: 'held' as const, at: to + 0.1, before: to, call }] : []),
    ...(outcome ? [{ type: outcome, at: to, call, byToken: false }] : []),
    { type: 'ended', at: to + 1, call, code },
  ];
}

function judge(parts: (Entry | Entry[])[], final: Partial<EntryOf<'final'>> = {}, goals: Goal[] = []) {
  return check([...parts.flat(), { type: 'final', at: 1e6, counters: {}, leftovers: [], ...final }], goals, LEASE_MS);
}

const failed = (...args: Parameters<typeof judge>) => judge(...args).violations.map(({ check }) => check);

describe('the check of updates', () => {
  const acknowledged = { outcome: 'acknowledged' } as const;
  const counter = (head: string, ...updates: [call: string, parent: string | null, token: number][]) => ({
    counters: {
      k: { head, updates: updates.map(([call, parent, token]) => ({ call, parent, token: String(token) })) },
    },
  });
  const both = [hold('a.1', 1, 10, 20, acknowledged), hold('b.1', 2, 30, 40, acknowledged)];

  it('passes updates that build on each other', () => {
    expect(failed(both, counter('b.1', ['a.1', null, 64], ['b.1', 'a.1', 128]))).toEqual([]);
  });

  it('finds an update that a stale holder wrote over', () => {
    const stale = hold('a.1', 1, 10, 20, { code: 'LOCK_LOST' });
    const { violations, counts } = judge([stale, both[1]!], counter('a.1', ['b.1', null, 128], ['a.1', null, 64]));
    expect(violations).toMatchObject([{ check: 'updates', text: 'the acknowledged update b.1 of k was lost' }]);
    expect(counts).toMatchObject({ acknowledged: 1, lostUpdates: 1, losses: 1 });
  });

  it('finds an acknowledged update that was never stored', () => {
    expect(failed(both, counter('a.1', ['a.1', null, 64]))).toEqual(['updates']);
  });

  it('finds a refused update that was stored', () => {
    const refused = hold('a.1', 1, 10, 20, { outcome: 'refused', code: 'LOCK_LOST' });
    expect(failed([refused], counter('a.1', ['a.1', null, 64]))).toEqual(['updates']);
  });

  it('finds an update that was stored although its holder threw', () => {
    const undone = hold('a.1', 1, 10, 20, { outcome: 'undone' });
    expect(failed([undone], counter('a.1', ['a.1', null, 64]))).toEqual(['updates']);
  });

  it("finds a listener's write that was rolled back with the holder's", () => {
    const history = [
      hold('a.1', 1, 10, 20, { outcome: 'undone' }),
      { type: 'noted', at: 15, key: 'k', call: 'a.1' } as const,
    ];
    const withNotes = (...notes: string[]) => ({ counters: { k: { head: null, updates: [], notes } } });
    expect(failed(history, withNotes('a.1'))).toEqual([]);
    expect(failed(history, withNotes())).toEqual(['updates']);
  });

  it('finds a write over that of a later holder', () => {
    expect(failed(both, counter('a.1', ['b.1', null, 128], ['a.1', 'b.1', 64]))).toEqual(['updates']);
  });

  it('lets the update of a killed worker go either way', () => {
    const killed: Entry[] = [...hold('a.1', 1, 10, 20).slice(0, -1), { type: 'killed', at: 21, worker: 'a' }];
    expect(failed([killed, both[1]!], counter('b.1', ['b.1', null, 128]))).toEqual([]);
    expect(failed([killed, both[1]!], counter('b.1', ['a.1', null, 64], ['b.1', 'a.1', 128]))).toEqual([]);
  });

  it('knows no excuse', () => {
    const eviction: Entry = { type: 'evicted', key: 'k', from: 15, at: 16 };
    expect(failed([...both, eviction], counter('a.1', ['a.1', null, 64]))).toEqual(['updates']);
  });
});

describe('the check of overlaps', () => {
  it.each([
    ['exclusive', 'exclusive', ['overlap']],
    ['write', 'exclusive', ['overlap']],
    ['read', 'write', ['overlap']],
    ['write', 'read', ['overlap']],
    ['read', 'read', []],
  ] as const)('judges %s beside %s', (first, second, expected) => {
    expect(failed([hold('a.1', 1, 10, 30, { mode: first }), hold('b.1', 2, 29, 40, { mode: second })])).toEqual(
      expected,
    );
  });

  it('passes holders that follow each other, or hold different keys', () => {
    expect(failed([hold('a.1', 1, 10, 30), hold('b.1', 2, 31, 40), hold('c.1', 1, 20, 35, { key: 'j' })])).toEqual([]);
  });

  it('finds every holder inside a long hold, even one that asked assertHeld() once', () => {
    const history = [hold('a.1', 1, 10, 90), hold('b.1', 2, 20, 30), hold('b.2', 3, 50, 50)];
    expect(failed(history)).toEqual(['overlap', 'overlap']);
  });

  it('does not count the time after the last assertHeld() that passed', () => {
    const frozen = hold('a.1', 1, 10, 20).map((entry) => (entry.type === 'entered' ? entry : { ...entry, at: 5000 }));
    expect(failed([frozen, hold('b.1', 2, 1100, 1200)])).toEqual([]);
  });
});

describe('the check of permits', () => {
  const two = [hold('a.1', 1, 10, 50, { permits: 2 }), hold('b.1', 2, 20, 30, { permits: 2 })];

  it('passes as many holders as there are permits', () => {
    expect(failed([...two, hold('c.1', 3, 31, 60, { permits: 2 })])).toEqual([]);
  });

  it('finds one more', () => {
    expect(failed([...two, hold('c.1', 3, 29, 60, { permits: 2 })])).toEqual(['permits']);
  });
});

describe('the check of tokens', () => {
  it.each([
    ['falls', 1],
    ['repeats', 2],
  ])('finds a token that %s', (_, claim) => {
    expect(failed([hold('a.1', 2, 10, 20), hold('b.1', claim, 30, 40)])).toEqual(['tokens']);
  });

  it('compares with the highest so far, and exactly', () => {
    expect(failed([hold('a.1', 9, 10, 20), hold('b.1', 1, 30, 40), hold('b.2', 2, 50, 60)])).toEqual([
      'tokens',
      'tokens',
    ]);
    const large = (entries: Entry[], token: bigint) =>
      entries.map((entry) => (entry.type === 'entered' ? { ...entry, tokens: { k: String(token) } } : entry));
    expect(failed([large(hold('a.1', 0, 10, 20), 2n ** 60n), large(hold('b.1', 0, 30, 40), 2n ** 60n + 1n)])).toEqual(
      [],
    );
  });

  it('leaves readers out', () => {
    expect(failed([hold('a.1', 2, 10, 20, { mode: 'read' }), hold('b.1', 1, 30, 40, { mode: 'read' })])).toEqual([]);
  });
});

describe('the excuse of an eviction', () => {
  const eviction: Entry = { type: 'evicted', key: 'k', from: 100, at: 110 };

  it('covers the evicted holder and the rest of its batch, and counts them', () => {
    const history = [hold('a.1', 1, 50, 200), hold('b.1', 2, 105, 150), hold('a.2', 1, 210, 220, { turn: 1 })];
    const { violations, excused } = judge([eviction, ...history]);
    expect(violations).toEqual([]);
    expect(excused).toMatchObject([
      { check: 'overlap', excuse: 'evicted' },
      { check: 'tokens', excuse: 'evicted' },
    ]);
  });

  it.each([
    ['an overlap that began before it', [hold('a.1', 1, 50, 200), hold('b.1', 2, 90, 150)]],
    ['two later holders', [hold('a.1', 1, 120, 200, { askedAt: 50 }), hold('b.1', 2, 130, 150, { askedAt: 60 })]],
    ['a holder that believes for over a lease', [hold('a.1', 1, 50, 1200), hold('b.1', 2, 120, 150)]],
    ['another key', [hold('a.1', 1, 50, 200, { key: 'j' }), hold('b.1', 2, 120, 150, { key: 'j' })]],
    ['two turns of one batch', [hold('a.1', 1, 50, 200), hold('a.2', 1, 120, 150, { turn: 1 })]],
  ])('does not cover %s', (_, history) => {
    expect(failed([eviction, ...history])).toEqual(['overlap']);
  });

  it('does not cover a token that is given twice', () => {
    expect(failed([eviction, hold('a.1', 1, 50, 90), hold('b.1', 1, 120, 130), hold('a.2', 1, 140, 150)])).toEqual([
      'tokens',
      'tokens',
    ]);
  });
});

describe('the excuse of a store that forgot', () => {
  const forgot: Entry = { type: 'forgot', from: 100, at: 110 };

  it('covers an old holder beside a process that is new to the store, and counts it', () => {
    const { violations, excused } = judge([forgot, hold('a.1', 1, 50, 900), hold('new.1', 2, 300, 400)]);
    expect(violations).toEqual([]);
    expect(excused).toMatchObject([{ check: 'overlap', excuse: 'forgot' }]);
  });

  it.each([
    ['a process that knew the store', [hold('b.1', 1, 10, 20), hold('a.1', 2, 50, 900), hold('b.2', 3, 300, 400)]],
    [
      'a process that knew it by another key',
      [hold('b.1', 1, 10, 20, { key: 'other' }), hold('a.1', 2, 50, 900), hold('b.2', 3, 300, 400)],
    ],
    ['two holders that came after it', [hold('a.1', 1, 200, 900), hold('new.1', 2, 300, 400)]],
    ['a holder that believes for over a lease', [hold('a.1', 1, 50, 1200), hold('new.1', 2, 300, 400)]],
    ['an overlap that began before it', [hold('a.1', 1, 50, 900), hold('new.1', 2, 90, 400)]],
  ])('does not cover %s', (_, history) => {
    expect(failed([forgot, ...history])).toEqual(['overlap']);
  });

  it('covers only as many extra permits as were forgotten', () => {
    const permit = (call: string, from: number) => hold(call, 1, from, 900, { permits: 2 });
    const history = [forgot, permit('a.1', 50), permit('new.1', 300), permit('new.2', 310)];
    expect(judge(history)).toMatchObject({ violations: [], excused: [{ check: 'permits', excuse: 'forgot' }] });
    expect(failed([...history, permit('new.3', 320)])).toEqual(['permits']);
  });

  it('does not cover tokens that start again', () => {
    expect(failed([forgot, hold('a.1', 9, 50, 60), hold('new.1', 1, 300, 400)])).toEqual(['tokens']);
  });
});

describe('the check of progress', () => {
  const goals: Goal[] = [
    { key: 'k', update: true },
    { key: 'r', mode: 'write' },
  ];
  const clear: Entry = { type: 'clear', at: 1000, step: 7, workers: ['a', 'b'] };
  const update = (call: string, at: number) => hold(call, 1, at - 10, at, { outcome: 'acknowledged' });
  const write = (call: string, at: number, mode: LockMode = 'write') => hold(call, 1, at, at + 5, { key: 'r', mode });

  it('passes within two leases, and says how long it took', () => {
    const { violations, recoveries } = judge([clear, update('a.1', 3000), write('b.1', 1500)], {}, goals);
    expect(violations).toEqual([]);
    expect(recoveries).toMatchObject([{ step: 7, ms: 2000 }]);
  });

  it.each([
    ['an update of k took 2001 ms', [update('a.1', 3001), write('b.1', 1500)]],
    ['an update of k never came', [update('a.1', 900), hold('a.2', 2, 1100, 1200), write('b.1', 1500)]],
    ['an update of k never came', [update('c.1', 1100), write('a.1', 1400, 'read'), write('b.1', 1500)]],
    ['a write holder of r never came', [update('a.1', 1100), write('b.1', 1500, 'read')]],
    ['any lock for b never came', [update('a.1', 1100), write('a.2', 1500)]],
  ])('finds that %s', (text, history) => {
    expect(judge([clear, ...history], {}, goals).violations).toMatchObject([
      { check: 'progress', text: `after step 7, ${text}` },
    ]);
  });
});

describe('the checks at the end', () => {
  it('find what is left in the store', () => {
    expect(failed([], { leftovers: ['faults{1}l:pool'] })).toEqual(['leftovers']);
  });

  it.each<[string, Entry[]]>([
    ['a crash', [{ type: 'crashed', at: 1, worker: 'a', output: 'TypeError' }]],
    ['a call that never ended', hold('a.1', 1, 10, 20).slice(0, 1)],
    ['an error of the wrong kind', hold('a.1', 1, 10, 20, { code: 'ECONNRESET' })],
    ['a timeout for work that ran', hold('a.1', 1, 10, 20, { code: 'LOCK_TIMEOUT' })],
  ])('find %s', (_, history) => {
    expect(failed([history])).toEqual(['errors']);
  });

  it('refuse a history that was cut short', () => {
    expect(() => check(hold('a.1', 1, 10, 20), [], LEASE_MS)).toThrow('did not end');
  });
});

import { Random } from './random.js';
import { POINTS, type Point } from './workload.js';

export const PROCESS_FAULTS = [
  'kill -9',
  'freeze before a write',
  'freeze',
  'stall',
  'clock jump',
  'eviction',
] as const;
export const LINK_FAULTS = ['cut link', 'silent link', 'lost replies'] as const;
export const STORE_FAULTS = [
  'restart',
  'data loss',
  'unseen restart',
  'store freeze',
  'slow store',
  'fail-over',
  'planned fail-over',
  'replica down',
  'partition',
  'cut-off primary',
] as const;
export const FAULTS = [...PROCESS_FAULTS, ...LINK_FAULTS, ...STORE_FAULTS];

export type StoreFault = (typeof STORE_FAULTS)[number];
export type FaultKind = (typeof FAULTS)[number];

/** One fault. The same seed gives the same steps; how the processes interleave is up to the machine. */
export interface Step {
  number: number;
  kind: FaultKind;
  /** Picks the worker: from 0 to 1. */
  victim: number;
  /** Where the victim is when the fault strikes. */
  point: Point | 'anywhere';
  /** How long it lasts at least. */
  leases: number;
  /** What befalls the victim while the store has its fault. */
  besides?: 'silent link' | 'freeze' | 'kill -9';
  clockOffsetMs?: number;
  /** How long a slow store takes to answer. */
  answerLeases?: number;
}

const HOLDING = Object.keys(POINTS) as Point[];
const UPDATING = ['before the transaction', 'between read and write'] as const;
const ANSWER_LEASES: [number, number][] = [
  [0.02, 0.15],
  [0.15, 0.3],
  [0.3, 0.6],
];
const HOUR_MS = 3_600_000;

function drawStep(kind: FaultKind, random: Random, hasLinks: boolean, first: boolean): Omit<Step, 'number'> {
  const [short, long] = [random.between(0.05, 0.4), random.between(1.1, 1.4)];
  // Around the lease, the holder's own deadline and the store's expiry race each other.
  const leases = first ? long : random.pick([short, random.between(0.6, 1.1), long, long]);
  const step = { kind, victim: random.between(0, 1), point: random.pick(HOLDING), leases };
  const silent = hasLinks ? 'silent link' : undefined;
  switch (kind) {
    case 'freeze before a write':
      return { ...step, point: 'between read and write', leases: long };
    case 'kill -9':
    case 'freeze':
    case 'stall':
      return { ...step, point: random.pick([...HOLDING, 'anywhere', 'anywhere']) };
    case 'clock jump':
      return { ...step, leases: random.between(0.5, 1.1), clockOffsetMs: random.pick([-24, -1, 1, 24]) * HOUR_MS };
    case 'eviction':
      return { ...step, point: random.pick(UPDATING), leases: 0.4, besides: random.pick([undefined, silent, silent]) };
    case 'unseen restart':
      return { ...step, leases: 0.6 };
    case 'slow store':
      // Work goes on, or answers come about when they are given up on, or too late.
      return { ...step, leases: long, answerLeases: random.between(...random.pick(ANSWER_LEASES)) };
    case 'cut-off primary':
      return { ...step, leases: 0 };
    case 'cut link':
    case 'silent link':
    case 'lost replies':
      return step;
    default:
      return {
        ...step,
        leases: random.pick([0, short, long]),
        besides: random.pick([undefined, undefined, silent, silent, 'freeze', 'kill -9']),
      };
  }
}

/** Deals the faults like cards, so that a short run meets each kind before any comes twice. It never ends. */
export function* schedule(seed: string, kinds: readonly FaultKind[], hasLinks = true): Generator<Step, never> {
  const random = new Random(seed);
  for (let number = 1; ;) {
    const first = number === 1;
    for (const kind of random.shuffle(kinds)) {
      yield { number: number++, ...drawStep(kind, random, hasLinks, first) };
    }
  }
}

export function describeStep({ number, kind, point, leases, besides, answerLeases }: Step): string {
  const detail = besides ? ` and ${besides}` : answerLeases ? ` (${answerLeases.toFixed(2)} leases an answer)` : '';
  return `${number}. ${kind}${detail}, ${point}, ${leases.toFixed(2)} leases`;
}

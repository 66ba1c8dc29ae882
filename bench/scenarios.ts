import { CURATOR, FLOOR, NO_LOCK, OURS, PEERS, PIPELINED_FLOOR, RENEWING_PEERS, UNBATCHED } from './contenders.js';
import type { Load } from './job.js';
import type { StoreName } from './stores.js';

/** A ratio of ours to the best of `rivals`, or a ceiling for ours alone. */
export type Goal =
  | {
      readonly of: 'sectionsPerSecond' | 'changesPerSecond';
      readonly rivals: readonly string[];
      readonly atLeast?: number;
    }
  | { readonly of: 'commandsPerSecond'; readonly atMost: number };

export interface Scenario {
  /** For the command line. */
  readonly name: string;
  readonly title: string;
  readonly store: StoreName;
  readonly load: Load;
  readonly contenders: readonly string[];
  readonly goal?: Goal;
  readonly warmUpMs?: number;
  readonly measureMs?: number;
}

const peers = Object.keys(PEERS);
const renewing = Object.keys(RENEWING_PEERS);
const everyone = [OURS, ...peers];
/** With nobody in the way, the retry setting changes nothing. */
const uncontended = [OURS, FLOOR, ...peers.filter((name) => !name.endsWith('1 ms'))];
const hot: Load = { processes: 4, callers: 16, section: 'get-set' };
const faster = (atLeast?: number, rivals = renewing): Goal => ({ of: 'sectionsPerSecond', rivals, atLeast });

/** Java needs this long to compile its hot paths. */
const JAVA = { warmUpMs: 8000, measureMs: 3000 };

export const SCENARIOS: readonly Scenario[] = [
  {
    name: 'hot',
    title: 'One key, 4 processes × 16 callers',
    store: 'redis',
    load: hot,
    contenders: [...everyone, UNBATCHED],
    goal: faster(2),
  },
  {
    name: 'paced',
    title: 'The same, pausing 5 ms between turns',
    store: 'redis',
    load: { ...hot, pauseMs: 5 },
    contenders: everyone,
    goal: faster(6),
  },
  {
    name: 'crowd',
    title: 'One key, 4 × 250',
    store: 'redis',
    load: { ...hot, callers: 250 },
    contenders: everyone,
    goal: faster(3),
  },
  {
    name: 'slow',
    title: 'One key, 4 × 16, a 2 ms section',
    store: 'redis',
    load: { ...hot, section: 'slow' },
    contenders: [...everyone, NO_LOCK],
    goal: faster(0.95, [NO_LOCK]),
  },
  {
    name: 'few',
    title: 'One key, 4 × 1',
    store: 'redis',
    load: { ...hot, callers: 1 },
    contenders: everyone,
    goal: { of: 'changesPerSecond', rivals: renewing, atLeast: 4 },
  },
  {
    name: 'alone',
    title: 'Uncontended, 1 caller',
    store: 'redis',
    load: { processes: 1, callers: 1, section: 'empty' },
    contenders: uncontended,
    goal: faster(0.8, [FLOOR]),
  },
  {
    name: 'spread',
    title: 'Uncontended, 64 callers on 64 keys',
    store: 'redis',
    load: { processes: 1, callers: 64, section: 'empty', ownKeys: true },
    contenders: [OURS, FLOOR, PIPELINED_FLOOR, ...uncontended.slice(2)],
    goal: faster(1, [FLOOR]),
  },
  {
    name: 'idle',
    title: '1,000 idle waiters in 4 processes',
    store: 'redis',
    load: { processes: 4, callers: 250, section: 'empty', idleArrivalMs: 5000 },
    // Retrying each millisecond only makes a peer's figure worse.
    contenders: everyone.filter((name) => !name.endsWith('1 ms')),
    goal: { of: 'commandsPerSecond', atMost: 100 },
    warmUpMs: 5500,
    measureMs: 5000,
  },
  {
    name: 'zookeeper-hot',
    title: 'ZooKeeper, one key, 4 × 16',
    store: 'zookeeper',
    load: { ...hot, section: 'file' },
    contenders: [OURS, CURATOR, UNBATCHED],
    goal: faster(15, [CURATOR]),
    ...JAVA,
  },
  {
    name: 'zookeeper-alone',
    title: 'ZooKeeper, uncontended',
    store: 'zookeeper',
    load: { processes: 1, callers: 1, section: 'file' },
    contenders: [OURS, CURATOR],
    goal: faster(0.8, [CURATOR]),
    ...JAVA,
  },
  {
    name: 'network',
    title: 'One key, 4 × 16, 1 ms of delay each way',
    store: 'redis over a slow link',
    load: hot,
    contenders: [OURS, 'redis-semaphore', 'redis-semaphore, 1 ms', 'redlock, 1 ms', 'redlock-universal, 1 ms', NO_LOCK],
    goal: faster(),
  },
  {
    name: 'shared',
    title: 'Read locks and semaphores, 4 × 16, a GET',
    store: 'redis',
    load: { ...hot, section: 'get' },
    contenders: ['ours, read lock', 'ours, 3 permits'],
  },
  {
    name: 'postgres-hot',
    title: 'PostgreSQL, one key, 4 × 16',
    store: 'postgres',
    load: { ...hot, section: 'file' },
    contenders: [OURS, UNBATCHED],
  },
  {
    name: 'postgres-alone',
    title: 'PostgreSQL, uncontended',
    store: 'postgres',
    load: { processes: 1, callers: 1, section: 'file' },
    contenders: [OURS],
  },
];

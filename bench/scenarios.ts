import {
  CURATOR,
  FAIR_FLOOR,
  FLOOR,
  NO_LOCK,
  OUR_PERMITS,
  OUR_READERS,
  OURS,
  PEER_PERMITS,
  PEERS,
  PIPELINED_FLOOR,
  RENEWING_PEERS,
  UNBATCHED,
} from './contenders.js';
import type { Load } from './job.js';
import type { StoreName } from './stores.js';

/** A ratio of ours to the best of `rivals`, or a ceiling for ours alone. */
export type Goal = {
  /** Tells a scenario's goals apart. */
  readonly about?: string;
  /** Which of our contenders it is for. Default: the exclusive lock. */
  readonly ours?: string;
} & (
  | {
      readonly of: 'sectionsPerSecond' | 'changesPerSecond';
      readonly rivals: readonly string[];
      readonly atLeast?: number;
    }
  | { readonly of: 'commandsPerSecond' | 'longestWaitMs'; readonly atMost: number }
);

export interface Scenario {
  /** For the command line. */
  readonly name: string;
  readonly title: string;
  readonly store: StoreName;
  readonly load: Load;
  readonly contenders: readonly string[];
  readonly goals?: readonly Goal[];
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

/** Calls that come more often than a round trip could serve them. */
const steady = (name: string, server: string, store: StoreName): Scenario => ({
  name,
  title: `One process, 50 calls/s on one key, ${server} 80 ms away`,
  store,
  load: { processes: 1, callers: 400, section: 'empty', oneCallEveryMs: 20 },
  contenders: [OURS],
  goals: [{ of: 'longestWaitMs', atMost: 1000 }],
  warmUpMs: 0,
  measureMs: 9500,
});

export const SCENARIOS: readonly Scenario[] = [
  {
    name: 'hot',
    title: 'One key, 4 processes × 16 callers',
    store: 'redis',
    load: hot,
    contenders: [...everyone, UNBATCHED, NO_LOCK],
    goals: [faster(2)],
  },
  {
    name: 'paced',
    title: 'The same, pausing 5 ms between turns',
    store: 'redis',
    load: { ...hot, pauseMs: 5 },
    contenders: everyone,
    goals: [faster(8)],
  },
  {
    name: 'crowd',
    title: 'One key, 4 × 250',
    store: 'redis',
    load: { ...hot, callers: 250 },
    contenders: everyone,
    goals: [faster(3)],
  },
  {
    name: 'slow',
    title: 'One key, 4 × 16, a 2 ms section',
    store: 'redis',
    load: { ...hot, section: 'slow' },
    contenders: [...everyone, NO_LOCK],
    goals: [faster(0.95, [NO_LOCK])],
  },
  {
    name: 'few',
    title: 'One key, 4 × 1',
    store: 'redis',
    load: { ...hot, callers: 1 },
    contenders: [...everyone, FAIR_FLOOR],
    // A fair lock changes holder more often by its nature, so the price of that stands beside it.
    goals: [
      { about: 'changes of holder', of: 'changesPerSecond', rivals: renewing, atLeast: 4 },
      { about: 'sections', ...faster(0.5) },
    ],
  },
  {
    name: 'alone',
    title: 'Uncontended, 1 caller',
    store: 'redis',
    load: { processes: 1, callers: 1, section: 'empty' },
    contenders: uncontended,
    goals: [faster(0.8, [FLOOR])],
  },
  {
    name: 'spread',
    title: 'Uncontended, 64 callers on 64 keys',
    store: 'redis',
    load: { processes: 1, callers: 64, section: 'empty', ownKeys: true },
    contenders: [OURS, FLOOR, PIPELINED_FLOOR, ...uncontended.slice(2)],
    goals: [faster(1.2, [FLOOR])],
  },
  {
    name: 'idle',
    title: '1,000 idle waiters in 4 processes',
    store: 'redis',
    load: { processes: 4, callers: 250, section: 'empty', idleArrivalMs: 5000 },
    // Retrying each millisecond only makes a peer's figure worse.
    contenders: everyone.filter((name) => !name.endsWith('1 ms')),
    goals: [{ of: 'commandsPerSecond', atMost: 100 }],
    warmUpMs: 5500,
    measureMs: 5000,
  },
  {
    name: 'zookeeper-hot',
    title: 'ZooKeeper, one key, 4 × 16',
    store: 'zookeeper',
    load: { ...hot, section: 'file' },
    contenders: [OURS, CURATOR, UNBATCHED],
    goals: [faster(15, [CURATOR])],
    ...JAVA,
  },
  {
    name: 'zookeeper-alone',
    title: 'ZooKeeper, uncontended',
    store: 'zookeeper',
    load: { processes: 1, callers: 1, section: 'file' },
    contenders: [OURS, CURATOR],
    goals: [faster(0.8, [CURATOR])],
    ...JAVA,
  },
  {
    name: 'network',
    title: 'One key, 4 × 16, 1 ms of delay each way',
    store: 'redis over a slow link',
    load: hot,
    contenders: [OURS, 'redis-semaphore', 'redis-semaphore, 1 ms', 'redlock, 1 ms', 'redlock-universal, 1 ms', NO_LOCK],
    goals: [faster()],
  },
  {
    name: 'shared',
    title: 'Shared, 4 × 16, a GET',
    store: 'redis',
    load: { ...hot, section: 'get' },
    contenders: [OUR_PERMITS, OUR_READERS, OURS, ...Object.keys(PEER_PERMITS)],
    goals: [
      { about: '3 permits', ours: OUR_PERMITS, ...faster(1, [OURS]) },
      { about: '3 permits', ours: OUR_PERMITS, ...faster(2, Object.keys(PEER_PERMITS)) },
      { about: 'readers', ours: OUR_READERS, ...faster(undefined, [OURS]) },
    ],
  },
  steady('distant', 'Redis', 'distant redis'),
  steady('zookeeper-distant', 'ZooKeeper', 'distant zookeeper'),
  steady('postgres-distant', 'PostgreSQL', 'distant postgres'),
  {
    name: 'many-keys',
    title: '400 free keys in one call, Redis 80 ms away',
    store: 'distant redis',
    load: { processes: 1, callers: 1, section: 'empty', keysPerCall: 400 },
    contenders: [OURS],
    // Less than a fourth round trip would take.
    goals: [{ of: 'longestWaitMs', atMost: 320 }],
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

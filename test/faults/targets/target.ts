import { Locker } from '../../../lib/core/locker.js';
import { type BackendSpec, buildBackend } from '../../conformance/backend-spec.js';
import { type FaultProxy, type ManagedServer, type Need, startProxy } from '../../support/index.js';
import type { SqlName } from '../../../scripts/servers/pool.js';
import type { FaultKind, StoreFault } from '../schedule.js';

export const NAMESPACE = 'faults';

/** A kind of lock store to run against. */
export interface Target {
  title: string;
  needs: Need[];
  /** The server that keeps the counters. No fault hits it. */
  data: SqlName;
  /** The faults that the released version does not promise to withstand. Runs that it takes part in go without. */
  notForReleased?: StoreFault[];
  start(): Promise<RunningTarget>;
}

export interface Blow {
  /** The key that the victim holds. Of several primaries, its own is hit. */
  key: string;
  /** The victim's links. */
  proxies: FaultProxy[];
  /** The links of all workers. */
  allProxies: FaultProxy[];
  /** How long a slow store takes to answer. */
  answerMs: number;
  /** Waits for as long as the fault is to last. */
  stayDown(): Promise<void>;
  /** To be called once a server is dead whose data is lost: all of it, or what it was sent since `from`. */
  forgot(from?: number): void;
}

export interface RunningTarget extends AsyncDisposable {
  /** The back end, with a direct connection. */
  spec: BackendSpec;
  /** The back end, through proxies of its own. */
  route(): Promise<{ spec: BackendSpec; proxies: FaultProxy[] }>;
  /** The store runs inside the workers: there is no link, and one frozen in the middle of a write stops them all. */
  embedded?: boolean;
  /** Each resolves when the store serves again. */
  faults: Partial<Record<StoreFault, (blow: Blow) => Promise<void>>>;
  /** Does the slow part of a fault beforehand, while nothing is aimed yet. */
  prepare?(kind: FaultKind): Promise<void>;
  /** Brings back the servers that a fault left out. */
  mend?(): Promise<void>;
  /** What the store has that belongs to a key. */
  entries(): Promise<string[]>;
}

/** A target that is one server. */
export function singleServer(
  server: ManagedServer,
  spec: BackendSpec,
  entries: () => Promise<string[]>,
): RunningTarget {
  return {
    spec,
    entries,
    async route() {
      const proxy = await startProxy(spec.address);
      return { spec: { ...spec, address: proxy.url }, proxies: [proxy] };
    },
    faults: {
      restart: (blow) => restart(server, blow),
      'store freeze': (blow) => freeze(server, blow),
      'slow store': slowDown,
    },
    [Symbol.asyncDispose]: () => server.stop(),
  };
}

export async function restart(server: ManagedServer, blow: Blow, { forgets = false } = {}): Promise<void> {
  await server.kill();
  if (forgets) blow.forgot();
  await blow.stayDown();
  await server.restart();
}

export async function freeze(server: ManagedServer, blow: Blow): Promise<void> {
  server.pause();
  await blow.stayDown();
  server.resume();
}

/** Delays each request and each answer, so a request also takes effect late. */
export async function slowDown({ allProxies, answerMs, stayDown }: Blow): Promise<void> {
  for (const proxy of allProxies) proxy.delay(answerMs / 2);
  await stayDown();
  for (const proxy of allProxies) proxy.delay(0);
}

/** The runner's own way into the store, as an operator has one. */
export async function openLocker(spec: BackendSpec, leaseMs: number): Promise<AsyncDisposable & { locks: Locker }> {
  const built = await buildBackend(spec);
  const locks = new Locker({ backend: built.backend, lease: leaseMs }, { log() {}, warn() {} });
  return { locks, [Symbol.asyncDispose]: () => locks.close().then(() => built.close?.()) };
}

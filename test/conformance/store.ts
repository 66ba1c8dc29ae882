import type { ConformanceFixture, ConformanceLink, ConformanceSpace } from 'nestjs-distributed-lock/testing';
import { type FaultProxy, type Need, startProxy, uniqueName } from '../support/index.js';
import { type BackendSpec, buildBackend } from './backend-spec.js';

/** A kind of store to test against. `describeStore` registers its tests. */
export interface Store extends Partial<Omit<ConformanceFixture, 'createSpace'>> {
  name: string;
  needs: Need[];
  start(): Promise<RunningStore>;
}

/** What a fair back end with records can be tested for, if proxies can be put in front of its servers. */
export const SERVER_ABILITIES: Store['abilities'] = [
  'outage',
  'partition',
  'silence',
  'loseReply',
  'delay',
  'traffic',
  'wipe',
  'records',
];

export interface RunningStore {
  /** The back end for a name space, with a direct connection. */
  spec(namespace: string): BackendSpec;
  countEntries(namespace: string): Promise<number>;
  /** Needed for the ability `wipe`. */
  wipe?(namespace: string): Promise<void>;
  /** Puts proxies between a back end and its servers. By default there is one, in front of `spec.address`. */
  route?(spec: BackendSpec): Promise<Route>;
  /** Replaces `route` for a store that is not reached over TCP. */
  link?(spec: BackendSpec): Promise<ConformanceLink>;
  stop?(): Promise<void>;
}

export interface Route {
  /** The back end, by way of the proxies. */
  spec: BackendSpec;
  proxies: FaultProxy[];
}

/** A name space that child processes can use too. */
export interface StoreSpace extends ConformanceSpace {
  spec: BackendSpec;
  /** A further way to the name space. Its proxies stop when the space closes. */
  route(): Promise<Route>;
}

async function routeThroughOneProxy(spec: BackendSpec): Promise<Route> {
  const proxy = await startProxy(spec.address);
  return { spec: { ...spec, address: proxy.url }, proxies: [proxy] };
}

export function trafficOf(proxies: FaultProxy[]): number {
  return proxies.reduce((sum, { bytes }) => sum + bytes.requests + bytes.replies, 0);
}

async function linkOver({ spec, proxies }: Route): Promise<ConformanceLink> {
  const built = await buildBackend(spec);
  const onAll = (act: (proxy: FaultProxy) => unknown) => async () => void (await Promise.all(proxies.map(act)));
  const disarm = onAll((proxy) => (proxy.onRequest = proxy.onReply = undefined));
  return {
    backend: built.backend,
    cut: onAll((proxy) => proxy.cut()),
    silence: onAll((proxy) => proxy.silence()),
    delay: (roundTripMs) => onAll((proxy) => proxy.delay(roundTripMs / 2))(),
    heal: onAll((proxy) => proxy.heal()),
    loseReply: onAll((proxy) => {
      proxy.onRequest = () => {
        proxy.onReply = () => {
          void disarm();
          proxy.disconnect();
        };
      };
    }),
    traffic: () => trafficOf(proxies),
    async close() {
      // First, since a driver may wait for a silent server to say goodbye.
      await onAll((proxy) => proxy.stop())();
      await built.close?.();
    },
  };
}

/** The store as the conformance suite wants it. `running` is asked only once a case runs. */
export function fixtureOf(store: Store, running: () => RunningStore): ConformanceFixture {
  return {
    abilities: ['outage', 'partition', 'silence', 'delay', 'loseReply', 'traffic', 'wipe'],
    ...store,
    createSpace(): StoreSpace {
      const server = running();
      const namespace = uniqueName('c');
      const spec = server.spec(namespace);
      const proxies: FaultProxy[] = [];
      const route = async () => {
        const made = await (server.route ?? routeThroughOneProxy)(spec);
        proxies.push(...made.proxies);
        return made;
      };
      return {
        spec,
        route,
        link: async () => await (server.link?.(spec) ?? linkOver(await route())),
        countEntries: () => server.countEntries(namespace),
        wipe: () => server.wipe!(namespace),
        close: async () => void (await Promise.all(proxies.map((proxy) => proxy.stop()))),
      };
    },
  };
}

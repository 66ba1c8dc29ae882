import type { BackendSpec } from '../../conformance/backend-spec.js';
import { runningZooKeeper } from '../../conformance/stores/zookeeper.js';
import { type ManagedServer, startProxy, startZooKeeper } from '../../support/index.js';
import { startZooKeeperEnsemble } from '../../../scripts/servers/zookeeper-ensemble.js';
import { epochOf, wipeZooKeeper } from '../../../scripts/servers/zookeeper-wipe.js';
import { type Blow, freeze, NAMESPACE, singleServer, slowDown, type Target } from './target.js';

const specOf = (address: string): BackendSpec => ({ driver: 'zookeeper', address, namespace: NAMESPACE });

async function nodesAndWatches(address: string): Promise<string[]> {
  const store = await runningZooKeeper(address);
  const { nodes, watches } = await store.entries(NAMESPACE).finally(() => store.stop!());
  // Records last until they expire.
  const ofLocks = nodes.filter((path) => !path.startsWith(`/${NAMESPACE}/%records`));
  return [...ofLocks.map((path) => `the node ${path}`), ...watches.map((path) => `a watch on ${path}`)];
}

/** All servers lose their data, and come back in a later epoch, as the manual tells an operator to arrange. */
function dataLoss(servers: ManagedServer[]) {
  const wipe = async (blow: Blow) => {
    const epoch = (await epochOf(servers[0]!)) + 1;
    await Promise.all(servers.map((server) => server.kill()));
    blow.forgot();
    for (const server of servers) wipeZooKeeper(server, epoch);
    await blow.stayDown();
    await Promise.all(servers.map((server) => server.restart()));
  };
  return { 'data loss': wipe, 'unseen restart': wipe };
}

export const zookeeper: Target = {
  title: 'ZooKeeper',
  needs: ['zookeeper-server'],
  data: 'postgres',
  notForReleased: ['data loss', 'unseen restart'],
  async start() {
    const server = await startZooKeeper();
    const target = singleServer(server, specOf(server.url), () => nodesAndWatches(server.url));
    return { ...target, faults: { ...target.faults, ...dataLoss([server]) } };
  },
};

export const ensemble: Target = {
  title: 'ZooKeeper ensemble',
  needs: ['zookeeper-server'],
  data: 'mysql',
  notForReleased: ['data loss', 'unseen restart'],
  async start() {
    const group = await startZooKeeperEnsemble();
    const { members } = group;
    return {
      spec: specOf(group.url),
      async route() {
        const proxies = await Promise.all(members.map(({ url }) => startProxy(url)));
        return { spec: specOf(proxies.map(({ url }) => url).join()), proxies };
      },
      faults: {
        ...dataLoss(members),
        'slow store': slowDown,
        async 'fail-over'() {
          await (await group.roles()).leader.kill();
          await group.roles();
        },
        async 'replica down'() {
          await (await group.roles()).followers[0]!.kill();
        },
        async restart(blow) {
          await Promise.all(members.map((member) => member.kill()));
          await blow.stayDown();
          await group.heal();
        },
        async 'store freeze'(blow) {
          await freeze((await group.roles()).leader, blow);
          await group.roles();
        },
        // The victim's own server, be it leader or follower. It goes on answering clients, who must not believe it.
        async partition({ proxies }) {
          const member = members.find((_, index) => proxies[index]!.connections > 0) ?? members[0]!;
          group.isolate(member);
          await group.roles(members.filter((other) => other !== member));
        },
      },
      mend: () => group.heal(),
      entries: () => nodesAndWatches(group.url),
      [Symbol.asyncDispose]: () => group.stop(),
    };
  },
};

import { once } from 'node:events';
import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import client from 'node-zookeeper-client';
import { addressOf, sharedServer } from '../../support/index.js';
import { type RunningStore, type Store, SERVER_ABILITIES } from '../store.js';

/** The paths that one server has watches on. It lists those on data and existence, and not those on children. */
async function watchedPaths(server: string): Promise<string[]> {
  const socket = connect(addressOf(server));
  socket.write('wchp');
  return (await text(socket)).split('\n').filter((line) => line.startsWith('/'));
}

interface RunningZooKeeper extends RunningStore {
  /** The paths of a name space's nodes, and those that are watched. */
  entries(namespace: string): Promise<{ nodes: string[]; watches: string[] }>;
}

/** The ZooKeeper servers in the connect string `address`, reached through the given driver. */
export async function runningZooKeeper(address: string, driver = 'zookeeper'): Promise<RunningZooKeeper> {
  const admin = client.createClient(address);
  admin.connect();
  await once(admin, 'connected');

  /** Children come before their parents. */
  const descendants = async (path: string): Promise<string[]> => {
    const names = await new Promise<string[]>((resolve, reject) =>
      admin.getChildren(path, (error: any, children) =>
        error && error.code !== client.Exception.NO_NODE ? reject(error) : resolve(children ?? []),
      ),
    );
    const below = names.map(async (name) => [...(await descendants(`${path}/${name}`)), `${path}/${name}`]);
    return (await Promise.all(below)).flat();
  };

  const entries = async (namespace: string) => {
    const watched = (await Promise.all(address.split(',').map(watchedPaths))).flat();
    return { nodes: await descendants(`/${namespace}`), watches: watched.filter((path) => path.includes(namespace)) };
  };

  return {
    spec: (namespace) => ({ driver, address, namespace }),
    entries,
    async countEntries(namespace) {
      const { nodes, watches } = await entries(namespace);
      return nodes.length + watches.length;
    },
    async wipe(namespace) {
      const transaction = admin.transaction();
      for (const path of await descendants(`/${namespace}`)) transaction.remove(path, -1);
      await new Promise<void>((resolve, reject) =>
        transaction.commit((error: any) => (error ? reject(error) : resolve())),
      );
    },
    stop: async () => admin.close(),
  };
}

export const abilities = SERVER_ABILITIES;

export const zookeeper: Store = {
  name: 'ZooKeeper',
  abilities,
  needs: ['zookeeper'],
  start: async () => await runningZooKeeper(await sharedServer('zookeeper')),
};

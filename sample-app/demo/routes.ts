/** A route that sells, which is also the name of its product. */
export interface Route {
  readonly name: string;
  readonly guard: string;
  /** Set if it takes a distributed lock, and so has a holder to freeze. */
  readonly lock?: 'fenced' | 'unfenced';
  readonly needs?: 'redis' | 'zookeeper' | 'rowLocks';
}

/** The route that is meant to oversell. */
export const CONTROL = 'noLock';

export const ROUTES: readonly Route[] = [
  { name: CONTROL, guard: 'nothing (the control)' },
  { name: 'redisLock', guard: 'Redis lock + fence', lock: 'fenced', needs: 'redis' },
  { name: 'redisLockUnfenced', guard: 'Redis lock', lock: 'unfenced', needs: 'redis' },
  { name: 'zkLock', guard: 'ZooKeeper lock + fence', lock: 'fenced', needs: 'zookeeper' },
  { name: 'zkLockUnfenced', guard: 'ZooKeeper lock', lock: 'unfenced', needs: 'zookeeper' },
  { name: 'dbLock', guard: 'SQL lock + fence', lock: 'fenced' },
  { name: 'dbLockUnfenced', guard: 'SQL lock', lock: 'unfenced' },
  { name: 'optimistic', guard: 'version column' },
  { name: 'pessimistic', guard: 'SELECT … FOR UPDATE', needs: 'rowLocks' },
];

/** Reads a list such as `'/noLock, redisLock'`. */
export function parseRoutes(list: string): Route[] {
  return list.split(',').map((typed) => {
    const route = ROUTES.find(({ name }) => name === typed.trim().replace(/^\//, ''));
    if (route) return route;
    const names = ROUTES.map(({ name }) => name).join(', ');
    throw new Error(`There is no route ${JSON.stringify(typed.trim())}. Expected some of: ${names}.`);
  });
}

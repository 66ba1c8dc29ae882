/** A route that sells, which is also the name of its product. */
export interface Route {
  readonly name: string;
  readonly guard: string;
  /** Whether it takes a distributed lock, and so has a holder to freeze. */
  readonly isLocked: boolean;
  readonly needs?: 'redis' | 'zookeeper' | 'rowLocks';
}

/** The route that is meant to oversell. */
export const CONTROL = 'noLock';

export const ROUTES: readonly Route[] = [
  { name: CONTROL, guard: 'nothing (the control)', isLocked: false },
  { name: 'redisLock', guard: 'Redis lock + fence', isLocked: true, needs: 'redis' },
  { name: 'redisLockUnfenced', guard: 'Redis lock', isLocked: true, needs: 'redis' },
  { name: 'zkLock', guard: 'ZooKeeper lock + fence', isLocked: true, needs: 'zookeeper' },
  { name: 'zkLockUnfenced', guard: 'ZooKeeper lock', isLocked: true, needs: 'zookeeper' },
  { name: 'dbLock', guard: 'SQL lock + fence', isLocked: true },
  { name: 'dbLockUnfenced', guard: 'SQL lock', isLocked: true },
  { name: 'optimistic', guard: 'version column', isLocked: false },
  { name: 'pessimistic', guard: 'SELECT … FOR UPDATE', isLocked: false, needs: 'rowLocks' },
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

/**
 * Each product, and the back end whose lock guards it. A route sells the product of its own name: locks on different
 * back ends do not exclude each other, so two of them must never guard the same row.
 */
export const PRODUCT_BACKENDS: ReadonlyMap<string, string | undefined> = new Map([
  ['noLock', undefined],
  ['redisLock', 'redis'],
  ['redisLockUnfenced', 'redis'],
  ['zkLock', 'zookeeper'],
  ['zkLockUnfenced', 'zookeeper'],
  ['dbLock', 'db'],
  ['dbLockUnfenced', 'db'],
  ['optimistic', undefined],
  ['pessimistic', undefined],
]);

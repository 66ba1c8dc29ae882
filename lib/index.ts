export {
  LockBackendError,
  LockDeadlockError,
  LockError,
  type LockErrorOptions,
  LockKeyError,
  LockLostError,
  LockOverloadError,
  LockTimeoutError,
  LockUsageError,
} from './common/errors.js';
export type { LockEvent, RecipeEvent } from './core/types/events.js';
export type { Fenceable, Lock } from './core/types/lock.js';
export type { LockedWork } from './core/locker.js';
export type {
  AcquireOptions,
  DistributedLockOptions,
  HoldOptions,
  InspectOptions,
  LockKeys,
  LockOptions,
} from './core/types/options.js';
export { inherit } from './core/context/inherit.js';
export { currentLock, detach } from './core/context/scope.js';
export type { Duration } from './common/values.js';
export * from './nest/index.js';
export * from './recipes/index.js';
export * from './store/index.js';

export type {
  Claim,
  ClaimInfo,
  LockBackend,
  LockKind,
  LockMode,
  LockState,
  LockStore,
  LockTarget,
  Owner,
  StoreContext,
} from './core/backend.js';
export type { ElectOptions, Leadership } from './core/election.js';
export {
  LockBackendError,
  LockError,
  type LockErrorOptions,
  LockKeyError,
  LockLostError,
  LockOverloadError,
  LockTimeoutError,
  LockUsageError,
} from './core/errors.js';
export type { LockEvent } from './core/events.js';
export type { Lock } from './core/lock.js';
export type { LockedWork } from './core/locker.js';
export type {
  AcquireOptions,
  DistributedLockOptions,
  HoldOptions,
  InspectOptions,
  LockKeys,
  LockOptions,
} from './core/options.js';
export { currentLock, detach } from './core/scope.js';
export { type SimpleLock, SimpleLockBackend } from './core/simple-backend.js';
export type { Duration } from './core/values.js';
export type { LockDecorator, LockDecoratorKey, LockDecoratorOptions } from './nest/decorator-types.js';
export { toHttpException } from './nest/http-exception.js';
export { LeaderOnly, type LeaderOnlyOptions } from './nest/leader-only.decorator.js';
export { LeaderService } from './nest/leader.service.js';
export { Locked, ReadLocked, Semaphore, WriteLocked } from './nest/lock.decorators.js';
export { type DistributedLockAsyncOptions, DistributedLockModule } from './nest/lock.module.js';
export { LockService } from './nest/lock.service.js';

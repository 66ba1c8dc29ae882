import { Inject, Optional } from '@nestjs/common';
import { LockUsageError } from '../core/errors.js';
import type { Locker } from '../core/locker.js';

/**
 * The injection token of the `LockService`, and the property that holds it on a decorated instance. It is a registered
 * symbol so that the CommonJS and ESM builds agree on it when one process loads both.
 */
export const LOCKS = Symbol.for('nestjs-distributed-lock.LockService');

/** Makes Nest give the application's `LockService` to each instance of the class that it creates. */
export function requestInjection(prototype: object): void {
  Inject(LOCKS)(prototype, LOCKS);
  // Without the module, our error says what to do, where Nest's would name only a symbol.
  Optional()(prototype, LOCKS);
}

/** Gives the service to an instance that Nest did not create. */
export function bind(instance: object, locks: Locker): void {
  Object.defineProperty(instance, LOCKS, { value: locks, configurable: true, writable: true });
}

/** The service of a decorated instance, if it has one. */
export function boundLocks(instance: unknown): Locker | undefined {
  return (instance as { [LOCKS]?: Locker } | null | undefined)?.[LOCKS];
}

/** The error for a call of `title` on an instance that has no service. */
export function unboundError(instance: unknown, title: string): LockUsageError {
  if (typeof instance !== 'object' || instance === null) {
    return new LockUsageError(
      `${title} was called without its object, so it cannot find the LockService and did not run. ` +
        'Pass it on as an arrow function, or bind it.',
    );
  }
  return new LockUsageError(
    `${title} has no LockService, so it did not run. Import DistributedLockModule.forRoot() in the application. ` +
      'If the object comes from `new`, useFactory or useValue, attach it: `lockService.attach(service)`. ' +
      'A constructor cannot call a locked method: use onModuleInit.',
  );
}

import { types } from 'node:util';
import { isObservable } from 'rxjs';

/** Whether `result` does its work only when somebody consumes it, which would be after the lock's release. */
export function isLazy(result: unknown): boolean {
  return typeof result === 'object' && (isObservable(result) || types.isGeneratorObject(result));
}

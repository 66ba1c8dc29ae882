import { types } from 'node:util';
import { isObservable } from 'rxjs';

/** Whether `result` does its work only when somebody consumes it, which would be after the lock's release. */
export function isLazy(result: unknown): boolean {
  if (typeof result !== 'object' || result === null) return false;
  // Asked with `in` first, since a strict proxy, such as an assertion of Chai's, throws when an unknown name is read.
  return ('subscribe' in result && isObservable(result)) || types.isGeneratorObject(result);
}

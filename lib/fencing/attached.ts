/** A value for each of many objects. */
export interface Attached<Owner, Value> {
  get(owner: Owner): Value | undefined;
  set(owner: Owner, value: Value): void;
}

/**
 * Like a `WeakMap`, for short-lived objects whose value refers back to them. V8's quick collector cannot free such an
 * entry of a `WeakMap`, so it would copy every finished transaction twice. Both module formats see the same values.
 */
export function attached<Owner extends object, Value>(name: string): Attached<Owner, Value> {
  const property = Symbol.for(`nestjs-distributed-lock.${name}`);
  return {
    get: (owner) => (owner as Record<symbol, Value | undefined>)[property],
    set: (owner, value) => void Object.defineProperty(owner, property, { value, configurable: true }),
  };
}

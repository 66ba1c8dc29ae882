import { redisBackend } from 'nestjs-distributed-lock/redis';
import type { BackendSpec, BuiltBackend } from '../backend-spec.js';

/** The back end opens its own clients from a URL. */
export function build({ address, namespace }: BackendSpec): BuiltBackend {
  return { backend: redisBackend(address, { prefix: namespace }) };
}

import { type LockErrorOptions, LockTimeoutError } from '../common/errors.js';

/** The rate limit had no room within `wait`. That call's work did not run. */
export class LockRateLimitError extends LockTimeoutError {
  override readonly code = 'LOCK_RATE_LIMIT';
  /** When a call that asks now would be granted, if everybody who waits stays. */
  readonly retryAfterMs: number;

  constructor(message: string, options: LockErrorOptions & { readonly retryAfterMs: number }) {
    super(message, options);
    this.retryAfterMs = options.retryAfterMs;
  }
}

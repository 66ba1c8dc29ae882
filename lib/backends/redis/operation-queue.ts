import { DueSet } from '../../store/client/collections.js';
import type { KeyClaims } from './key-claims.js';
import type { Operation } from './protocol.js';

/** These keep one call of the script short, and its arguments under the 3,999 that ElastiCache Serverless takes. */
const MOST_OPERATIONS = 128;
const MOST_CHECKS = 256;

/** A shard's operations besides enqueues and releases, from when they are due until their answer. */
export class OperationQueue {
  /** The keys that need a renewal or an audit. Its text is made as it leaves, so that it covers the latest claims. */
  readonly checks = new DueSet<KeyClaims>();
  readonly others = new DueSet<Operation>();
  /** For each call in flight, oldest first. */
  private readonly sent: Operation[][] = [];

  get hasDue(): boolean {
    return this.checks.size + this.others.size > 0;
  }

  /** The operations of the next call. */
  take(hasRoom: boolean): Operation[] {
    const operations: Operation[] = [];
    this.sent.push(operations);
    if (!hasRoom || !this.hasDue) return operations;
    operations.push(...this.others.take(MOST_OPERATIONS));
    for (const claims of this.checks.take(MOST_CHECKS)) {
      const check = claims.takeCheck();
      if (check) operations.push(check);
    }
    return operations;
  }

  /** The operations of the oldest call, which has just been answered. */
  answered(): Operation[] {
    return this.sent.shift() ?? [];
  }

  /** The link has failed. The checks stay due. */
  fail(cause: Error): void {
    for (const operation of [...this.sent.splice(0).flat(), ...this.others.take()]) operation.fail?.(cause);
  }
}

import { Line } from './line.js';
import type { OwnNode } from './own-nodes.js';
import type { Queue, Ticket } from './ticket.js';

/** A mutex or a read/write lock, as in Curator's `InterProcessMutex` and `InterProcessReadWriteLock`: just a line. */
export class LockQueue extends Line implements Queue {
  admit(ticket: Ticket, node: OwnNode): void {
    ticket.grant(node);
  }

  block(ticket: Ticket): void {
    ticket.refuse();
  }
}

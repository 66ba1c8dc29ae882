import type { ServerConnection } from './connection.js';
import { NodeCreator } from './node-creator.js';
import { isConnectionLoss } from './error.js';
import { mayDowngrade, parseQueueNode, type QueueNode } from './layout.js';
import type { ZooKeeperClaim } from './claim.js';
import { DELETED } from './holder-watch.js';
import { Listing } from './listing.js';
import type { OwnNode } from './own-nodes.js';
import { childOf } from './paths.js';
import { SyncLoop, type StoreParts } from './sync-loop.js';

/** What a queue reports. These may call back into the queue. */
export interface QueueEvents {
  /** Nothing that conflicts with the claim is ahead any more. */
  admitted(claim: ZooKeeperClaim, node: OwnNode): void;
  /** Somebody is ahead of the claim. */
  blocked(claim: ZooKeeperClaim): void;
  /** It has done all that it can for now. */
  settled?(): void;
}

/** Asking after one node costs about as much as this many names in a listing. */
const NAMES_PER_PROBE = 8;
/** Readers who stand together are checked in one round trip, up to this many. */
const MAX_READERS_PROBED = 64;

/** A queue whose front keeps changing gives way after this many requests, so that new claims get their places. */
const LOOKS_PER_STEP = 2;

function nameOf(claim: ZooKeeperClaim): string {
  return claim.node?.name ?? '';
}

function isReader(claim: ZooKeeperClaim): boolean {
  return claim.claim.mode === 'read';
}

/**
 * This process's claims among the sequential children of one node. Whatever blocks the first waiter blocks the
 * later ones too, so only the first has a watch, on the nearest node that blocks it.
 */
export class NodeQueue {
  private readonly loop: SyncLoop;
  private readonly creator: NodeCreator;
  private readonly waiting = new Set<ZooKeeperClaim>();
  /** The claims that have been neither admitted nor told that they are blocked. */
  private readonly unanswered = new Set<ZooKeeperClaim>();
  private listing = new Listing();
  private blocker: { readonly node: QueueNode; readonly stopListening: () => void } | undefined;
  private lastPlaced: { readonly id: string; readonly sequence: number } | undefined;
  /** A blocker has gone, so those that the listing shows ahead of it have probably gone too. */
  private hasMoved = false;

  constructor(
    private readonly parts: StoreParts,
    private readonly path: string,
    private readonly events: QueueEvents,
    nodesPerClaim = 1,
  ) {
    this.loop = new SyncLoop(
      parts,
      (connection) => this.step(connection).then(() => events.settled?.()),
      (error) => this.stepFailed(error),
    );
    const placed = (claim: ZooKeeperClaim): void => {
      this.waiting.add(claim);
      this.noteNeighbour(claim);
      claim.confirmBy(parts.session);
    };
    this.creator = new NodeCreator(
      parts,
      path,
      this.loop,
      { placed, blocked: (claim) => events.blocked(claim) },
      nodesPerClaim,
    );
  }

  get firstName(): string | undefined {
    return this.listing.firstName;
  }

  /** The first waiters, up to `count`, each with its entry in `Listing.leaseRooms`. */
  withLeaseRoom(count: number): Map<ZooKeeperClaim, number> {
    const found = new Map<ZooKeeperClaim, number>();
    const rooms = this.waiting.size > 0 ? this.listing.leaseRooms() : undefined;
    for (const claim of this.waiting) {
      const room = rooms?.get(nameOf(claim));
      if (room === undefined || found.size === count) break;
      found.set(claim, room);
    }
    return found;
  }

  join(claim: ZooKeeperClaim): void {
    this.creator.add(claim);
    this.unanswered.add(claim);
    this.loop.wake();
  }

  /** Removes the claim and its node, as `OwnNodes.remove` does. */
  leave(claim: ZooKeeperClaim): Promise<boolean> {
    const { node } = claim;
    claim.node = undefined;
    this.creator.delete(claim);
    this.waiting.delete(claim);
    this.unanswered.delete(claim);
    // Without this node the parent may be removed, and a new one starts its numbers again.
    if (this.lastPlaced?.id === claim.claim.id) this.lastPlaced = undefined;
    if (!node) return Promise.resolve(false);
    const removal = this.parts.nodes.remove(node);
    // There is no need to wait for the reply: whatever is asked next travels behind the delete.
    this.listing.forget(node.name);
    if (this.blocker?.node.name === node.name) this.unblock();
    if (this.waiting.size + this.creator.unplaced.size > 0) this.loop.wake();
    return removal;
  }

  /** Finds out afresh who is ahead of the first waiter, although its blocker has not moved. */
  lookAgain(): void {
    this.unblock();
    this.loop.wake();
  }

  /** Carries on with a new connection, which has no watches. The listing still holds. */
  resume(): void {
    this.unblock();
    this.hasMoved = false;
    this.loop.wake();
  }

  /** Call it when everybody has left. */
  close(): void {
    this.loop.stop();
    this.creator.close();
    this.unblock();
  }

  private async step(connection: ServerConnection): Promise<void> {
    /** Nodes that existed a moment ago. A waiter whose own node was deleted must not enter. */
    let alive: Pick<Listing, 'has'> | undefined;
    if (this.creator.unplaced.size > 0 && !this.loop.isBackingOff) {
      const children = await this.creator.place(connection, this.waiting.size);
      if (children) alive = this.adopt(children);
    }
    let looks = 0;
    for (const first of this.waiting) {
      while (this.waiting.has(first)) {
        if (this.blocker && (this.blocker.node.mode !== 'read' || !isReader(first))) return this.answerBlocked();
        const blockers = this.listing.blockersOf(nameOf(first));
        const nearest = blockers?.at(-1);
        const isFresh = alive?.has(nameOf(first)) ?? false;
        if (nearest && isFresh && this.unanswered.delete(first)) {
          this.events.blocked(first);
        } else if (blockers?.length === 0 && isFresh && first.node) {
          this.waiting.delete(first);
          this.unanswered.delete(first);
          if (this.creator.isOutOfRoom) this.loop.wake();
          this.events.admitted(first, first.node);
        } else if (++looks > LOOKS_PER_STEP && this.creator.unplaced.size > 0) {
          return this.loop.wake();
        } else if (nearest && !this.hasMoved) {
          alive = undefined;
          await this.watch(connection, nearest);
        } else {
          alive = await this.refresh(connection, blockers);
        }
      }
    }
  }

  /** The server numbers a queue's nodes without gaps, so nobody has come between two with consecutive numbers. */
  private noteNeighbour(claim: ZooKeeperClaim): void {
    const { lastPlaced } = this;
    const sequence = parseQueueNode(nameOf(claim))?.sequence ?? NaN;
    this.lastPlaced = { id: claim.claim.id, sequence };
    if (lastPlaced?.sequence === sequence - 1) claim.follows(lastPlaced.id);
  }

  private adopt(children: readonly string[]): Listing {
    this.unblock();
    this.hasMoved = false;
    this.listing = new Listing(children);
    return this.listing;
  }

  /** Finds out which of the first waiter's blockers are left, and whether its own node is. */
  private async refresh(
    connection: ServerConnection,
    blockers: QueueNode[] | undefined,
  ): Promise<Pick<Listing, 'has'>> {
    const canProbe = blockers && (blockers.length - 1) * NAMES_PER_PROBE < this.listing.size;
    if (!canProbe || blockers.some(mayDowngrade)) {
      const listing = this.adopt((await connection.children(this.path)) ?? []);
      for (const claim of this.waiting) if (!listing.has(nameOf(claim))) claim.drop(DELETED);
      return listing;
    }
    const front = this.front();
    const names = [...blockers.map(({ name }) => name), ...front.map(nameOf)];
    this.hasMoved = false;
    const stats = await Promise.all(names.map((name) => connection.stat(childOf(this.path, name))));
    const alive = new Set(names.filter((_, index) => stats[index]));
    for (const name of names) if (!alive.has(name)) this.listing.forget(name);
    for (const claim of front) if (this.waiting.has(claim) && !alive.has(nameOf(claim))) claim.drop(DELETED);
    // Only the first waiter's blockers were asked after, so the rest count as fresh only if they have no others.
    for (const name of front.slice(1).map(nameOf)) if (this.listing.blockersOf(name)?.length !== 0) alive.delete(name);
    return alive;
  }

  /** The first waiter, and the readers who would enter with it. */
  private front(): ZooKeeperClaim[] {
    const front: ZooKeeperClaim[] = [];
    for (const claim of this.waiting) {
      if (front.length > 0 && !isReader(claim)) break;
      if (front.push(claim) === MAX_READERS_PROBED || !isReader(claim)) break;
    }
    return front;
  }

  private async watch(connection: ServerConnection, node: QueueNode): Promise<void> {
    const path = childOf(this.path, node.name);
    this.unblock();
    this.hasMoved = false;
    // The event may be a change of data, so it is only a reason to look again.
    const stopListening = this.parts.session.listen(path, () => {
      this.unblock();
      this.loop.wake();
    });
    this.blocker = { node, stopListening };
    if (await connection.get(path, true)) return;
    this.listing.forget(node.name);
    this.unblock();
  }

  private unblock(): void {
    this.blocker?.stopListening();
    this.blocker = undefined;
    this.hasMoved = true;
  }

  /** A claim that is about to get its node is answered then, when the server has shown that it is well. */
  private answerBlocked(): void {
    for (const claim of this.unanswered) {
      if (!this.waiting.has(claim) && !this.creator.isOutOfRoom) return;
      this.unanswered.delete(claim);
      this.creator.untold.delete(claim);
      this.events.blocked(claim);
    }
  }

  private stepFailed(error: Error): void {
    this.unblock();
    // Waiters keep their places through a lost connection, and the next one resumes the queue.
    if (isConnectionLoss(error)) return;
    this.loop.backOff(error, this.front());
  }
}

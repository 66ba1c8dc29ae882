import { LockOverloadError, quote, toError } from '../../common/errors.js';
import type { ZooKeeperClaim } from './claim.js';
import type { ServerConnection } from './connection.js';
import { succeeds } from './error.js';
import { hasUsableSequence, MARKERS, MAX_PREFIX_LENGTH, newNodePrefix, queueOf } from './layout.js';
import { NO_ROOM, SESSION_FULL } from './node-budget.js';
import type { OwnNode } from './own-nodes.js';
import { QUIET } from './quiet-period.js';
import type { StoreParts, SyncLoop } from './sync-loop.js';

/** A listing that was asked for in the same packet as the nodes, and so shows them. */
type Preview = Promise<string[] | undefined> | undefined;

/** Gives the claims of one queue their nodes, in the order in which they came, as the session has room for them. */
export class NodeCreator {
  /** Those who have no node yet. */
  readonly unplaced = new Set<ZooKeeperClaim>();
  /** Set while the first of them waits for room. */
  isOutOfRoom = false;

  /** The unplaced claims that have not been told why they wait. */
  readonly untold = new Set<ZooKeeperClaim>();
  private readonly nodeBytes: number;
  private onRoom: (() => void) | undefined;
  private isParentKnown = false;
  /** Set while the parent's counter is used up: the czxid of the node that showed it. */
  private exhaustedAt: bigint | undefined;
  private stopListening: (() => void) | undefined;

  constructor(
    private readonly parts: StoreParts,
    private readonly path: string,
    private readonly loop: SyncLoop,
    private readonly events: Record<'placed' | 'blocked', (claim: ZooKeeperClaim) => void>,
    nodesPerClaim: number,
  ) {
    this.nodeBytes = nodesPerClaim * (parts.budget.sizeOf(path) + MAX_PREFIX_LENGTH);
  }

  add(claim: ZooKeeperClaim): void {
    this.unplaced.add(claim);
    this.untold.add(claim);
  }

  delete(claim: ZooKeeperClaim): void {
    this.unplaced.delete(claim);
    this.untold.delete(claim);
  }

  /** Makes nodes for as many as it can, behind `waiters` others. Without any, gives the parent's children just after. */
  async place(connection: ServerConnection, waiters: number): Promise<string[] | undefined> {
    const { budget, containers, quiet } = this.parts;
    if (quiet.isOn) {
      for (const claim of this.untold) claim.holdBack(QUIET);
      this.untold.clear();
      return undefined;
    }
    const batch = this.nextBatch(waiters);
    if (batch.length === 0) return undefined;
    try {
      const sent = await budget.whileSending(batch.length * this.nodeBytes, async () => {
        if (this.exhaustedAt !== undefined && !(await this.restartCounter(connection, this.exhaustedAt))) return;
        return containers.around(connection, this.path, () => this.send(connection, batch, waiters === 0));
      });
      if (sent && this.unplaced.size > 0) this.loop.wake();
      return await sent?.preview;
    } catch (error) {
      const unplaced = batch.filter((claim) => this.unplaced.has(claim));
      this.loop.backOff(toError(error), unplaced);
      return undefined;
    }
  }

  close(): void {
    this.stopListening?.();
    if (this.onRoom) this.parts.budget.stopWaiting(this.onRoom);
  }

  private nextBatch(waiters: number): ZooKeeperClaim[] {
    const { budget } = this.parts;
    const batch: ZooKeeperClaim[] = [];
    for (const claim of this.unplaced) {
      // The waiters of one queue take no more than they leave free, so that other keys can still be locked.
      if (!budget.hasRoom((waiters + batch.length) * this.nodeBytes, batch.length * this.nodeBytes)) break;
      // If another process made the parent halfway through a batch, the later nodes would overtake the earlier ones.
      if (batch.push(claim) && !this.isParentKnown) break;
    }
    this.isOutOfRoom = batch.length === 0;
    if (this.isOutOfRoom) this.waitForRoom(waiters);
    return batch;
  }

  private waitForRoom(waiters: number): void {
    const { budget } = this.parts;
    // A queue that has only used up its share goes on when its waiters move.
    if (!this.onRoom && !budget.hasRoom()) {
      this.onRoom = () => {
        this.onRoom = undefined;
        this.loop.wake();
      };
      budget.wait(this.onRoom);
    }
    for (const tracked of this.untold) {
      const { key, tryOnly } = tracked.claim;
      this.untold.delete(tracked);
      if (!tryOnly || waiters > 0 || !budget.isFull) tracked.holdBack(NO_ROOM);
      else tracked.fail(new LockOverloadError(`Cannot lock ${quote(key)}: ${SESSION_FULL}.`, { key }));
    }
  }

  private async send(
    connection: ServerConnection,
    batch: ZooKeeperClaim[],
    wantsPreview: boolean,
  ): Promise<{ preview: Preview }> {
    const { nodes } = this.parts;
    const sent = batch
      .filter((claim) => this.unplaced.has(claim))
      .map((tracked): [ZooKeeperClaim, OwnNode] => {
        const { mode, permits } = tracked.claim;
        const prefix = newNodePrefix(MARKERS[mode], mode === 'semaphore' ? permits : undefined);
        tracked.node = nodes.create(connection, this.path, prefix, tracked.content, this.nodeBytes);
        return [tracked, tracked.node];
      });
    if (sent.length === 0) return { preview: undefined };
    const preview = wantsPreview ? connection.children(this.path).catch(() => undefined) : undefined;
    let firstBad: OwnNode | undefined;
    for (const [claim, node] of sent) {
      await node.creating;
      // One that has left has taken its node along.
      if (!this.unplaced.has(claim)) continue;
      if (node.error || !hasUsableSequence(node.name)) firstBad ??= node;
      if (firstBad) {
        claim.node = undefined;
        void nodes.remove(node);
      } else {
        this.delete(claim);
        this.events.placed(claim);
      }
    }
    this.isParentKnown = !firstBad && sent.some(([, node]) => !node.error);
    if (firstBad?.error) throw firstBad.error;
    this.exhaustedAt = firstBad?.czxid;
    return { preview };
  }

  /** Nobody can join a queue whose counter is used up, so it drains. Deleting its parent then restarts the counter. */
  private async restartCounter(connection: ServerConnection, exhaustedAt: bigint): Promise<boolean> {
    this.parts.session.context.warn(
      `ZooKeeper has used up the sequence numbers under ${quote(this.path)}. New callers wait until that node has ` +
        'no children, and it is then deleted and made again.',
    );
    this.stopListening ??= this.parts.session.listen(this.path, () => this.loop.wake());
    const [children, parent] = await Promise.all([connection.children(this.path, true), connection.stat(this.path)]);
    if (children && parent && parent.czxid < exhaustedAt) {
      if (children.length > 0) {
        if (queueOf(children).length > 0) for (const claim of [...this.unplaced]) this.events.blocked(claim);
        return false;
      }
      // A child that came in between has fired the watch.
      if (!(await succeeds(connection.remove(this.path), 'NOT_EMPTY'))) return false;
    }
    this.stopListening();
    this.stopListening = this.exhaustedAt = undefined;
    return true;
  }
}

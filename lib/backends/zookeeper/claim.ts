import { type ClaimKeeper, TrackedClaim } from '../../store/client/tracked-claim.js';
import type { Claim, Owner } from '../../store/contract.js';
import { DELETED, type HolderWatch } from './holder-watch.js';
import { encodeOwner } from './layout.js';
import { type OwnNode, pathOf } from './own-nodes.js';
import type { Session } from './session.js';

/** A claim, with its nodes. */
export class ZooKeeperClaim extends TrackedClaim {
  /** The data of its nodes. */
  readonly content: Buffer;
  /** Its place in the queue, once that was asked for. */
  node: OwnNode | undefined;
  /** A semaphore's claim also has a node among the leases. */
  lease: OwnNode | undefined;
  /** How many of its requests have failed. */
  failures = 0;
  /** Set once it has ended. Resolves as `LockStore.release` must. */
  removal: Promise<void> | undefined;
  /** Set once a semaphore's claim has its permit, and gives its place up. */
  leavingMutex: Promise<unknown> | undefined;
  isBehindSomebody = false;
  stopWatching: (() => void) | undefined;

  constructor(claim: Claim, { host, pid }: Owner, keeper: ClaimKeeper<unknown>) {
    super(claim, 0, keeper);
    const permits = claim.mode === 'semaphore' ? claim.permits : undefined;
    this.content = encodeOwner({ host, pid, label: claim.label, permits });
  }

  /** Passes on how long the session is sure to last, and that the claim no longer waits for the store. */
  confirmBy({ renewedAtMonoMs, timeoutMs }: Session): void {
    this.holdBack(undefined);
    this.confirm(renewedAtMonoMs, timeoutMs);
  }

  /** A wait that ends from now on has found the key busy, even if the claim has no node yet. */
  waitBehindSomebody(session: Session): void {
    this.isBehindSomebody = true;
    this.confirmBy(session);
  }

  /** Nodes enter in the order in which they were made, so the id of the transaction that made one is a token. */
  enter(node: OwnNode, holders: HolderWatch): void {
    if (this.state === 'ended') return;
    this.stopWatching = holders.add(pathOf(node), node.czxid, () => this.drop(DELETED));
    this.grant(node.czxid);
  }
}

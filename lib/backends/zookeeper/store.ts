import { LockBackendError } from '../../common/errors.js';
import type {
  Claim,
  ClaimInfo,
  LockKind,
  LockState,
  LockStore,
  LockTarget,
  StoreContext,
} from '../../store/contract.js';
import { inBatches } from './batches.js';
import { ZooKeeperRecords } from './records/records.js';
import { DELETED, EXPIRED, HolderWatch, SHORTENED } from './holder-watch.js';
import { encodeKey } from './layout.js';
import { NodeQueue } from './node-queue.js';
import type { StoreParts } from './sync-loop.js';
import { MAX_CLAIM_BYTES, NodeBudget } from './node-budget.js';
import { ping } from './ping.js';
import { UserNodeLimits } from './user-node-limits.js';
import { OwnNodes } from './own-nodes.js';
import { Containers } from './parents.js';
import { childOf } from './paths.js';
import { QUIET, QuietPeriod } from './quiet-period.js';
import { SemaphoreQueue } from './semaphore-queue.js';
import { Session } from './session.js';
import type { Settings } from './settings.js';
import { describe, listTargets, readQueue } from './read-queue.js';
import { ZooKeeperClaim } from './claim.js';

interface OpenQueue {
  readonly queue: NodeQueue | SemaphoreQueue;
  claims: number;
}

/** Locks and semaphores on ZooKeeper, in Apache Curator's layout. */
export class ZooKeeperStore implements LockStore {
  readonly session: Session;
  readonly records: ZooKeeperRecords;
  readonly userNodeLimits: UserNodeLimits;

  private readonly root: string;
  private readonly parts: StoreParts;
  private readonly claims = new Map<Claim, ZooKeeperClaim>();
  /** The queues in use, by their key's node. */
  private readonly queues = { lock: new Map<string, OpenQueue>(), semaphore: new Map<string, OpenQueue>() };

  constructor(settings: Settings, context: StoreContext) {
    const session = new Session(settings, context);
    const containers = new Containers(settings.root);
    const budget = new NodeBudget(session, settings.chroot, MAX_CLAIM_BYTES);
    const holders = new HolderWatch(session);
    const { lock, semaphore } = this.queues;
    const resumeAll = (): void => [...lock.values(), ...semaphore.values()].forEach(({ queue }) => queue.resume());
    this.session = session;
    this.root = settings.root;
    this.records = new ZooKeeperRecords(session, settings.root);
    this.userNodeLimits = new UserNodeLimits(session, settings.chroot, holders);
    this.parts = {
      session,
      containers,
      budget,
      holders,
      nodes: new OwnNodes(session, budget),
      quiet: new QuietPeriod(session, resumeAll),
      retry: settings.retry,
    };
    session.observe({
      connected: () => {
        this.confirmAll();
        resumeAll();
      },
      beat: (connection) => {
        this.confirmAll();
        containers.sweep(connection, (keyPath) => lock.has(keyPath) || semaphore.has(keyPath));
      },
      expired: () => this.dropAll(EXPIRED),
      shortened: () => this.dropAll(SHORTENED),
      needsLease: () => this.claims.size > 0,
    });
  }

  enqueue(claim: Claim): void {
    const path = this.pathOf(claim);
    const queues = this.queues[claim.kind];
    const open = queues.get(path) ?? { queue: this.openQueue(claim.kind, path), claims: 0 };
    queues.set(path, open);
    open.claims++;
    const ended = (): void => {
      tracked.stopWatching?.();
      tracked.removal = open.queue
        .leave(tracked)
        .then((wasGone) => void (wasGone && tracked.missingAtRelease(DELETED)));
      if (--open.claims > 0) return;
      queues.delete(path);
      open.queue.close();
    };
    const { owner, leaseMs } = this.session.context;
    const tracked = new ZooKeeperClaim(claim, owner, { leaseMs, ended, refresh: () => undefined });
    this.claims.set(claim, tracked);
    open.queue.join(tracked);
  }

  async release(claim: Claim): Promise<void> {
    const tracked = this.claims.get(claim);
    this.claims.delete(claim);
    tracked?.end();
    await tracked?.removal;
  }

  async inspect(target: LockTarget, withWaiters: boolean, limit?: number): Promise<LockState> {
    const connection = await this.session.reachLeader();
    const { holders, waiters } = await readQueue(connection, this.pathOf(target), target.kind);
    return {
      holders: await describe(connection, holders.slice(0, limit)),
      waiters: withWaiters ? await describe(connection, waiters) : [],
    };
  }

  async evict(target: LockTarget): Promise<ClaimInfo[]> {
    const connection = await this.session.reachLeader();
    const { holders } = await readQueue(connection, this.pathOf(target), target.kind);
    const evicted = await inBatches(holders, async (holder) => {
      const [described, wasThere] = await Promise.all([describe(connection, [holder]), connection.remove(holder.path)]);
      return wasThere ? described : [];
    });
    return evicted.flat();
  }

  async list(prefix: string): Promise<LockTarget[]> {
    return listTargets(await this.session.reachLeader(), this.root, prefix);
  }

  async ping(): Promise<void> {
    await ping(this.session, this.parts.budget, this.root, (connection, path) => connection.createContainer(path));
    if (this.parts.quiet.isOn) throw new LockBackendError(QUIET);
  }

  async close(): Promise<void> {
    // Ending the session would hand a lock to another while its holder may still be at work.
    await this.session.close(() => this.claims.size === 0);
    for (const { queue } of [...this.queues.lock.values(), ...this.queues.semaphore.values()]) queue.close();
  }

  /** A mutex or a read/write lock, as in Curator's `InterProcessMutex` and `InterProcessReadWriteLock`, is one queue. */
  private openQueue(kind: LockKind, path: string): NodeQueue | SemaphoreQueue {
    if (kind === 'semaphore') return new SemaphoreQueue(this.parts, path);
    return new NodeQueue(this.parts, path, {
      admitted: (claim, node) => claim.enter(node, this.parts.holders),
      blocked: (claim) => (claim.claim.tryOnly ? claim.refuse() : claim.waitBehindSomebody(this.session)),
    });
  }

  /** Those without a node go too, so that all queue again in their old order. */
  private dropAll(reason: string): void {
    for (const claim of [...this.claims.values()]) claim.drop(reason);
  }

  private confirmAll(): void {
    const { renewedAtMonoMs, timeoutMs } = this.session;
    for (const claim of this.claims.values()) if (claim.state === 'stored') claim.confirm(renewedAtMonoMs, timeoutMs);
  }

  private pathOf({ key }: LockTarget): string {
    return childOf(this.root, encodeKey(key));
  }
}

import type { ClaimInfo, LockBackend, StoreContext } from '../../store/contract.js';
import { toError } from '../../common/errors.js';
import { type SimpleLock, SimpleLockBackend } from '../../store/simple/simple-backend.js';
import { checkOptionNames } from '../../common/values.js';
import { type ServerConnection, Flags, NO_DATA } from './connection.js';
import { hasReason, isConnectionLoss, isPermanent, succeeds, ZooKeeperError } from './error.js';
import { DELETED, EXPIRED, HolderWatch, SHORTENED } from './holder-watch.js';
import { decodeKey, decodeOwner, encodeKey, encodeOwner } from './layout.js';
import { MAX_CLAIM_BYTES, NodeBudget, SESSION_FULL } from './node-budget.js';
import { ping } from './ping.js';
import { withParents } from './parents.js';
import { childOf } from './paths.js';
import { QUIET, QuietPeriod } from './quiet-period.js';
import { Session } from './session.js';
import { parseSettings, type Settings, type ZooKeeperBackendOptions } from './settings.js';
import { toClaimInfo } from './read-queue.js';

/** The options of `zookeeperSimpleBackend`. Its `root` is `'/simple-locks'` by default, and must be its own. */
export type ZooKeeperSimpleBackendOptions = Omit<ZooKeeperBackendOptions, 'retry'>;

/** Not a container, whose version would start again. */
function makeParent(connection: ServerConnection, path: string): Promise<unknown> {
  return connection.create(path, NO_DATA, Flags.persistent);
}

/**
 * Whoever makes the ephemeral node `<root>/<key>` holds the lock, and the others watch it.
 *
 * A delete cannot say which of the successive nodes at a path it means. So each eviction raises the root's version,
 * and an unlock goes through only at the version at which it saw its own node.
 */
class ZooKeeperSimpleLock extends SimpleLockBackend {
  override readonly type = 'zookeeper-simple';

  private readonly root: string;
  private readonly session: Session;
  private readonly holders: HolderWatch;
  private readonly budget: NodeBudget;
  private readonly quiet: QuietPeriod;
  /** Each lock that may have a node, with the way to take it out of the budget. */
  private readonly counted = new WeakMap<SimpleLock, () => void>();
  /** Each held lock, with the way to stop watching its node. */
  private readonly held = new Map<SimpleLock, () => void>();
  /** Each lock's latest unlock. These never reject. */
  private readonly removals = new WeakMap<SimpleLock, Promise<unknown>>();

  constructor(settings: Settings, context: StoreContext) {
    super();
    this.root = settings.root;
    this.session = new Session(settings, context);
    this.holders = new HolderWatch(this.session);
    this.budget = new NodeBudget(this.session, settings.chroot, MAX_CLAIM_BYTES);
    this.quiet = new QuietPeriod(this.session);
    const renewed = (): void => [...this.held.keys()].forEach((lock) => lock.renewed());
    const loseAll = (reason: string): void => [...this.held.keys()].forEach((lock) => lock.lose(reason));
    this.session.observe({
      connected: renewed,
      beat: renewed,
      expired: () => loseAll(EXPIRED),
      shortened: () => loseAll(SHORTENED),
      needsLease: () => this.held.size > 0,
    });
  }

  override sessionLease(): { sentAtMonoMs: number; leaseMs: number } {
    return { sentAtMonoMs: this.session.renewedAtMonoMs, leaseMs: this.session.timeoutMs };
  }

  async tryLock(lock: SimpleLock): Promise<bigint | undefined> {
    try {
      return await this.createNode(lock);
    } catch (error) {
      if (!isConnectionLoss(error)) this.counted.get(lock)?.();
      // A LockBackendError would tell the base class that there is no point in trying again.
      throw isPermanent(error) ? error : new Error(toError(error).message, { cause: error });
    }
  }

  async waitLock(key: string, signal: AbortSignal): Promise<void> {
    const path = this.pathOf(key);
    let wake = (): void => undefined;
    const woken = new Promise<void>((resolve) => (wake = resolve));
    const stops = [this.session.listen(path, wake), this.session.observe({ connected: wake })];
    signal.addEventListener('abort', wake);
    try {
      const connection = await this.session.reach();
      if ((await connection.get(path, true)) && !signal.aborted) await woken;
    } finally {
      signal.removeEventListener('abort', wake);
      for (const stop of stops) stop();
    }
  }

  async unlock(lock: SimpleLock): Promise<boolean> {
    this.held.get(lock)?.();
    this.held.delete(lock);
    const connection = await this.session.reach();
    // An unlock that seems slow is called again. Side by side, both would see our node, and the second would then
    // remove its successor's.
    const removal = (this.removals.get(lock) ?? Promise.resolve()).then(() => this.removeNode(connection, lock));
    this.removals.set(
      lock,
      removal.catch(() => undefined),
    );
    const wasThere = await removal;
    this.counted.get(lock)?.();
    return wasThere;
  }

  override async holderOf(key: string): Promise<ClaimInfo | undefined> {
    const node = await (await this.session.reachLeader()).get(this.pathOf(key));
    return node && toClaimInfo(node, 'exclusive');
  }

  override async evict(key: string): Promise<void> {
    const connection = await this.session.reachLeader();
    const root = await connection.get(this.root);
    const steps = [
      { type: 'remove', path: this.pathOf(key) },
      { type: 'set', path: this.root, data: root?.data },
    ] as const;
    if (root) await succeeds(connection.transaction(steps), 'NO_NODE');
  }

  override async listKeys(prefix: string): Promise<string[]> {
    const segments = (await (await this.session.reachLeader()).children(this.root)) ?? [];
    return segments.flatMap((segment) => decodeKey(segment) ?? []).filter((key) => key.startsWith(prefix));
  }

  override ping(): Promise<void> {
    return ping(this.session, this.budget, this.root, makeParent);
  }

  override close(): Promise<void> {
    return this.session.close(() => this.held.size === 0);
  }

  private async createNode(lock: SimpleLock): Promise<bigint | undefined> {
    const connection = await this.session.reach();
    const path = this.pathOf(lock.key);
    if (this.quiet.isOn) throw new Error(QUIET);
    if (this.budget.isFull) throw new ZooKeeperError('SESSION_FULL', SESSION_FULL);
    const uncount = this.budget.add(this.budget.sizeOf(path));
    this.counted.set(lock, uncount);
    const data = encodeOwner({ ...lock.process, label: lock.label, attempt: lock.owner });
    const sentAtMonoMs = this.session.clock.now();
    const node = await withParents(
      [this.root],
      '/',
      (parent) => makeParent(connection, parent),
      () => connection.create(path, data, Flags.ephemeral),
    ).catch((error) => {
      if (!hasReason(error, 'NODE_EXISTS')) throw error;
      uncount();
    });
    this.session.written(connection, sentAtMonoMs);
    if (!node) return undefined;
    const stopWatching = this.holders.add(path, node.czxid, () => lock.lose(DELETED));
    this.held.set(lock, stopWatching);
    return node.czxid;
  }

  private async removeNode(connection: ServerConnection, lock: SimpleLock): Promise<boolean> {
    const path = this.pathOf(lock.key);
    for (;;) {
      const [root, node] = await Promise.all([connection.stat(this.root), connection.get(path)]);
      if (!root || !node || decodeOwner(node.data).attempt !== lock.owner) return false;
      const removal = connection.removeIf(path, this.root, root.version);
      if (await succeeds(removal, 'BAD_VERSION')) return removal;
    }
  }

  private pathOf(key: string): string {
    return childOf(this.root, encodeKey(key));
  }
}

/**
 * The classic ZooKeeper lock: one ephemeral node, and a watch on its deletion. It is exclusive only and not fair, and
 * each release wakes every waiting process, so prefer `zookeeperBackend`.
 */
export function zookeeperSimpleBackend(
  servers: string | readonly string[],
  options: ZooKeeperSimpleBackendOptions = {},
): LockBackend {
  checkOptionNames('zookeeperSimpleBackend()', options, ['root', 'auth', 'acl']);
  const settings = parseSettings('zookeeperSimpleBackend()', servers, options, '/simple-locks');
  return {
    type: 'zookeeper-simple',
    exclusiveOnly: true,
    open: (context) => new ZooKeeperSimpleLock(settings, context).open(context),
  };
}

import { OwedReleases } from '../../store/client/owed-releases.js';
import { toError } from '../../common/errors.js';
import { type ServerConnection, Flags } from './connection.js';
import { hasReason, isConnectionLoss } from './error.js';
import type { NodeBudget } from './node-budget.js';
import { childOf } from './paths.js';
import type { Session } from './session.js';

/** An ephemeral sequential node that this process has asked for. */
export interface OwnNode {
  readonly parent: string;
  /** Unique, so that the node can be found if the reply is lost. */
  readonly prefix: string;
  readonly sessionId: bigint;
  /** Known once it is made, like `czxid`. */
  name: string;
  czxid: bigint;
  /** Set until the request has ended. It never rejects. */
  creating: Promise<void> | undefined;
  error: Error | undefined;
  uncount?: () => void;
  /** `gone` if a removal found that the node had gone already. */
  removal?: 'in flight' | 'failed' | 'done' | 'gone';
}

/** The path of a node that was made. */
export function pathOf(node: OwnNode): string {
  return childOf(node.parent, node.name);
}

/** Makes the nodes of claims, and sees to it that each is removed, however often the connection fails. */
export class OwnNodes {
  /** Set while a new connection removes what earlier ones could not. New claims would queue behind those nodes. */
  clearing: Promise<void> | undefined;

  private readonly owed: OwedReleases<OwnNode>;

  constructor(
    private readonly session: Session,
    private readonly budget: NodeBudget,
  ) {
    this.owed = new OwedReleases(session.clock, Infinity);
    session.observe({
      connected: () => this.retryRemovals(),
      beat: () => this.retryRemovals(),
      expired: () => this.owed.settleAll(),
      closing: () => this.owed.drain(),
    });
  }

  /** Sends the request. The node counts for `bytes` in the budget, from its reply until it is known to be gone. */
  create(connection: ServerConnection, parent: string, prefix: string, data: Buffer, bytes: number): OwnNode {
    const sentAtMonoMs = this.session.clock.now();
    const creating = connection.create(childOf(parent, prefix), data, Flags.ephemeral + Flags.sequential).then(
      ({ path, czxid }) => {
        node.creating = undefined;
        node.name = path.slice(path.lastIndexOf('/') + 1);
        node.czxid = czxid;
        node.uncount = this.budget.add(bytes);
        this.session.written(connection, sentAtMonoMs);
      },
      (error) => {
        node.creating = undefined;
        node.error = toError(error);
        if (isConnectionLoss(error)) node.uncount = this.budget.add(bytes);
      },
    );
    const sessionId = this.session.id;
    const node: OwnNode = { parent, prefix, sessionId, name: '', czxid: 0n, creating, error: undefined };
    return node;
  }

  /** Makes one attempt, at once if the node is known, and keeps trying later. Gives whether it had already gone. */
  async remove(node: OwnNode): Promise<boolean> {
    const attempted = this.owed.add(node);
    void this.attempt(node, new Map());
    await attempted;
    return node.removal === 'gone';
  }

  private retryRemovals(): void {
    const nodes = this.owed.take().filter(({ removal }) => removal === 'failed');
    if (nodes.length === 0) return;
    const listings: Listings = new Map();
    const clearing = Promise.all(nodes.map((node) => this.attempt(node, listings))).then(() => {
      if (this.clearing === clearing) this.clearing = undefined;
    });
    this.clearing = clearing;
  }

  private async attempt(node: OwnNode, listings: Listings): Promise<void> {
    node.removal = 'in flight';
    if (node.creating) await node.creating;
    const { connection, id, context } = this.session;
    try {
      if (node.sessionId !== id || (node.error && !isConnectionLoss(node.error))) node.removal = 'done';
      else if (connection) node.removal = (await findAndRemove(connection, node, listings)) ? 'done' : 'gone';
    } catch (error) {
      if (hasReason(error, 'NO_AUTH')) {
        context.warn(
          'ZooKeeper answered NO_AUTH to a release, so that key stays locked until this session ends. The ACL of ' +
            "a key's node must allow deleting its children.",
        );
      }
    }
    if (node.removal === 'in flight') {
      node.removal = 'failed';
      return this.owed.failed([node]);
    }
    this.owed.settle(node);
    node.uncount?.();
  }
}

/** The children of each parent that was searched for a node whose reply was lost. */
type Listings = Map<string, Promise<string[] | undefined>>;

async function findAndRemove(connection: ServerConnection, node: OwnNode, listings: Listings): Promise<boolean> {
  if (!node.name) {
    if (!listings.has(node.parent)) listings.set(node.parent, connection.children(node.parent));
    node.name = (await listings.get(node.parent))?.find((name) => name.startsWith(node.prefix)) ?? '';
  }
  return node.name !== '' && (await connection.remove(pathOf(node), -1, 'first')) === true;
}

import type { StoreContext } from '../../store/contract.js';
import { SHORTCUT_LEASES } from './leases-lua.js';
import { describeProcess, DID_NOT_LOOK, type Result } from './protocol.js';
import type { ServerLink } from './server-link.js';

/**
 * What this process remembers of a shard's meta hash. Each call of the script starts with it, so that a server that has
 * lost data hears of the leases from before.
 */
export class ShardHistory {
  /** When the server last began afresh. */
  private born = '0';
  private longestLeaseMs = 0;
  /** Whether the server has answered on this link. Until then, `born` may be that of its predecessor. */
  private isCurrent = false;
  /** Set from a failure that may have been a fail-over or a restart, until the next answer. */
  private mayHaveLostData = false;
  private lastLink: ServerLink | undefined;
  private shortcutHeader: string | undefined;
  private shortcutsUntilMonoMs = -Infinity;
  private readonly leaseMs: number;
  private readonly sender: string;

  constructor(
    private readonly context: StoreContext,
    channels: string,
  ) {
    // A tool that takes no locks must not lengthen a quiet period.
    this.leaseMs = context.takesNoLocks ? 1 : context.leaseMs;
    this.sender = `@${context.owner.id}:${this.leaseMs} ${describeProcess(context.owner)}\n${channels}`;
  }

  /** A deposed primary may still be pushing grants that its successor never saw. */
  trusts(born: string): boolean {
    return this.isCurrent && born === this.born;
  }

  /** Whether another process has a longer lease, so that this one must keep asking whether it still counts. */
  get knowsLongerLease(): boolean {
    return this.longestLeaseMs > this.context.leaseMs;
  }

  /** Where INFO names no server, judges whether it is the one from before. Call it before the first script on a link. */
  async connecting(link: ServerLink, metaKey: string): Promise<void> {
    const last = this.lastLink;
    this.isCurrent = false;
    this.shortcutsUntilMonoMs = -Infinity;
    this.shortcutHeader = undefined;
    if (link !== last && !link.facts.named) {
      const forgotScript = await link.forgotScript(metaKey);
      const mayBeReplica =
        last?.replication.needed === true &&
        !(last.facts.identity === link.facts.identity && (await last.serverStayed));
      this.mayHaveLostData ||= this.born !== '0' && (forgotScript || mayBeReplica);
    }
    this.lastLink = link;
  }

  /** The script's first argument. The last call takes this process's lease off the list. */
  header({ facts }: ServerLink, call?: 'first' | 'last'): string {
    const server = facts.named ? facts.identity : call === 'first' && this.mayHaveLostData ? '!' : '?';
    const mode = call === 'last' ? 'c' : facts.evictsExpiringKeys ? 'k' : 'e';
    return [mode, this.born, this.longestLeaseMs, this.leaseMs, server, this.sender].join(' ');
  }

  /** As `header`, for a call that only enqueues and releases. It allows shortcuts if the script has lately looked. */
  claimsHeader(link: ServerLink, sentAtMonoMs: number): string {
    if (sentAtMonoMs >= this.shortcutsUntilMonoMs || link.facts.evictsExpiringKeys) return this.header(link);
    return (this.shortcutHeader ??= `s${this.header(link).slice(1)}`);
  }

  /** Reads the first result of a call. Gives whether the server has begun afresh since the last one. */
  learn(news: Result | undefined, sentAtMonoMs: number): boolean {
    if (news === DID_NOT_LOOK) return false;
    this.mayHaveLostData = false;
    this.isCurrent = true;
    this.shortcutsUntilMonoMs = sentAtMonoMs + this.leaseMs * SHORTCUT_LEASES;
    if (typeof news !== 'string') return false;
    const [born = '0', longestLeaseMs] = news.split(' ');
    const isReborn = this.born !== '0' && this.born !== born;
    this.shortcutHeader = undefined;
    this.born = born;
    this.longestLeaseMs = Number(longestLeaseMs);
    return isReborn;
  }
}

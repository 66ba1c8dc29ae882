import { timeLimit } from '../../store/clock.js';
import type { ConnectionSettings } from './connection.js';

/** Why a link to a primary that nobody vouches for has ended. */
export class CutOffError extends Error {
  constructor() {
    super(
      'no replica answers this Redis primary, and the sentinels or Cluster primaries miss it or do not confirm that ' +
        'it still is one, so it may have been replaced',
    );
  }
}

/** Asks one sentinel, or one primary of a Cluster, whether the link's server is still a primary. */
export type Voter = (signal: AbortSignal) => Promise<boolean>;

/** What `PrimaryCheck` needs of its link. */
interface CheckedLink {
  readonly settings: ConnectionSettings;
  readonly replication: { catchUp(metaKey: string): Promise<boolean> };
  readonly failure: Error | undefined;
  readonly onFailure: Set<(cause: Error) => void>;
  fail(cause: unknown): Error;
}

/**
 * A primary that is cut off from its peers goes on renewing locks that its successor gives away. So under Sentinel and
 * on a Cluster, a holder's renewal counts only once the server is known not to have been replaced before it.
 */
export class PrimaryCheck {
  private latest: { readonly askedAtMonoMs: number; readonly isConfirmed: Promise<boolean> } | undefined;

  constructor(
    private readonly link: CheckedLink,
    private readonly voters: () => Voter[],
  ) {}

  /** Gives the time from which an answered renewal counts. If it does not count, ends the link and gives `undefined`. */
  async confirm(metaKey: string, sentAtMonoMs: number): Promise<number | undefined> {
    const { clock, silenceMs } = this.link.settings;
    // A replica that acknowledges a later write has not been promoted.
    const byReplica = this.link.replication.catchUp(metaKey).then((caughtUp) => (caughtUp ? sentAtMonoMs : undefined));
    if ((await timeLimit(clock, silenceMs / 2, byReplica)) !== undefined) return sentAtMonoMs;
    const byVote = this.vote().then((atMonoMs) => atMonoMs && Math.min(atMonoMs, sentAtMonoMs));
    const atMonoMs = await Promise.race([byReplica.then((at) => at ?? byVote), byVote.then((at) => at ?? byReplica)]);
    if (atMonoMs === undefined) this.link.fail(new CutOffError());
    return atMonoMs;
  }

  /** Gives a recent time at which the voters still named this server, or `undefined`. Callers share a vote. */
  async vote(): Promise<number | undefined> {
    const { clock, silenceMs } = this.link.settings;
    if (this.link.failure) return undefined;
    if (!this.latest || clock.now() - this.latest.askedAtMonoMs > silenceMs / 2) {
      this.latest = { askedAtMonoMs: clock.now(), isConfirmed: this.askVoters() };
    }
    const { askedAtMonoMs, isConfirmed } = this.latest;
    return (await isConfirmed) ? askedAtMonoMs : undefined;
  }

  /** Half is enough, since a fail-over needs more than half. */
  private async askVoters(): Promise<boolean> {
    const voters = this.voters();
    const ending = new AbortController();
    const end = (): void => ending.abort();
    let missing = Math.ceil(voters.length / 2);
    this.link.onFailure.add(end);
    await new Promise((resolve) => {
      ending.signal.addEventListener('abort', resolve);
      const ask = async (voter: Voter): Promise<void> => {
        // A signal of its own, since Node warns of more than ten listeners on one.
        if ((await voter(AbortSignal.any([ending.signal])).catch(() => false)) && --missing === 0) end();
      };
      void Promise.all(voters.map(ask)).then(end);
    });
    this.link.onFailure.delete(end);
    return missing <= 0;
  }
}

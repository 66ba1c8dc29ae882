import { LockBackendError } from '../../common/errors.js';
import type { ClaimRequest } from '../../store/client/driver.js';
import { isWrongType } from './errors.js';
import { type ClaimData, dataOf, type RedisClaim } from './key-claims.js';
import { type Operation, OPERATIONS, type Reply } from './protocol.js';
import type { ServerLink } from './server-link.js';
import type { ShardHistory } from './shard-history.js';

/**
 * A claim that found its key free at most this long ago is freed with a plain HDEL, which costs far less than a script.
 * The limit bounds both the chance that somebody has queued since, and the extra round trip that they then wait for.
 */
const PLAIN_RELEASE_MS = 5;

type Request = ClaimRequest<ClaimData>;

/** The script has no shortcut for a queue of readers or permits, and trying one costs a tenth more. */
function isAmongSharers(tracked: RedisClaim): boolean {
  const { mode } = tracked.claim;
  return (
    (mode === 'read' || mode === 'semaphore') && dataOf(tracked).claims.all.size > (tracked.state === 'ended' ? 0 : 1)
  );
}

/** Turns a shard's requests into Redis commands. */
export class ShardSender {
  /** Set once calls are to name the expiry index. */
  indexKey: string | undefined;
  /** The last request that began with a plain HDEL. No later one may overtake the script that may have to follow it. */
  sentAlone: Request | undefined;

  constructor(
    private readonly metaKey: string,
    private readonly history: ShardHistory,
  ) {}

  /** `hasClaims` says that the shard has claims besides those that it releases, whose requests must not be held up. */
  send(link: ServerLink, request: Request, operations: readonly Operation[], hasClaims: boolean): Promise<Reply> {
    const { releases, sentAtMonoMs } = request;
    const only = releases.length === 1 && operations.length === 0 && !hasClaims ? releases[0] : undefined;
    if (!only || sentAtMonoMs - dataOf(only).foundFreeAtMonoMs > PLAIN_RELEASE_MS) {
      return this.runScript(link, request, operations);
    }
    this.sentAlone = request;
    // The field is gone if somebody has queued meanwhile. The script also explains a loss or a refusal.
    const askScript = (): Promise<Reply> => this.runScript(link, request, operations);
    return link.commands.callWithText('hdel', [dataOf(only).claims.key, `=${only.claim.id}`]).then(
      (removed) => (removed === 1 ? removed : askScript()),
      (error: Error) => {
        if (!(error instanceof LockBackendError)) throw error;
        // A proxy may answer with any error although the HDEL has run.
        only.releaseRepeated ||= !isWrongType(error);
        return askScript();
      },
    );
  }

  private runScript(link: ServerLink, request: Request, operations: readonly Operation[]): Promise<Reply> {
    const { releases, enqueues, sentAtMonoMs } = request;
    const first = releases[0] ?? enqueues[0];
    const triesShortcuts = first !== undefined && operations.length === 0 && !isAmongSharers(first);
    const keys = [this.metaKey];
    const args = [triesShortcuts ? this.history.claimsHeader(link, sentAtMonoMs) : this.history.header(link)];
    for (const tracked of releases) {
      keys.push(dataOf(tracked).claims.key);
      args.push(OPERATIONS.release(tracked.claim.id));
    }
    for (const tracked of enqueues) {
      const data = dataOf(tracked);
      data.claimsAtEnqueue = data.claims.all.size;
      keys.push(data.claims.key);
      args.push(OPERATIONS.enqueue(tracked.claim));
    }
    for (const { key, text } of operations) {
      keys.push(key);
      args.push(text);
    }
    if (this.indexKey) keys.push(this.indexKey);
    return link.run(keys, args, sentAtMonoMs);
  }
}

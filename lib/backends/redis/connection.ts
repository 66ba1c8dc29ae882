import { Command, Redis, type RedisOptions } from 'ioredis';
import { SilenceWatch } from '../../store/client/silence-watch.js';
import type { Clock } from '../../store/clock.js';
import { readError } from './errors.js';
import { SocketErrors } from './socket-errors.js';

/** Left to itself, ioredis queues and resends commands, which would replay claims that their callers have given up. */
export const SINGLE_USE: RedisOptions = {
  lazyConnect: true,
  keyPrefix: '',
  retryStrategy: null,
  reconnectOnError: null,
  enableOfflineQueue: false,
  enableReadyCheck: false,
  enableAutoPipelining: false,
  autoResendUnfulfilledCommands: false,
  showFriendlyErrorStack: false,
  stringNumbers: false,
  commandTimeout: undefined,
  socketTimeout: undefined,
  disconnectTimeout: 0,
  role: 'master',
  sentinelRetryStrategy: () => null,
  failoverDetector: false,
  // ioredis would otherwise move a live connection to another server without telling us.
  maintNotifications: 'disabled',
};

const AS_TEXT = { replyEncoding: 'utf8' } as const;

/**
 * How long one sentinel or Cluster node gets to say where the primary is, after `misses` rounds in which none did. It
 * starts short, as the first that is asked may have died with the primary, and grows, or a slow link would never connect.
 */
export function discoveryMs(misses: number, silenceMs: number): number {
  return Math.min(1000 * 2 ** misses, 2 * silenceMs);
}

/** What a connection needs besides its client. */
export interface ConnectionSettings {
  readonly clock: Clock;
  readonly isCluster: boolean;
  /** A server that leaves a request unanswered this long counts as gone. */
  readonly silenceMs: number;
}

/** One connection that is never made again. It reports when it breaks or falls silent, and its errors hold no password. */
export class RedisConnection {
  private readonly socketErrors = new SocketErrors();
  private readonly silence: SilenceWatch;
  private unanswered = 0;

  constructor(
    readonly client: Redis,
    private readonly settings: ConnectionSettings,
    onFailure: (cause: Error, isSilent?: boolean) => void,
  ) {
    // ioredis's own `socketTimeout` would blame the server whenever this process has stalled.
    const progress = (): number | undefined => (this.unanswered > 0 ? client.stream.bytesRead : undefined);
    this.silence = new SilenceWatch(settings.clock, settings.silenceMs, progress, (cause) => onFailure(cause, true));
    this.socketErrors.follow(client);
    client.on('error', (error) => onFailure(this.explain(error)));
    client.on('end', () => onFailure(new Error('the connection was closed')));
    // The login is a request too. Asking the sentinels, which comes before it, has a time limit of its own.
    client.once('connect', () => void this.expect(new Promise((resolve) => client.once('ready', resolve))));
    // Node hands a chunk straight over only if a listener came through `on`. ioredis prepends its own, which costs each
    // reply a pass through the stream's buffer and one more tick.
    client.once('ready', () => client.stream.on('data', () => undefined));
  }

  get address(): string {
    return `${this.client.stream.remoteAddress}:${this.client.stream.remotePort}`;
  }

  connect(): Promise<void> {
    return this.client.connect().catch((error: unknown) => Promise.reject(this.explain(error)));
  }

  call<Reply>(command: string, args: (string | Buffer | number)[] = []): Promise<Reply> {
    return this.expect(this.client.call(command, ...args)) as Promise<Reply>;
  }

  /** As `call`, for the requests that every lock makes. It spares ioredis flattening and converting the arguments. */
  callWithText<Reply>(name: string, args: string[]): Promise<Reply> {
    // A client from another copy of ioredis takes only that copy's commands.
    if (!(this.client instanceof Redis)) return this.call(name, args);
    const command = new Command(name, [], AS_TEXT);
    command.args = args;
    return this.expect(this.client.sendCommand(command) as Promise<unknown>) as Promise<Reply>;
  }

  close(): void {
    this.silence.stop();
    this.unanswered = -Infinity;
    this.client.disconnect();
  }

  private expect(reply: Promise<unknown>): Promise<unknown> {
    this.unanswered++;
    this.silence.start();
    return reply.then(this.onReply, this.onError);
  }

  private readonly onReply = (reply: unknown): unknown => {
    this.unanswered--;
    return reply;
  };

  private readonly onError = (error: unknown): never => {
    this.unanswered--;
    throw this.explain(error);
  };

  private explain(thrown: unknown): Error {
    return readError(this.socketErrors.explain(thrown), this.settings.isCluster);
  }
}

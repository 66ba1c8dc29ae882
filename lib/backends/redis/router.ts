import { inspect } from 'node:util';
import type { Redis } from 'ioredis';
import { discoveryMs, redact } from './clients.js';
import { Link, type LinkSettings } from './link.js';

/** Finds the server that has a key. */
export interface Router {
  /** Whether buckets may live on different servers. */
  readonly sharded: boolean;
  /** A ready link to the primary that serves `key`. */
  linkFor(key: string | Buffer): Promise<Link>;
  /** A ready link to each primary. */
  allLinks(): Promise<Link[]>;
  /** `link` answered a script with an error, perhaps because it is no longer the place for the key. */
  suspect(link: Link, cause: Error): void;
  /** A driver's error, fit to be shown. */
  explain(thrown: unknown): Error;
  close(): void;
}

/** The error of a request that comes after `close`. */
export const closedError = (): Error => new Error('the connection was closed at shutdown');

/** The keys of a type that match `pattern`, on every primary. */
export async function scanAll(router: Router, pattern: string, type: 'hash' | 'string'): Promise<string[]> {
  try {
    const found = await Promise.all((await router.allLinks()).map((link) => link.scan(pattern, type)));
    return [...new Set(found.flat())];
  } catch (error) {
    throw router.explain(error);
  }
}

/** For one primary, at a fixed address or behind Sentinel. */
export class SingleRouter implements Router {
  readonly sharded = false;
  private link: Link | undefined;
  private misses = 0;
  private closed = false;

  constructor(
    private readonly template: Redis,
    private readonly settings: LinkSettings,
  ) {}

  linkFor(): Promise<Link> {
    if (this.closed) return Promise.reject(closedError());
    if (!this.link || this.link.spent) {
      this.misses = this.link?.failure?.message.startsWith('All sentinels are unreachable') ? this.misses + 1 : 0;
      const sentinelCommandTimeout = discoveryMs(this.misses, this.settings.silenceMs);
      this.link = new Link((options) => this.template.duplicate({ ...options, sentinelCommandTimeout }), this.settings);
    }
    return this.link.ready;
  }

  async allLinks(): Promise<Link[]> {
    return [await this.linkFor()];
  }

  /** A new connection asks DNS or the sentinels again. */
  suspect(link: Link, cause: Error): void {
    link.fail(cause);
  }

  explain(thrown: unknown): Error {
    const error = redact(thrown);
    if (!/^(MOVED|CROSSSLOT) /.test(error.message)) return error;
    return new Error('CROSSSLOT this server is a node of a Redis Cluster, so the back end needs an ioredis Cluster');
  }

  /** The driver's options hold the password. */
  [inspect.custom](): string {
    return '[Redis connections]';
  }

  close(): void {
    this.closed = true;
    this.link?.fail(closedError());
  }
}

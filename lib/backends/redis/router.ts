import type { Redis } from 'ioredis';
import { redact, singleUseOptions } from './clients.js';
import { Link, type LinkSettings } from './link.js';

/** Finds the server that has a key. */
export interface Router {
  /** Whether buckets may live on different servers. */
  readonly sharded: boolean;
  /** A ready link to the primary that serves `key`. */
  linkFor(key: string): Promise<Link>;
  /** A ready link to each primary. */
  allLinks(): Promise<Link[]>;
  /** `link` answered a script with an error, perhaps because it is no longer the place for the key. */
  suspect(link: Link, cause: Error): void;
  close(): void;
}

/** The error of a request that comes after `close`. */
export const closedError = (): Error => new Error('the connection was closed at shutdown');

/** The keys that match `pattern`, on every primary. */
export async function scanAll(router: Router, pattern: string): Promise<string[]> {
  try {
    const found = await Promise.all((await router.allLinks()).map((link) => link.scan(pattern)));
    return [...new Set(found.flat())];
  } catch (error) {
    throw redact(error);
  }
}

/** For one primary, at a fixed address or behind Sentinel. */
export class SingleRouter implements Router {
  readonly sharded = false;
  private link: Link | undefined;
  private closed = false;

  constructor(
    private readonly template: Redis,
    private readonly settings: LinkSettings,
  ) {}

  linkFor(): Promise<Link> {
    if (this.closed) return Promise.reject(closedError());
    if (!this.link || this.link.failure) {
      this.link = new Link(() => this.template.duplicate(singleUseOptions(this.settings.silenceMs)), this.settings);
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

  close(): void {
    this.closed = true;
    this.link?.fail(closedError());
  }
}

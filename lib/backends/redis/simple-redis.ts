import { setTimeout as sleep } from 'node:timers/promises';
import type { ClaimInfo, LockBackend, StoreContext } from '../../core/backend.js';
import { SimpleLockBackend, type SimpleLock } from '../../core/simple-backend.js';
import { checkOptionNames } from '../../core/values.js';
import { readSource, redact, type RedisSource, type Template } from './clients.js';
import { makeRouter } from './cluster-router.js';
import { escapeGlob } from './layout.js';
import { silenceMsOf, type Link } from './link.js';
import { readPrefix } from './redis-backend.js';
import { ReplicaPolicy } from './replication.js';
import { scanAll, type Router } from './router.js';

/** The options of `redisSimpleBackend`. */
export interface RedisSimpleBackendOptions {
  /** Starts every key. `''` meets redlock, and `'mutex:'` meets redis-semaphore. Default: `'nestjs-lock:simple:'`. */
  readonly prefix?: string;
}

/** The value is the owner, the server's time, and a description as JSON. */
const TRY_LUA = `
local time = redis.call('TIME')
local since = string.format('%.0f', time[1] * 1000 + time[2] / 1000)
return redis.call('SET', KEYS[1], ARGV[1] .. ' ' .. since .. ' ' .. ARGV[3], 'NX', 'PX', ARGV[2])`;

const IF_OWNER_LUA = `
if string.sub(redis.call('GET', KEYS[1]) or '', 1, #ARGV[1] + 1) ~= ARGV[1] .. ' ' then return 0 end`;
const UNLOCK_LUA = `${IF_OWNER_LUA} return redis.call('DEL', KEYS[1])`;
const RENEW_LUA = `${IF_OWNER_LUA} return redis.call('PEXPIRE', KEYS[1], ARGV[2])`;

/** The same scale as the fair back end's tokens, so that they keep rising when a key moves there. */
const TOKEN_LUA = `
local time = redis.call('TIME')
local last = tonumber(redis.call('HGET', KEYS[1], 'token') or 0)
local token = string.format('%.0f', math.max(last + 1, time[1] * 1000000 + time[2]))
redis.call('HSET', KEYS[1], 'token', token)
return token`;

/** Longer than any lock key may be, so that none can meet it. */
const TOKEN_KEY = 'nestjs-lock:token'.padEnd(513, '.');

/** The classic Redis lock: `SET key owner NX PX`. */
class RedisSimpleLock extends SimpleLockBackend {
  override readonly type = 'redis-simple';
  private readonly router: Router;

  constructor(
    template: Template,
    private readonly prefix: string,
    context: StoreContext,
  ) {
    super();
    this.router = makeRouter(template, {
      channel: undefined,
      silenceMs: silenceMsOf(context),
      replicas: new ReplicaPolicy(0),
      onNews: () => undefined,
      warn: (message) => context.warn(message),
    });
  }

  async tryLock({ key, owner, leaseMs, process, label }: SimpleLock): Promise<bigint | undefined> {
    const description = JSON.stringify({ host: process.host, pid: process.pid, label });
    if ((await this.eval(TRY_LUA, key, owner, String(leaseMs), description)) === null) return undefined;
    // A call of its own, as the counter has another slot on a Cluster. If the lease ends first, the token goes unused.
    return BigInt((await this.eval(TOKEN_LUA, TOKEN_KEY)) as string);
  }

  /** Other libraries announce no release, so there is nothing to listen to. */
  async waitLock(_key: string, signal: AbortSignal): Promise<void> {
    await sleep(10 + Math.random() * 30, undefined, { signal });
  }

  async unlock({ key, owner }: SimpleLock): Promise<boolean> {
    return (await this.eval(UNLOCK_LUA, key, owner)) === 1;
  }

  override async renew({ key, owner, leaseMs }: SimpleLock): Promise<boolean> {
    return (await this.eval(RENEW_LUA, key, owner, String(leaseMs))) === 1;
  }

  override async holderOf(key: string): Promise<Omit<ClaimInfo, 'mode'> | undefined> {
    const value = (await this.eval("return redis.call('GET', KEYS[1])", key)) as string | null;
    if (value === null) return undefined;
    const [, since, description] = /^\S+ (\d+) (\{"host".*\})$/s.exec(value) ?? [];
    if (description === undefined)
      return { host: 'another library', pid: undefined, label: undefined, since: new Date() };
    const { host, pid, label } = JSON.parse(description) as ClaimInfo;
    return { host, pid, label, since: new Date(Number(since)) };
  }

  override async evict(key: string): Promise<void> {
    await this.eval("return redis.call('DEL', KEYS[1])", key);
  }

  override async listKeys(start: string): Promise<string[]> {
    const names = await scanAll(this.router, `${escapeGlob(this.prefix + start)}*`);
    return names.map((name) => name.slice(this.prefix.length)).filter((key) => key !== TOKEN_KEY);
  }

  override async ping(): Promise<void> {
    await this.eval("return redis.call('HDEL', KEYS[1], '-')", TOKEN_KEY);
  }

  override close(): Promise<void> {
    this.router.close();
    return Promise.resolve();
  }

  private async eval(source: string, key: string, ...args: string[]): Promise<unknown> {
    let link: Link | undefined;
    try {
      link = await this.router.linkFor(this.prefix + key);
      return await link.eval(source, this.prefix + key, ...args);
    } catch (error) {
      const cause = redact(error);
      if (link) this.router.suspect(link, cause);
      throw cause;
    }
  }
}

/**
 * The classic `SET key owner NX PX` lock, which excludes redlock and redis-semaphore holders of the same Redis key. It is
 * exclusive only, it polls, and it is not fair: use it to move from those libraries, and `redisBackend` otherwise.
 */
export function redisSimpleBackend(source: RedisSource, options: RedisSimpleBackendOptions = {}): LockBackend {
  checkOptionNames('redisSimpleBackend()', options, ['prefix']);
  const template = readSource(source);
  const prefix = readPrefix(options.prefix ?? 'nestjs-lock:simple:', template.options.keyPrefix);
  return {
    type: 'redis-simple',
    exclusiveOnly: true,
    open: (context) => new RedisSimpleLock(template, prefix, context).open(context),
  };
}

import { admits } from '../../lib/store/admission.js';
import type { Claim, LockState, LockTarget } from '../../lib/store/contract.js';
import type { RecordContent, RecordSnapshot, StoredRecord, WriteOutcome } from '../../lib/store/records.js';
import { EPOCH_MS, HOST, type World } from './world.js';

/** What the store can tell a process unasked. Each message takes the process's current connection, or is lost. */
export interface Client {
  readonly pid: number;
  granted(id: string, token: bigint): void;
  evicted(id: string): void;
  changed(key: string): void;
}

export type Status = 'gone' | 'waits' | 'held back' | bigint;

type Wish = Pick<Claim, 'id' | 'key' | 'kind' | 'mode' | 'permits' | 'tryOnly' | 'label'>;

interface Stored {
  readonly claim: Wish;
  readonly client: Client;
  expiresAt: number;
  token?: bigint;
}

const nameOf = ({ kind, key }: LockTarget) => `${kind} ${key}`;

/** A model of a store that keeps the contracts of claims and records. Its clock is true time. */
export class Server {
  readonly queues = new Map<string, Stored[]>();
  readonly watches = new Map<string, Set<Client>>();
  private readonly records = new Map<string, StoredRecord>();
  private lastToken = 0n;
  private pausedUntil = 0;

  constructor(
    private readonly world: World,
    private readonly leaseMs: number,
    private readonly onExpiry: (key: string) => void,
  ) {}

  enqueue(claim: Wish, client: Client): Status {
    if (this.find(claim)) return this.renew(claim);
    const queue = this.queues.get(nameOf(claim)) ?? [];
    const isFree = queue.every(({ token }) => token) && admits(claim, queue.length, queue[0]?.claim.mode);
    if (claim.tryOnly && !isFree) return 'gone';
    const stored: Stored = { claim, client, expiresAt: this.world.now + this.leaseMs };
    this.queues.set(nameOf(claim), [...queue, stored]);
    this.expireInTime(stored);
    this.admit(claim, stored);
    return this.statusOf(stored);
  }

  renew(claim: Wish): Status {
    const stored = this.find(claim);
    if (!stored) return 'gone';
    stored.expiresAt = this.world.now + this.leaseMs;
    return this.statusOf(stored);
  }

  /** Gives whether the claim was there. */
  release(claim: Wish): boolean {
    const stored = this.find(claim);
    if (!stored) return false;
    const rest = this.queues.get(nameOf(claim))!.filter((other) => other !== stored);
    if (rest.length > 0) this.queues.set(nameOf(claim), rest);
    else this.queues.delete(nameOf(claim));
    this.admit(claim);
    return true;
  }

  /** The id of the claim directly ahead of a waiting one, if both are of one client. */
  neighbourOf(claim: Wish): string | undefined {
    const queue = this.queues.get(nameOf(claim)) ?? [];
    const at = queue.findIndex((stored) => stored.claim.id === claim.id);
    const [ahead, stored] = [queue[at - 1], queue[at]];
    return ahead && !stored!.token && ahead.client === stored!.client ? ahead.claim.id : undefined;
  }

  inspect(target: LockTarget): LockState {
    const state: LockState = { holders: [], waiters: [] };
    for (const { claim, client, token } of this.queues.get(nameOf(target)) ?? []) {
      const info = { mode: claim.mode, label: claim.label, host: HOST, pid: client.pid, since: new Date(EPOCH_MS) };
      state[token ? 'holders' : 'waiters'].push(info);
    }
    return state;
  }

  /** How long the granted claim with this token would last without a renewal. */
  leftMs(token: bigint): number | undefined {
    const stored = [...this.queues.values()].flat().find((each) => each.token === token);
    return stored && stored.expiresAt - this.world.now;
  }

  evict(target: LockTarget): void {
    for (const { claim, client, token } of (this.queues.get(nameOf(target)) ?? []).filter(({ token }) => token)) {
      this.world.record({ type: 'taken', key: claim.key, token: String(token), why: 'evicted' });
      client.evicted(claim.id);
      this.release(claim);
    }
  }

  /** Loses all data. A store that `pauses` grants nothing for a lease, so that no holder is excused. */
  forget(pauses: boolean): void {
    for (const { claim, token } of pauses ? [] : [...this.queues.values()].flat()) {
      if (token) this.world.record({ type: 'taken', key: claim.key, token: String(token), why: 'forgot' });
    }
    this.queues.clear();
    this.records.clear();
    if (!pauses) return;
    this.pausedUntil = this.world.now + this.leaseMs;
    this.world.after(this.leaseMs, () => this.queues.forEach((queue) => this.admit(queue[0]!.claim)));
  }

  read(key: string): RecordSnapshot {
    const nowMs = EPOCH_MS + Math.floor(this.world.now);
    const record = this.records.get(key);
    return { record: record && record.expiresAtMs > nowMs ? record : undefined, nowMs };
  }

  write(key: string, expected: StoredRecord | undefined, { value, ttlMs }: RecordContent): WriteOutcome {
    const { record: current, nowMs } = this.read(key);
    if (current?.version !== expected?.version) return { written: false, record: current, nowMs };
    const record = { value, version: ++this.lastToken, writtenAtMs: nowMs, expiresAtMs: nowMs + ttlMs };
    this.records.set(key, record);
    for (const client of this.watches.get(key) ?? []) client.changed(key);
    return { written: true, record, nowMs };
  }

  list(prefix: string): string[] {
    return [...this.records.keys()].filter((key) => key.startsWith(prefix));
  }

  watch(key: string, client: Client): void {
    this.watches.set(key, (this.watches.get(key) ?? new Set<Client>()).add(client));
  }

  private find(claim: Wish): Stored | undefined {
    return this.queues.get(nameOf(claim))?.find((stored) => stored.claim.id === claim.id);
  }

  private statusOf({ token }: Stored): Status {
    return token ?? (this.world.now < this.pausedUntil ? 'held back' : 'waits');
  }

  private expireInTime(stored: Stored): void {
    this.world.after(stored.expiresAt - this.world.now + 0.001, () => {
      if (this.find(stored.claim) !== stored) return;
      if (stored.expiresAt > this.world.now) return this.expireInTime(stored);
      if (stored.token) {
        this.world.record({ type: 'expired', key: stored.claim.key, token: String(stored.token) });
        this.onExpiry(stored.claim.key);
      }
      this.release(stored.claim);
    });
  }

  /** The `asker` hears of its grant in the reply. */
  private admit(target: LockTarget, asker?: Stored): void {
    if (this.world.now < this.pausedUntil) return;
    const queue = this.queues.get(nameOf(target)) ?? [];
    for (const [ahead, stored] of queue.entries()) {
      if (stored.token) continue;
      if (!admits(stored.claim, ahead, queue[0]!.claim.mode)) return;
      stored.token = ++this.lastToken;
      if (stored !== asker) stored.client.granted(stored.claim.id, stored.token);
    }
  }
}

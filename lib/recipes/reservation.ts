import { randomBytes } from 'node:crypto';
import { describeValue, LockLostError, LockUsageError, quote, toError } from '../common/errors.js';
import { checkKey } from '../common/keys.js';
import type { Duration } from '../common/values.js';
import { currentScope } from '../core/context/scope.js';
import { type StandIn, type Transaction, transactionsIn } from '../core/holding/transaction.js';
import { FENCE_LOCK, type Fenceable, type Lock } from '../core/types/lock.js';
import { TRUSTED_SHARE } from '../store/clock.js';
import { parseLifetime } from './shared/options.js';
import type { RecipeCall } from './shared/recipe-call.js';
import { type Change, decode, digest, type RecordView, REMOVAL, type Updated } from './shared/record-view.js';

/** A key that is held for a time, by whoever has the ticket. No process needs to stay alive for it. */
export interface Reservation extends Fenceable {
  readonly key: string;
  /** Text of letters, digits and `._-` that `resume` takes. It shows the key, and cannot be guessed. */
  readonly ticket: string;
  /** The fencing token. It rises from one reservation of the key to the next. */
  readonly token: bigint;
  /** When it ends by the store's clock, as far as this object has heard. */
  readonly expiresAt: Date;
  /** Makes it last at least `duration` from now. Rejects with `LockLostError` if it has ended. */
  extend(duration: Duration): Promise<void>;
  /**
   * Frees the key, unless the reservation has ended. Rejects with `LockBackendError` if the store is unreachable. Once it
   * has fenced, a release inside a transaction takes effect when that ends.
   */
  release(): Promise<void>;
}

/** The record of a reservation. It has only a hash of the ticket, so reading the store gives no power over it. */
export interface Reserved {
  readonly hash: string;
  /** The version of the first write. That write cannot know it, so an extension fills it in. */
  readonly token?: string;
}

const hashOf = (ticket: string): string => digest(ticket, 43);
const toBase64 = (text: string): string => Buffer.from(text).toString('base64url');
const fromBase64 = (text: string): string => Buffer.from(text, 'base64url').toString();

/** The token of the reservation in a record. */
export function tokenOf({ state, record }: RecordView<Reserved | undefined>): bigint {
  return BigInt(state?.token ?? record?.version ?? 0);
}

/** What a ticket shows. The store knows the key as `scope + key`. */
export interface TicketPlace {
  readonly backend: string;
  readonly scope: string;
  readonly key: string;
}

/** What a ticket names, or `undefined` if it is not a ticket. */
export function readTicket(ticket: unknown): TicketPlace | undefined {
  if (typeof ticket !== 'string') {
    throw new LockUsageError(`The ticket is ${describeValue(ticket)}. Expected the text in a reservation's "ticket".`);
  }
  const parts = /^([\w-]{0,700})\.([\w-]{0,700})\.([\w-]{1,700})\.[\w-]{22}$/.exec(ticket)?.slice(1) ?? [];
  const [backend = '', scope = '', key = ''] = parts.map(fromBase64);
  try {
    checkKey(scope + key);
    return { backend, scope, key };
  } catch {
    return undefined;
  }
}

/** Those that fence an open transaction of the application's, of which no async context may tell. */
const kept = new Set<HeldReservation>();

class HeldReservation implements Reservation {
  token = 0n;
  expiresAt = new Date(0);
  readonly #call: RecipeCall;
  readonly #ended = new AbortController();
  /** The open transactions that it fences, of those that the application began. */
  readonly #keptFor = new Set<Transaction>();
  #heldUntilMonoMs = -Infinity;
  #hasFenced = false;

  constructor(
    call: RecipeCall,
    readonly key: string,
    readonly ticket: string,
  ) {
    this.#call = call;
  }

  isResumedBy({ backend }: RecipeCall, ticket: string): boolean {
    return ticket === this.ticket && backend === this.#call.backend;
  }

  /** Takes note of the store's answer to a request that was sent at `sentAtMonoMs`. */
  note({ record, nowMs }: Updated<unknown>, sentAtMonoMs: number): void {
    this.expiresAt = new Date(record?.expiresAtMs ?? 0);
    // The store tells the time in whole milliseconds, so nearly one more may have passed.
    const leftMs = this.expiresAt.getTime() - nowMs - 1;
    this.#heldUntilMonoMs = sentAtMonoMs + leftMs * TRUSTED_SHARE;
  }

  /** Whether the reservation still stands. If so, it then lasts for at least `ttlMs`. */
  async refresh(call: RecipeCall, ttlMs = 0): Promise<boolean> {
    const hash = hashOf(this.ticket);
    const sentAtMonoMs = call.clock.now();
    const updated = await call.update<Reserved, bigint | undefined>((view) => {
      if (view.state?.hash !== hash) return { result: undefined };
      const result = tokenOf(view);
      return ttlMs > view.leftMs ? { result, write: { state: { hash, token: String(result) }, ttlMs } } : { result };
    });
    // A release that shared the round trip may have ended it, and the record may be the next reservation's.
    if (updated.result === undefined || decode<Reserved>(updated).state?.hash !== hash) return false;
    this.token = updated.result;
    this.note(updated, sentAtMonoMs);
    return true;
  }

  async extend(duration: Duration): Promise<void> {
    const ttlMs = parseLifetime('duration', duration);
    const call = this.#nextCall();
    if (!(await call.reportingErrors(this.refresh(call, ttlMs)))) throw this.#end();
    call.report('extended');
  }

  async release(): Promise<void> {
    const around = this.#hasFenced ? transactionsIn(currentScope()) : [];
    const transactions = [...around, ...this.#keptFor];
    if (transactions.length === 0) return await this.#releaseNow();
    // What it fenced may not have committed yet, and would be rolled back.
    const { logger } = this.#call.backend.connection.runtime;
    const warn = (error: unknown): void => logger.warn(toError(error).message);
    let open = transactions.length;
    for (const transaction of transactions)
      transaction.beforeRelease(() => --open === 0 && this.#releaseNow().catch(warn));
  }

  async #releaseNow(): Promise<void> {
    const hash = hashOf(this.ticket);
    const call = this.#nextCall();
    const remove: Change<Reserved | undefined, boolean> = ({ state }) =>
      state?.hash === hash ? { result: true, write: REMOVAL } : { result: false };
    // A transaction that it fences must not commit once the key may be somebody else's.
    this.#end();
    if ((await call.reportingErrors(call.update(remove))).result) call.report('released');
  }

  /** Asks the store first, since another process may have extended or released it. */
  async [FENCE_LOCK](): Promise<Lock> {
    if (!(await this.refresh(this.#nextCall()))) throw this.#end();
    this.#hasFenced = true;
    const { backend, target } = this.#call;
    const { token } = this;
    const { signal } = this.#ended;
    const assertHeld = (): void => {
      if (signal.aborted) throw this.#lostError();
      if (backend.clock.now() < this.#heldUntilMonoMs) return;
      throw new LockLostError(
        `The reservation of ${quote(this.key)} ran out during the transaction, unless another process has extended it. ` +
          'Resume its ticket and try again, and extend it before a long transaction.',
        { key: this.key },
      );
    };
    const key = backend.lockKeyOf(target);
    const { name, leaseMs } = backend;
    const lock = { key, keys: [key], mode: 'exclusive', backend: name, leaseMs, token, signal, assertHeld };
    const keepFor = (transaction: Transaction): void => this.#keepFor(transaction);
    return { tokenFor: () => token, standsFor: this, keepFor, ...lock } as unknown as StandIn;
  }

  toJSON(): object {
    const { key, ticket, token, expiresAt } = this;
    return { key, ticket, token: String(token), expiresAt };
  }

  #keepFor(transaction: Transaction): void {
    if (!transaction.open || this.#keptFor.has(transaction)) return;
    this.#keptFor.add(transaction);
    kept.add(this);
    transaction.beforeRelease(() => {
      this.#keptFor.delete(transaction);
      if (this.#keptFor.size === 0) kept.delete(this);
    });
  }

  #nextCall(): RecipeCall {
    return this.#call.next(this.#call.backend.waitMs);
  }

  #end(): LockLostError {
    const error = this.#lostError();
    this.#ended.abort(error);
    return error;
  }

  #lostError(): LockLostError {
    const { key } = this;
    return new LockLostError(`The reservation of ${quote(key)} has expired or was released. Reserve it again.`, {
      key,
    });
  }
}

/** Reserves `key`, which is the call's without its scope, for `ttlMs`, or gives `undefined` if it stays taken. */
export async function reserve(call: RecipeCall, key: string, ttlMs: number): Promise<Reservation | undefined> {
  const scope = call.target.key.slice(0, -key.length);
  const ticket = [...[call.backend.name, scope, key].map(toBase64), randomBytes(16).toString('base64url')].join('.');
  const reservation = new HeldReservation(call, key, ticket);
  let sentAtMonoMs: number | undefined;
  try {
    const updated = await call.waitFor<Reserved, true>(({ state }) => {
      if (state) return { result: undefined };
      sentAtMonoMs = call.clock.now();
      return { result: true, write: { state: { hash: hashOf(ticket) }, ttlMs } };
    });
    call.report(updated ? 'reserved' : 'taken');
    if (!updated?.record) return undefined;
    reservation.token = updated.record.version;
    reservation.note(updated, sentAtMonoMs ?? 0);
    return reservation;
  } catch (error) {
    // The write may have been applied, and nobody has its ticket.
    if (sentAtMonoMs !== undefined) reservation.release().catch(() => undefined);
    throw error;
  }
}

/** The reservation that `ticket` stands for, or `undefined` if it has ended. */
export async function resume(call: RecipeCall, key: string, ticket: string): Promise<Reservation | undefined> {
  // A transaction that it fences must hear of an extension, and must end before a release takes effect.
  const around = transactionsIn(currentScope()).flatMap(({ standIns }) => standIns.map(({ standsFor }) => standsFor));
  const fencing = [...(around as HeldReservation[]), ...kept].find((each) => each.isResumedBy(call, ticket));
  const reservation = fencing ?? new HeldReservation(call, key, ticket);
  return (await reservation.refresh(call)) ? reservation : undefined;
}

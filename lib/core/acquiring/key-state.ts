import { hostname } from 'node:os';
import type { ClaimInfo, LockKind, LockState, LockTarget } from '../../store/contract.js';
import type { Connection } from '../application/connection.js';
import { Batch, type BatchOwner, type OwnClaim } from './batch.js';
import { HOLDERS_NAMED } from './timeout-error.js';
import type { Waiter } from './waiter.js';

/** This many keys that have no claim are remembered, or as many as have one. */
const MOST_IDLE_KEYS = 256;

/** The keys of one kind. Idle ones are forgotten in bulk, since a `Map` rebuilds its table when an entry is deleted. */
class KeyStates {
  byKey = new Map<string, KeyState>();
  inUse = 0;

  noteIdle(): void {
    if (this.byKey.size - --this.inUse <= Math.max(MOST_IDLE_KEYS, this.inUse)) return;
    this.byKey = new Map([...this.byKey].filter(([, { newest }]) => newest));
  }
}

const statesOfConnection = new WeakMap<Connection, Record<LockKind, KeyStates>>();

/** What one application has going on one key of one back end. */
class KeyState implements BatchOwner {
  holders = 0;
  movedWithinMs = Infinity;
  newest: OwnClaim | undefined;
  /** Kept while the key is idle, since a process may never have more than one waiter, who looks once. */
  private lastLook: { readonly seen: string; readonly atMonoMs: number } | undefined;
  private lookup: Promise<ClaimInfo[] | undefined> | undefined;

  constructor(
    readonly connection: Connection,
    readonly kind: LockKind,
    readonly key: string,
    private readonly registry: KeyStates,
  ) {}

  submit(waiter: Waiter): void {
    // Only the newest batch takes more callers, so that one process's callers are served in the order they asked.
    const newest = this.newest?.batch;
    if (newest?.accepts(waiter.call)) newest.add(waiter);
    else new Batch(this, waiter).newest.enqueue();
  }

  requeue(waiter: Waiter): void {
    queueInStore(waiter);
  }

  append(claim: OwnClaim): void {
    if (this.newest) this.newest.behind = claim;
    else this.registry.inUse++;
    claim.ahead = this.newest;
    this.newest = claim;
  }

  remove(claim: OwnClaim): void {
    const { ahead, behind } = claim;
    claim.ahead = claim.behind = undefined;
    if (ahead) ahead.behind = behind;
    if (behind) {
      behind.ahead = ahead;
      behind.adjoins &&= claim.adjoins && ahead !== undefined;
    } else {
      this.newest = ahead;
      if (ahead) return;
      // Its answer would be about holders who have left.
      this.lookup = undefined;
      this.movedWithinMs = Infinity;
      this.registry.noteIdle();
    }
  }

  /** Each of the store's holders or waiters, with our claim if it is one. */
  match(infos: readonly ClaimInfo[], granted: boolean): [ClaimInfo, OwnClaim | undefined][] {
    const newestFirst: OwnClaim[] = [];
    for (let claim = this.newest; claim; claim = claim.ahead) {
      if ((claim.token !== undefined) === granted) newestFirst.push(claim);
    }
    const host = hostname();
    // A store does not show the ids of claims, but it keeps ours in the order in which we made them.
    return infos.map((info) => {
      const claim = newestFirst.at(-1);
      const isOurs = info.pid === process.pid && info.host === host;
      return [info, isOurs && info.mode === claim?.mode && info.label === claim.label ? newestFirst.pop() : undefined];
    });
  }

  /** Waiters that time out together share one request. */
  lookUpHolders(): Promise<ClaimInfo[] | undefined> {
    return (this.lookup ??= this.connection.store
      .inspect(this, false, HOLDERS_NAMED + 1)
      .then(
        ({ holders }) => this.noteHolders(holders),
        () => undefined,
      )
      .finally(() => (this.lookup = undefined)));
  }

  private noteHolders(holders: ClaimInfo[]): ClaimInfo[] {
    const { lastLook } = this;
    const look = { seen: JSON.stringify(holders), atMonoMs: this.connection.runtime.clock.now() };
    // A store that needs two requests finds nobody if the holder has changed between them.
    const hasMoved = lastLook && (look.seen !== lastLook.seen || holders.length === 0);
    this.movedWithinMs = hasMoved ? look.atMonoMs - lastLook.atMonoMs : Infinity;
    this.lastLook = look;
    return holders;
  }
}

/** Gives `waiter` a place in the store's queue for its key. */
export function queueInStore(waiter: Waiter): void {
  const { connection, kind } = waiter.call;
  let states = statesOfConnection.get(connection);
  if (!states) statesOfConnection.set(connection, (states = { lock: new KeyStates(), semaphore: new KeyStates() }));
  const { byKey } = states[kind];
  let keyState = byKey.get(waiter.key);
  if (!keyState) byKey.set(waiter.key, (keyState = new KeyState(connection, kind, waiter.key, states[kind])));
  keyState.submit(waiter);
}

/** How many callers wait behind `claim` without a claim of their own. */
function callersBehind(claim: OwnClaim | undefined): number {
  return claim && claim.batch.newest === claim ? claim.batch.hiddenWaiters : 0;
}

/** Adds to what the store shows the other callers in this application's batches, each as a copy of its claim. */
export function withBatchedCallers(connection: Connection, { key, kind }: LockTarget, state: LockState): LockState {
  const keyState = statesOfConnection.get(connection)?.[kind].byKey.get(key);
  if (!keyState) return state;
  const copies = (info: ClaimInfo, length: number): ClaimInfo[] => Array.from({ length }, () => ({ ...info }));
  const holders = keyState.match(state.holders, true);
  return {
    holders: holders.flatMap(([info, claim]) =>
      claim?.holders.length ? claim.holders.map(({ call }) => ({ ...info, label: call.label })) : info,
    ),
    waiters: [
      ...holders.flatMap(([info, claim]) => copies(info, callersBehind(claim))),
      ...keyState.match(state.waiters, false).flatMap(([info, claim]) => copies(info, callersBehind(claim) + 1)),
    ],
  };
}

import { Subject } from 'rxjs';
import { isRecipeKey } from '../../common/keys.js';
import { Roster } from '../../common/roster.js';
import type { Clock } from '../../store/clock.js';
import type { LockMode } from '../../store/contract.js';
import { detach } from '../context/scope.js';
import type { LockEvent, RecipeEvent } from '../types/events.js';
import type { LockLogger } from '../types/options.js';
import type { Settings } from './settings.js';

type Subjects = 'key' | 'template' | 'label' | 'mode' | 'backend';
type Details<Event = Exclude<LockEvent, RecipeEvent>> = Event extends LockEvent ? Omit<Event, Subjects> : never;

/** What an event says about the call that it belongs to. */
interface EventSource {
  readonly template: string | undefined;
  readonly label: string | undefined;
  readonly mode: LockMode;
  readonly connection: { readonly name: string };
}

/** A wait, as shutdown and deadlock detection see it. */
export interface ActiveWait {
  readonly key: string;
  readonly backend: string;
  readonly askedAtMonoMs: number;
  /** Whether it was asked from inside a lock. */
  readonly fromHolder: boolean;
  readonly ended: boolean;
  abort(error: unknown): void;
}

/** A hold, as shutdown and deadlock detection see it. */
export interface ActiveHold {
  readonly key: string;
  readonly backend: string;
  readonly token: bigint;
  readonly askedAtMonoMs: number;
  /** Whether any work of the library's making runs under it. If none does, it is a bare handle from `acquire`. */
  readonly inUse: boolean;
  readonly ended: boolean;
  stopLingering(): void;
  lose(reason: string): void;
  abandon(): void;
}

/** Inherited by events, since JSON has no bigint, and an error in a subscriber would end the process. */
const JSON_FORM = {
  toJSON(this: LockEvent): object {
    return 'token' in this ? { ...this, token: String(this.token) } : { ...this };
  },
};

/** What the calls of one application share: its settings, its events, and who is waiting and holding. */
export class Runtime {
  readonly events = new Subject<LockEvent>();
  readonly waiters = new Roster<ActiveWait>();
  readonly holds = new Roster<ActiveHold>();
  /** Aborted when the application begins to close. Work that never ends by itself, such as an election, ends then. */
  readonly stopping = new AbortController();
  /** Aborted by `close()`, after which no new call is served. */
  readonly closing = new AbortController();
  /** Set once `close()` has given up on the holders. */
  closed = false;
  /** How many requests other than claims are under way. */
  requests = 0;
  /** Each is called whenever a wait, a hold or a request ends. Only shutdown listens. */
  readonly endListeners = new Set<() => void>();
  /** Called every half second for a call that waits for an exclusive key in the store while it holds others. */
  onBlocked: ((wait: ActiveWait, holds: readonly ActiveHold[]) => void) | undefined;
  private lastId = 0;

  constructor(
    readonly settings: Settings,
    readonly logger: LockLogger,
    readonly clock: Clock,
  ) {}

  nextId(): number {
    return ++this.lastId;
  }

  emit({ template, label, mode, connection }: EventSource, key: string, details: Details): void {
    if (!this.events.observed || isRecipeKey(key)) return;
    this.publish({ ...details, key, template, label, mode, backend: connection.name });
  }

  publish(event: LockEvent): void {
    Object.setPrototypeOf(event, JSON_FORM);
    // A subscriber that takes a lock is not part of the call that it hears about.
    detach(() => this.events.next(event));
  }

  noteEnd(): void {
    if (this.endListeners.size > 0) for (const listener of this.endListeners) listener();
  }
}

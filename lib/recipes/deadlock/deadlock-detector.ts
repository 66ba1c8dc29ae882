import { LockDeadlockError, LockUsageError, quote } from '../../common/errors.js';
import { detach } from '../../core/context/scope.js';
import type { RecipeBackend } from '../shared/recipe-backend.js';
import { digest, randomId } from '../shared/record-view.js';
import {
  chooseEdges,
  cycleClosedBy,
  type Edge,
  indexEdges,
  isConfirmed,
  type Report,
  type Reports,
} from './wait-graph.js';

/** A key on a back end. */
export interface KeyOn {
  readonly key: string;
  readonly backend: string;
}

/** A call that waits for one exclusive lock, while the holder of another waits for it. */
export interface BlockedCall {
  readonly held: KeyOn;
  readonly wanted: KeyOn;
  /** Whether that is still so. */
  isBlocked(): boolean;
  abort(error: Error): void;
}

const RECORD = { name: 'deadlock:' };
const ROUND_MS = 300;

/** A report outlives a few missed rounds. One that is out of date is harmless, since a cycle must be confirmed. */
const REPORT_TTL_MS = 5000;

/** All reports share one record. */
const MAX_EDGES_PER_REPORT = 100;
const MAX_REPORTS_LENGTH = 60_000;
const MAX_SHOWN_KEY_LENGTH = 80;

function deadlockError(key: string, cycle: readonly Edge[]): LockDeadlockError {
  const names = cycle.map((edge) => edge[2]);
  return new LockDeadlockError(
    `Deadlock: this call holds ${names.at(-1)} and waits for ${names.join(', whose holder waits for ')}. It was ` +
      'chosen to give up. Take the keys in one order everywhere, or together, as withLock([a, b], fn) does.',
    { key },
  );
}

/** Finds cycles of waits among the locks of one back end. It makes no request until a holder has waited for a while. */
export class DeadlockDetector {
  private readonly owner = randomId();
  private readonly calls = new Map<Edge, BlockedCall>();
  /** The reports in which each cycle was first seen, by the ids of its edges. */
  private suspects = new Map<string, Reports>();
  private reports: Reports = {};
  private round = 0;
  private isRunning = false;
  private cancelExchange: (() => void) | undefined;
  private hasRecords = true;

  constructor(private readonly backend: RecipeBackend) {}

  /** Takes note of a wait. `id` must be the same on every back end that hears of it. */
  add(id: string, call: BlockedCall): void {
    this.calls.set([id, this.nameOf(call.held), this.nameOf(call.wanted)], call);
    if (this.isRunning) return;
    this.isRunning = true;
    this.hasRecords = this.backend.hasRecords;
    detach(() => this.runRound());
  }

  private runRound(): void {
    this.breakCycles();
    if (this.calls.size > 0) {
      if (this.hasRecords && !this.cancelExchange) void this.exchangeReports();
      this.backend.clock.setTimeout(() => this.runRound(), ROUND_MS).unref();
      return;
    }
    this.cancelExchange?.();
    this.isRunning = false;
    this.reports = {};
  }

  /** The waits of this application that go on. */
  private ownEdges(): Edge[] {
    for (const [edge, call] of this.calls) if (!call.isBlocked()) this.calls.delete(edge);
    return [...this.calls.keys()];
  }

  /** Publishes this application's waits, and learns those of the others. */
  private async exchangeReports(): Promise<void> {
    const round = ++this.round;
    try {
      const { done, cancel } = this.backend.recordOf(RECORD).update<Reports, Reports>(({ state = {}, nowMs }) => {
        const others = Object.entries(state).filter(([owner, { untilMs }]) => owner !== this.owner && untilMs > nowMs);
        const own = this.ownEdges();
        const all = [...own, ...others.flatMap(([, { edges }]) => edges)];
        const report = {
          round,
          untilMs: nowMs + REPORT_TTL_MS,
          edges: chooseEdges(own, all, MAX_EDGES_PER_REPORT, round),
        };
        const kept: [string, Report][] = [...others, [this.owner, report]];
        while (JSON.stringify(kept).length > MAX_REPORTS_LENGTH && kept.length > 1) kept.shift();
        return { result: Object.fromEntries(others), write: { state: Object.fromEntries(kept), ttlMs: REPORT_TTL_MS } };
      });
      const cancelled = new Promise<undefined>((resolve) => (this.cancelExchange = () => resolve(void cancel())));
      const updated = await Promise.race([done, cancelled]);
      if (!updated) return;
      this.reports = updated.result;
      this.breakCycles();
    } catch (error) {
      // Cycles within this application are still found.
      if (error instanceof LockUsageError) this.hasRecords = false;
    } finally {
      this.cancelExchange = undefined;
    }
  }

  private breakCycles(): void {
    const own = this.ownEdges();
    const all = [...own, ...Object.values(this.reports).flatMap(({ edges }) => edges)];
    const [byHeld, wanted] = [indexEdges(all), new Set(all.map((edge) => edge[2]))];
    const suspects = new Map<string, Reports>();
    for (const edge of own) {
      const call = this.calls.get(edge);
      const cycle = wanted.has(edge[1]) ? cycleClosedBy(edge, byHeld) : undefined;
      if (!call || !cycle) continue;
      const ids = cycle.map(([id]) => id).join();
      const firstSeen = this.suspects.get(ids) ?? this.reports;
      if (isConfirmed(cycle, firstSeen, this.reports)) call.abort(deadlockError(call.wanted.key, cycle));
      else suspects.set(ids, firstSeen);
    }
    this.suspects = suspects;
  }

  /** A key as the record names it. Processes agree on the keys of this back end whatever they call it. */
  private nameOf({ key, backend }: KeyOn): string {
    const name = quote(key) + (backend === this.backend.name ? '' : ` on ${backend}`);
    return name.length > MAX_SHOWN_KEY_LENGTH ? `${name.slice(0, MAX_SHOWN_KEY_LENGTH)}…${digest(name)}` : name;
  }
}

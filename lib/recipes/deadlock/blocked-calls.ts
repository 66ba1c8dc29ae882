import type { ActiveHold, ActiveWait, Runtime } from '../../core/application/runtime.js';
import type { RecipeBackend } from '../shared/recipe-backend.js';
import { randomId } from '../shared/record-view.js';
import { type BlockedCall, DeadlockDetector } from './deadlock-detector.js';

/** The core tells of a blocked call every half second, for as long as it sees the holder awaiting it. */
const SILENT_AFTER_MS = 1250;

class BlockedWait implements BlockedCall {
  readonly wanted: BlockedCall['wanted'];
  heardAtMonoMs: number;
  private ended = false;

  constructor(
    private readonly runtime: Runtime,
    private readonly wait: ActiveWait,
    readonly held: ActiveHold,
  ) {
    this.wanted = { key: wait.key, backend: wait.backend };
    this.heardAtMonoMs = runtime.clock.now();
  }

  isBlocked(): boolean {
    const { runtime, wait } = this;
    const goesOn = !wait.ended && wait.key === this.wanted.key && !this.held.ended;
    this.ended ||= !goesOn || runtime.clock.now() - this.heardAtMonoMs > SILENT_AFTER_MS;
    return !this.ended;
  }

  abort(error: Error): void {
    this.ended = true;
    this.wait.abort(error);
  }
}

/** Has each cycle of waits among the application's exclusive locks broken. */
export function watchForDeadlocks(runtime: Runtime, backendOf: (name: string) => RecipeBackend): void {
  const detectors = new Map<string, DeadlockDetector>();
  const known = new WeakMap<ActiveWait, Map<ActiveHold, BlockedWait>>();

  const add = (call: BlockedWait): BlockedWait => {
    const id = Date.now().toString(36).padStart(9, '0') + randomId();
    // On both back ends, so that a cycle across the two shows whole on each.
    for (const name of new Set([call.held.backend, call.wanted.backend])) {
      const detector = detectors.get(name) ?? new DeadlockDetector(backendOf(name));
      detectors.set(name, detector);
      detector.add(id, call);
    }
    return call;
  };

  runtime.onBlocked = (wait, holds): void => {
    const byHold = known.get(wait) ?? new Map<ActiveHold, BlockedWait>();
    known.set(wait, byHold);
    for (const hold of holds) {
      const call = byHold.get(hold);
      if (call?.isBlocked()) call.heardAtMonoMs = runtime.clock.now();
      else byHold.set(hold, add(new BlockedWait(runtime, wait, hold)));
    }
  };
}

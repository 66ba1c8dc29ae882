/** What `Clock.setTimeout` returns. Like Node's timers, it keeps the process alive until `unref`. */
export interface Timer {
  ref(): Timer;
  unref(): Timer;
}

/** Time and randomness, as a store's client reads them. A simulation gives each application a clock of its own. */
export interface Clock {
  /** Monotonic milliseconds, like `performance.now()`. */
  now(): number;
  /** From 0 up to 1, like `Math.random()`. */
  random(): number;
  setTimeout(callback: () => void, ms: number): Timer;
  clearTimeout(timer: Timer | undefined): void;
  setImmediate(callback: () => void): void;
  nextTick(callback: () => void): void;
}

/** A holder gives up after this share of the time that a store gave it. The rest covers drift and a timer that fires late. */
export const TRUSTED_SHARE = 0.9;

/** The real clock. It looks the globals up on each call, so that fake timers take effect whenever a test installs them. */
export const systemClock: Clock = {
  now: () => performance.now(),
  random: () => Math.random(),
  setTimeout: (callback, ms) => setTimeout(callback, ms),
  // Node keeps the list of an unreferenced timer's duration, which every lock call would otherwise have to make again.
  clearTimeout: (timer) => timer && clearTimeout(timer.unref() as NodeJS.Timeout),
  setImmediate: (callback) => void setImmediate(callback),
  nextTick: (callback) => process.nextTick(callback),
};

/** The clock of a `StoreContext`. */
export function clockOf(context: { readonly clock?: Clock }): Clock {
  return context.clock ?? systemClock;
}

/** Settles as `work` does, or gives `undefined` after `ms`. It leaves no timer behind. */
export function timeLimit<T>(clock: Clock, ms: number, work: Promise<T>): Promise<T | undefined> {
  return new Promise((resolve, reject) => {
    const timer = clock.setTimeout(() => resolve(undefined), ms);
    // Not `finally`, whose extra promises would cost every release a microsecond.
    work.then(
      (result) => (clock.clearTimeout(timer), resolve(result)),
      (error: Error) => (clock.clearTimeout(timer), reject(error)),
    );
  });
}

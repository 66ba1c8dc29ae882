import { constants } from 'node:os';

/** Registers something to stop when the command ends. The last registered is stopped first. */
export type Defer = (stop: () => unknown) => void;

/**
 * Runs a command to its exit code, and stops what it started, after Ctrl-C too. Should this process be killed
 * outright, the watchdog of each child does that instead.
 */
export function runCommand(main: (defer: Defer) => Promise<number>): void {
  const stops: (() => unknown)[] = [];
  let isEnding = false;
  const end = async (code: number): Promise<void> => {
    // Ctrl-C arrives twice: from the terminal, and again from npm.
    if (isEnding) return;
    isEnding = true;
    while (stops.length > 0) await stops.pop()?.();
    // Output to a pipe may still be queued.
    process.stdout.write('', () => process.exit(code));
  };
  for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP'] as const) {
    process.on(signal, () => void end(128 + constants.signals[signal]));
  }
  main((stop) => void stops.push(stop)).then(end, (error: Error) => {
    if (!isEnding) console.error(error.message);
    return end(1);
  });
}

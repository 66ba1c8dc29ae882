import { type ChildProcess, spawn, type SpawnOptions, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import type { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/**
 * Runs a shell script once this process is gone, however it went: kill -9 runs no exit handler, but it does close
 * the pipe that the shell is reading. Returns the function that calls it off.
 */
export function afterOurDeath(script: string, ...args: string[]): () => void {
  // Detached, so that Ctrl-C at the terminal does not reach it.
  const shell = spawn('sh', ['-c', `read -r _ || { ${script}; }`, 'watchdog', ...args], {
    detached: true,
    stdio: ['pipe', 'ignore', 'ignore'],
  });
  shell.unref();
  (shell.stdin as Socket).unref().on('error', () => undefined);
  return () => void shell.stdin.end('\n');
}

/** `spawn`, in a process group of its own that gets `lastSignal` if this process dies first. */
export function spawnSupervised(
  command: string,
  args: readonly string[],
  options: SpawnOptions = {},
  lastSignal: NodeJS.Signals = 'SIGKILL',
): ChildProcess {
  const child = spawn(command, args, { ...options, detached: true });
  if (child.pid !== undefined) {
    const script = 'all="-$1 $(pgrep -P "$1")"; kill -s "$2" -- $all; kill -s CONT -- $all';
    child.once('exit', afterOurDeath(script, String(child.pid), lastSignal.slice('SIG'.length)));
  }
  return child;
}

/** Whether a child has started and not yet ended. */
export function isRunning(child: ChildProcess): child is ChildProcess & { pid: number } {
  return child.pid !== undefined && child.exitCode === null && child.signalCode === null;
}

/** Signals a supervised child's process group. Finding children that have left it blocks this process for a while. */
export function signalAll(child: ChildProcess, signal: NodeJS.Signals, childrenLeaveGroup = true): void {
  if (!isRunning(child)) return;
  // Frozen first, so that it cannot fork between the listing and the signal.
  if (signal === 'SIGSTOP' || signal === 'SIGKILL') child.kill('SIGSTOP');
  const listing = childrenLeaveGroup && spawnSync('pgrep', ['-P', String(child.pid)], { encoding: 'utf8' });
  const children = !listing || listing.error ? [] : listing.stdout.split('\n').filter(Boolean).map(Number);
  for (const pid of [-child.pid, ...children]) {
    try {
      process.kill(pid, signal);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== 'ESRCH') throw error;
    }
  }
}

export interface TempDir extends Disposable {
  readonly path: string;
  remove(): void;
}

/** A new directory, removed at the latest just after this process ends. */
export function tempDir(name = 'test'): TempDir {
  const path = mkdtempSync(join(tmpdir(), `dlock-${name}-`));
  // The pause lets a server that is being ended at the same moment stop writing there.
  const callOff = afterOurDeath('sleep 1; rm -rf "$1"', path);
  const remove = (): void => {
    rmSync(path, { recursive: true, force: true, maxRetries: 3 });
    callOff();
  };
  return { path, remove, [Symbol.dispose]: remove };
}

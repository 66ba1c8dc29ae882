import { type ChildProcess, execFileSync } from 'node:child_process';
import { appendFileSync, chownSync, closeSync, mkdirSync, openSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { findProgram } from '../system/needs.js';
import { freePort, isListening } from '../system/ports.js';
import { until } from '../system/until.js';
import { isRunning, signalAll, spawnSupervised, tempDir } from '../system/watchdog.js';

/** How to run one kind of server. Each function gets the server, for its `port` and `dir`. */
export interface ServerSpec {
  name: string;
  /** From `freePort`, where peers must know it beforehand. */
  port?: number;
  /** For a server that refuses to run as root: if we are root, it runs as `nobody`. */
  unprivileged?: boolean;
  /** What `stop` sends. Defaults to SIGKILL, since the data is about to be deleted. */
  stopSignal?: NodeJS.Signals;
  /** For a server whose processes are not all in its process group. */
  childrenLeaveGroup?: boolean;
  url(server: ManagedServer): string;
  /** Fills the empty `dir`: before the first start, and before a restart without data. */
  prepare?(server: ManagedServer): void | Promise<void>;
  /** The program and its arguments. It must stay in the foreground. */
  command(server: ManagedServer): [string, ...string[]];
  /** Polled, and may throw. Defaults to "the port accepts connections". */
  ready?(server: ManagedServer): boolean | Promise<boolean>;
}

/** Starts a server in a temporary directory and waits until it is ready. It never outlives this process. */
export async function startServer(spec: ServerSpec): Promise<ManagedServer> {
  const server = new ManagedServer(spec, spec.port ?? (await freePort()));
  try {
    await server.restart({ keepData: false });
  } catch (error) {
    await server.stop();
    throw error;
  }
  return server;
}

export class ManagedServer implements AsyncDisposable {
  /** The working directory, for data and configuration. */
  readonly dir: string;

  private readonly home;
  private readonly logFile: string;
  private readonly user?: { uid: number; gid: number };
  private current?: { child: ChildProcess; ended: Promise<unknown> };

  constructor(
    private readonly spec: ServerSpec,
    readonly port: number,
  ) {
    this.home = tempDir(spec.name);
    this.dir = join(this.home.path, 'run');
    this.logFile = join(this.home.path, 'log');
    if (spec.unprivileged && process.getuid?.() === 0) {
      const id = (flag: string): number => Number(execFileSync('id', [flag, 'nobody'], { encoding: 'utf8' }));
      this.user = { uid: id('-u'), gid: id('-g') };
      chownSync(this.home.path, this.user.uid, this.user.gid);
    }
  }

  get url(): string {
    return this.spec.url(this);
  }

  get pid(): number | undefined {
    return this.current?.child.pid;
  }

  get running(): boolean {
    return this.current !== undefined && isRunning(this.current.child);
  }

  /** All that the server has printed. */
  log(): string {
    return readFileSync(this.logFile, 'utf8');
  }

  /** Runs a set-up command to its end, in `dir` and as the server's user. */
  async run(program: string, ...args: string[]): Promise<void> {
    const { child, ended } = this.spawn(program, args);
    await ended;
    if (child.exitCode !== 0) throw new Error(`${program} failed:\n${this.log().slice(-4_000)}`);
  }

  /** Ends the server (kill -9 by default). Its port and data stay, for `restart`. */
  async kill(signal: NodeJS.Signals = 'SIGKILL'): Promise<void> {
    if (!this.current) return;
    const { ended } = this.current;
    this.signal(signal);
    // A paused server acts on a signal only once it runs again.
    if (signal !== 'SIGKILL') this.resume();
    await ended;
  }

  /** Starts the server again on the same port, after kill -9 if it is still running. */
  async restart({ keepData = true } = {}): Promise<void> {
    await this.kill();
    if (!keepData) {
      rmSync(this.dir, { recursive: true, force: true, maxRetries: 3 });
      mkdirSync(this.dir);
      if (this.user) chownSync(this.dir, this.user.uid, this.user.gid);
      await this.spec.prepare?.(this);
    }
    const [program, ...args] = this.spec.command(this);
    this.current = this.spawn(program, args);
    try {
      await until(() => !this.running || (this.spec.ready?.(this) ?? isListening(this.port)), {
        what: 'the server to be ready',
        timeoutMs: 60_000,
      });
      if (!this.running) throw new Error('The server ended.');
    } catch (cause) {
      throw new Error(`${this.spec.name} did not start on port ${this.port}:\n${this.log().slice(-4_000)}`, { cause });
    }
  }

  /** Freezes the server with SIGSTOP: connections stay open, and get no answer. */
  pause(): void {
    this.signal('SIGSTOP');
  }

  resume(): void {
    this.signal('SIGCONT');
  }

  /** Ends the server for good, and deletes its data. */
  async stop(): Promise<void> {
    await this.kill(this.spec.stopSignal);
    this.home.remove();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }

  private signal(signal: NodeJS.Signals): void {
    if (this.current) signalAll(this.current.child, signal, this.spec.childrenLeaveGroup ?? false);
  }

  private spawn(program: string, args: string[]): { child: ChildProcess; ended: Promise<unknown> } {
    // A file rather than a pipe, so that a test which stalls its event loop does not stall the server too.
    const log = openSync(this.logFile, 'a');
    const child = spawnSupervised(
      findProgram(program) ?? program,
      args,
      { cwd: this.dir, stdio: ['ignore', log, log], ...this.user },
      this.spec.stopSignal,
    );
    closeSync(log);
    child.on('error', (error) => appendFileSync(this.logFile, `${String(error)}\n`));
    return { child, ended: new Promise((resolve) => child.once('close', resolve)) };
  }
}

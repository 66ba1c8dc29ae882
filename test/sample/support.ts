import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { ROOT, spawnSupervised, until } from '../support/index.js';

/** The environment with none of the sample's settings, so that a shell set up for real servers sends nothing there. */
export function sampleEnv(settings: NodeJS.ProcessEnv = {}): NodeJS.ProcessEnv {
  const unset = { DATABASE_URL: '', REDIS_URL: '', ZOOKEEPER_SERVERS: '', DATA_DIR: '', HOST: '', LOCK_LEASE: '' };
  return { ...process.env, ...unset, PORT: '0', ...settings };
}

function processes() {
  return execFileSync('ps', ['-A', '-o', 'pid=,ppid=,stat=,args='], { encoding: 'utf8' })
    .trim()
    .split('\n')
    .map((line) => line.trim().split(/\s+/))
    .map(([pid, parent, state, ...args]) => ({ pid: Number(pid), parent: Number(parent), state, args: args.join(' ') }))
    .filter(({ state }) => !state!.startsWith('Z'));
}

/** Runs a command in a process group of its own, as a terminal does. */
export function run([program, ...args]: readonly string[], settings?: NodeJS.ProcessEnv, cwd = ROOT) {
  const child = spawnSupervised(program!, args, { cwd, env: sampleEnv(settings), stdio: ['ignore', 'pipe', 'pipe'] });
  let output = '';
  let isOver = false;
  for (const stream of [child.stdout!, child.stderr!])
    stream.setEncoding('utf8').on('data', (text) => (output += text));
  const ended = once(child, 'close').then(([code]) => {
    isOver = true;
    return { code: code as number | null, output };
  });
  const signal = (name: NodeJS.Signals) => {
    if (!isOver) process.kill(-child.pid!, name);
    return ended;
  };
  return {
    ended,
    signal,
    /** Waits for the output to match. */
    async printed(pattern: RegExp) {
      await until(() => isOver || pattern.test(output), { what: String(pattern), timeoutMs: 100_000 });
      const match = pattern.exec(output);
      if (!match) throw new Error(`It ended without printing ${pattern}:\n${output}`);
      return match;
    },
    /** Every process that it has started, directly or not. */
    descendants() {
      const all = processes();
      const found = all.filter(({ pid }) => pid === child.pid);
      for (const { pid } of found) found.push(...all.filter(({ parent }) => parent === pid));
      return found;
    },
    [Symbol.asyncDispose]: async () => void (await signal('SIGTERM')),
  };
}

export type Command = ReturnType<typeof run>;

/** Those of `started` that still run. */
export function survivors(started: ReturnType<Command['descendants']>) {
  return processes().filter(({ pid, args }) => started.some((old) => old.pid === pid && old.args === args));
}

/** What `npm run demo` and `npm start` run once they have built. */
export const DEMO = [process.execPath, '--import', 'tsx', 'sample-app/demo/demo.ts'];
export const START = [process.execPath, '--import', 'tsx', 'sample-app/watch/start.ts'];
/** One instance. */
export const MAIN = [process.execPath, join(ROOT, 'sample-app/dist/src/main.js')];

export async function startSample(settings: NodeJS.ProcessEnv) {
  const command = run(MAIN, { NO_COLOR: '1', ...settings });
  const [, url] = await command.printed(/Listening on (\S+)\n/);
  return { ...command, url: url! };
}

/** The figures in a route's row of the demo's table. */
export function rowOf(output: string, route: string) {
  const row = new RegExp(`^/${route} .*? (\\d+) +(\\d+) +(\\d+) +(\\d+) +(\\d+) ms$`, 'm').exec(output);
  if (!row) throw new Error(`No figures for /${route}:\n${output}`);
  const [sold, oversold, errors, perSecond, p99Ms] = row.slice(1).map(Number) as [
    number,
    number,
    number,
    number,
    number,
  ];
  return { sold, oversold, errors, perSecond, p99Ms };
}

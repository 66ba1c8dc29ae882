import { fork } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { ROOT } from '../support/index.js';
import type { RunHooks, RunOptions, RunResult } from './run.js';
import type { Step } from './schedule.js';

export type RunMessage = 'ready' | { step: Step } | { result: RunResult };

/**
 * Does a run in a process of its own. A run's links pass through its process, which blocks while it starts or kills a
 * server, and that would be an unrecorded fault in any other run that shared it.
 */
export async function launch(options: RunOptions, hooks: Partial<RunHooks> = {}): Promise<RunResult> {
  const child = fork(join(__dirname, 'run-process.ts'), [JSON.stringify(options)], {
    cwd: ROOT,
    // Linux shares the CPU by session. In their parent's, all runs together would get as much as one of their workers.
    detached: true,
    execArgv: ['--import', 'tsx', '--no-memory-reducer'],
    serialization: 'advanced',
    stdio: ['ignore', 'ignore', 'pipe', 'ipc'],
  });
  let [output, result] = ['', undefined as RunResult | undefined];
  child.stderr!.on('data', (text) => (output += text));
  child.on('message', (message: RunMessage) => {
    if (message === 'ready') void Promise.resolve(hooks.onReady?.()).then(() => child.send('go'));
    else if ('step' in message) hooks.onStep?.(message.step);
    else result = message.result;
  });
  await once(child, 'close');
  if (!result) throw new Error(`The run on ${options.backend} ended without a verdict:\n${output}`);
  return result;
}

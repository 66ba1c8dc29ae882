import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { lacks, startChild, until } from './index.js';

const lines = (program: string, ...args: string[]) =>
  spawnSync(program, args, { encoding: 'utf8' }).stdout.split('\n').filter(Boolean);
const alive = (pids: unknown[]) => lines('ps', '-o', 'stat=', '-p', pids.join()).filter((stat) => !stat.includes('Z'));

describe.concurrent('child processes', () => {
  it.skipIf(lacks('postgres-server')).each(['SIGKILL', 'SIGINT'] as const)(
    'and their data do not outlive an owner ended by %s, even when frozen',
    async (signal) => {
      await using owner = startChild<{ pids: number[]; dir: string }>('test/support/fixtures/owner.ts');
      const { pids, dir } = await owner.next();
      const all = [...pids, ...lines('pgrep', '-P', pids.join())];
      expect(alive(all).length).toBeGreaterThan(pids.length);

      // The whole process group, as Ctrl-C does.
      process.kill(-owner.pid, signal);

      await until(() => alive(all).length === 0 && !existsSync(dir));
    },
  );

  it('show their output when they end without the awaited message', async () => {
    const child = startChild('--eval', { args: ['process.send([1n], () => { throw new Error("boom") })'] });

    await expect(child.next((message) => message === 'never sent')).rejects.toThrow(/ended \(1\).*boom/s);
    expect(await child.next()).toEqual([1n]);
  });
});

describe('until', () => {
  it('says what it waited for and what it last saw', async () => {
    const waiting = until(() => Promise.reject(new Error('refused')), { what: 'a reply', timeoutMs: 50 });
    await expect(waiting).rejects.toThrow(/a reply\nIt last threw Error: refused/);
  });

  it('ends although the condition never settles', async () => {
    await expect(until(() => new Promise(() => {}), { timeoutMs: 50 })).rejects.toThrow('never settled');
  });
});

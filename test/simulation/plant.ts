// Shows that the simulation can see. Each bug is planted in a copy of lib/, so the working tree never changes.
import { spawnSync } from 'node:child_process';
import { cpSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { PLANTED_BUGS } from './planted-bugs.js';

/** They take under a minute of CPU. A limit in seconds would depend on what else the machine is doing. */
const SEEDS = 1500;

// Any arguments are parts of the names of the bugs to plant.
const parts = process.argv.slice(2);
const bugs = PLANTED_BUGS.filter(({ name }) => parts.length === 0 || parts.some((part) => name.includes(part)));
if (bugs.length === 0) throw new Error(`No bug has this in its name: ${parts.join(', ')}`);
const copy = mkdtempSync(join(tmpdir(), 'planted-bugs-'));
const simulate = (...args: string[]) =>
  spawnSync(process.execPath, ['--import', 'tsx', 'test/simulation/cli.ts', ...args], { cwd: copy, encoding: 'utf8' });
try {
  for (const path of ['lib', 'test/simulation', 'test/faults', 'package.json', 'tsconfig.json']) {
    cpSync(path, join(copy, path), { recursive: true });
  }
  symlinkSync(resolve('node_modules'), join(copy, 'node_modules'), 'junction');
  for (const { name, file, right, wrong } of bugs) {
    const path = join(copy, 'lib', file);
    const source = readFileSync(path, 'utf8');
    if (source.split(right).length !== 2) throw new Error(`lib/${file} must have this exactly once: ${right}`);
    writeFileSync(path, source.split(right).join(wrong));
    const { stdout, stderr } = simulate('--seed', '1', '--runs', String(SEEDS));
    writeFileSync(path, source);
    const lines = stdout.trim().split('\n');
    const seed = /^Seed (\d+)/.exec(stdout)?.[1];
    // A seed that fails without the bug too has shown something else.
    const isFound = seed !== undefined && simulate('--seed', seed, '--runs', '1').status === 0;
    if (!isFound) process.exitCode = 1;
    console.log(`${isFound ? 'Found' : 'MISSED'}: ${name}\n  ${seed ? lines[0] : stderr}\n  ${lines.at(-1)}`);
  }
} finally {
  rmSync(copy, { recursive: true });
}

import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { ROOT } from '../support/index.js';

const read = (path: string) => JSON.parse(readFileSync(join(ROOT, path), 'utf8'));
const manifest = read('package.json');

it('has no runtime dependency', () => {
  expect({ ...manifest.dependencies, ...manifest.optionalDependencies }).toEqual({});
});

it('exports every entry point in lib/', () => {
  const entryPoints = readdirSync(join(ROOT, 'lib'))
    .filter((file) => file.endsWith('.ts'))
    .map((file) => (file === 'index.ts' ? '.' : `./${file.slice(0, -'.ts'.length)}`));
  expect(Object.keys(manifest.exports).sort()).toEqual([...entryPoints, './package.json'].sort());
});

const lockFiles = ['package-lock.json', 'bench/package-lock.json'].filter((path) => existsSync(join(ROOT, path)));

it.each(lockFiles)('names no registry in %s, so that it installs from any', (path) => {
  const packages = Object.values<{ resolved?: string }>(read(path).packages);
  expect(packages.map(({ resolved }) => resolved).filter((address) => address?.includes('://'))).toEqual([]);
});

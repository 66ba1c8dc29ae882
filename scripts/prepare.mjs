// Set-up for commands that must work on a fresh clone. Plain JavaScript, since it runs before anything is installed.
//
// In package.json: "demo": "node scripts/prepare.mjs --build && node --import tsx path/to/demo.ts"
// Or from another script: import { ensureInstalled } from './prepare.mjs'
import { spawnSync } from 'node:child_process';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const ROOT = fileURLToPath(new URL('..', import.meta.url));

/**
 * @param {string} directory
 * @param {...string} args
 * @returns {void}
 */
function npm(directory, ...args) {
  const { status } = spawnSync('npm', args, { cwd: directory, stdio: 'inherit' });
  if (status !== 0) process.exit(status ?? 1);
}

/**
 * @param {string} lockFile
 * @returns {Record<string, { version?: string, optional?: boolean }>}
 */
function packagesIn(lockFile) {
  /** @type {unknown} */
  const lock = existsSync(lockFile) ? JSON.parse(readFileSync(lockFile, 'utf8')) : { packages: {} };
  return /** @type {{ packages: Record<string, { version?: string }> }} */ (lock).packages;
}

/**
 * Runs `npm ci` in a directory, unless what its lock file lists is installed already.
 * @param {string} directory
 * @returns {boolean} whether it ran
 */
export function ensureInstalled(directory = ROOT) {
  // npm writes this record last, so an interrupted install has none.
  const installed = packagesIn(join(directory, 'node_modules/.package-lock.json'));
  const isCurrent = Object.entries(packagesIn(join(directory, 'package-lock.json'))).every(
    ([path, { version, optional }]) => !path || (installed[path] ? installed[path].version === version : optional),
  );
  if (isCurrent) return false;
  console.log(`Installing dependencies in ${directory} with npm ci. Compiling SQLite can take two minutes.`);
  npm(directory, 'ci', '--no-audit', '--no-fund');
  return true;
}

/**
 * Whether dist/ is newer than all that it is built from. A folder's time shows that a file has left it.
 * @returns {boolean}
 */
export function isBuilt() {
  // The build writes this file last.
  const built = statSync(join(ROOT, 'dist/esm/package.json'), { throwIfNoEntry: false });
  const sources = readdirSync(join(ROOT, 'lib'), { recursive: true, encoding: 'utf8' }).map((path) =>
    join('lib', path),
  );
  const inputs = ['lib', ...sources, 'package.json', 'package-lock.json', 'tsconfig.json', 'nest-cli.json'];
  return built !== undefined && inputs.every((path) => statSync(join(ROOT, path)).ctimeMs < built.mtimeMs);
}

/**
 * Installs and builds dist/, each if needed.
 * @returns {void}
 */
export function ensureBuilt() {
  // `npm ci` builds too, through the `prepare` script.
  if (!ensureInstalled() && !isBuilt()) npm(ROOT, 'run', '--silent', 'build');
}

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  if (process.argv.includes('--build')) ensureBuilt();
  else ensureInstalled();
}

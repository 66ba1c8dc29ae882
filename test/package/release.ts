import { once } from 'node:events';
import { appendFileSync, cpSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { isBuilt } from '../../scripts/prepare.mjs';
import { ROOT, spawnSupervised } from '../support/index.js';

/** Runs a program to its end and gives what it printed. Rejects, with that, if it fails. */
export async function run(cwd: string, command: string[], env: NodeJS.ProcessEnv = {}): Promise<string> {
  // A user's shell has neither vitest's NODE_ENV nor what `npm test` says about this checkout.
  const inherited = Object.entries(process.env).filter(
    ([name]) => !/^(NODE_ENV|NODE_PATH|VITEST|GIT_(DIR|INDEX)|npm_(package|lifecycle|config_local_prefix))/.test(name),
  );
  const child = spawnSupervised(command[0]!, command.slice(1), {
    cwd,
    env: { ...Object.fromEntries(inherited), NO_COLOR: '1', ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  let output = '';
  for (const stream of [child.stdout!, child.stderr!]) stream.on('data', (chunk) => (output += String(chunk)));
  const [code] = await once(child, 'close');
  if (code !== 0) throw new Error(`${command.join(' ')} failed in ${cwd}:\n${output}`);
  return output;
}

/** A copy of the working tree, uncommitted changes included. Building there leaves the checkout's dist/ alone. */
function copyWorkingTree(to: string): string {
  cpSync(ROOT, to, { recursive: true, filter: (path) => !['.git', 'node_modules', 'dist'].includes(basename(path)) });
  return to;
}

/** Packs the working tree as `npm publish` would, and gives the tarball's path. */
export async function pack(scratch: string): Promise<string> {
  const tree = copyWorkingTree(join(scratch, 'packed'));
  symlinkSync(join(ROOT, 'node_modules'), join(tree, 'node_modules'));
  // `npm test` has just built it. The install from git shows that packing builds a tree that has no dist/.
  const reusesBuild = isBuilt();
  if (reusesBuild) {
    cpSync(join(ROOT, 'dist'), join(tree, 'dist'), {
      recursive: true,
      filter: (path) => !path.endsWith('.tsbuildinfo'),
    });
  }
  const output = await run(tree, ['npm', 'pack', '--loglevel=error', `--ignore-scripts=${reusesBuild}`]);
  return join(tree, /^\S+\.tgz$/m.exec(output)![0]);
}

/** Leaves out the development dependencies that only tests use. They are most of the bytes, and `npm ci` has tried them. */
function keepBuildDependencies(tree: string): void {
  const read = (...path: string[]) => readFileSync(join(tree, ...path), 'utf8');
  const files = readdirSync(join(tree, 'lib'), { recursive: true, encoding: 'utf8' });
  const source = files.flatMap((file) => (file.endsWith('.ts') ? read('lib', file) : [])).join();
  const isNeeded = (name: string) =>
    /^(typescript$|@nestjs\/cli$|@types\/)/.test(name) || new RegExp(`(from |import\\(?\\s*)'${name}[/']`).test(source);
  const manifest = JSON.parse(read('package.json'));
  for (const name of Object.keys(manifest.devDependencies)) if (!isNeeded(name)) delete manifest.devDependencies[name];
  writeFileSync(join(tree, 'package.json'), JSON.stringify(manifest));
}

/** Commits the working tree to a new repository, and gives its URL. */
export async function publishToGit(scratch: string): Promise<string> {
  const tree = copyWorkingTree(join(scratch, 'repository'));
  // npm installs the development dependencies in its clone before it runs our `prepare`. This keeps their own
  // scripts from running there: the build needs none, and better-sqlite3's compiles for over a minute.
  appendFileSync(join(tree, '.npmrc'), '\nignore-scripts=true\n');
  keepBuildDependencies(tree);
  const git = (...args: string[]) => run(tree, ['git', ...args], { GIT_CONFIG_GLOBAL: '/dev/null' });
  await git('init');
  await git('add', '.');
  await git('-c', 'user.name=test', '-c', 'user.email=test@example.invalid', 'commit', '-m', 'The working tree');
  return `git+${pathToFileURL(tree).href}`;
}

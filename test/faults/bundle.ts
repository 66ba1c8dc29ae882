// A worker starts from one JavaScript file. Through tsx, each would take seconds of CPU to start, and a run starts many.
import { join, relative, resolve } from 'node:path';
import { build, type Plugin } from 'esbuild';
import { ROOT } from '../support/index.js';

/** The files under work/ that a worker can start from. */
export type Program = 'current' | 'released' | 'control';

const LIB = join(ROOT, 'lib');
const CONFORMANCE = join(ROOT, 'test/conformance');

/** Replaces `buildBackend`, which loads a driver's TypeScript by name, with one that has these drivers built in. */
function withDrivers(drivers: string[]): Plugin {
  const pathOf = (driver: string) => resolve(CONFORMANCE, 'drivers', driver.replace(/(\.ts)?$/, '.ts'));
  const table = drivers.map((driver) => `${JSON.stringify(driver)}: require(${JSON.stringify(pathOf(driver))})`);
  const contents = `export const buildBackend = async (spec) => ({ ${table.join()} })[spec.driver].build(spec);`;
  return {
    name: 'drivers',
    setup: (bundler) => bundler.onLoad({ filter: /backend-spec\.ts$/ }, () => ({ contents })),
  };
}

/** Replaces each file of lib/ with the released one. If that version has no such file, the build fails. */
function withReleased(releasedDir: string): Plugin {
  return {
    name: 'released',
    setup: (bundler) =>
      bundler.onLoad({ filter: /\.ts$/ }, ({ path }) => {
        if (!path.startsWith(LIB)) return undefined;
        const released = join(releasedDir, 'dist/cjs', relative(LIB, path).replace(/ts$/, 'js'));
        return { contents: `module.exports = require(${JSON.stringify(released)});` };
      }),
  };
}

/** Builds a worker into `dir`, and gives its file. Other packages stay outside, to be found through `NODE_PATH`. */
export async function bundleWorker(dir: string, program: Program, drivers: string[], releasedDir?: string) {
  const outfile = join(dir, `${program}.cjs`);
  await build({
    entryPoints: [join(__dirname, 'work', `${program}.ts`)],
    outfile,
    bundle: true,
    platform: 'node',
    target: 'node20',
    packages: 'external',
    // Unlike import(), require() looks at NODE_PATH.
    supported: { 'dynamic-import': false },
    plugins: [withDrivers(drivers), ...(program === 'released' ? [withReleased(releasedDir!)] : [])],
  });
  return outfile;
}

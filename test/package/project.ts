import { cpSync, existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect } from 'vitest';
import { type Child, startChild, uniqueName } from '../support/index.js';
import { run } from './release.js';

export interface ProjectOptions {
  type: 'commonjs' | 'module';
  platform: 'Express' | 'Fastify';
  /** What `nest new` chose for this version of Nest. */
  compilerOptions: object;
}

/** A user's project outside the checkout, with the files of app/ as its source. */
export class Project {
  /** From the last `compile`: errors in the project's source and in our declaration files. */
  typeErrors?: string[];

  constructor(
    private readonly dir: string,
    private readonly options: ProjectOptions,
  ) {
    mkdirSync(dir);
    cpSync(join(__dirname, 'app'), join(dir, 'src'), { recursive: true });
    const { platform } = options;
    const adapter = `export { ${platform}Adapter as Adapter } from '@nestjs/platform-${platform.toLowerCase()}';`;
    writeFileSync(join(dir, 'src/platform.ts'), adapter);
    this.write('package.json', { name: 'shop', private: true, type: options.type });
  }

  /** npm refuses this if a version is outside our peer ranges. */
  async install(...packages: string[]): Promise<void> {
    await run(this.dir, ['npm', 'install', '--prefer-offline', '--no-audit', '--no-fund', '--save-exact', ...packages]);
  }

  has(name: string): boolean {
    return existsSync(join(this.dir, 'node_modules', name));
  }

  /** Loads a module in plain Node, in the project's own way. */
  load(name: string): Promise<string> {
    const code = this.options.type === 'module' ? `import '${name}'` : `require('${name}')`;
    return run(this.dir, [process.execPath, `--input-type=${this.options.type}`, '--eval', code]);
  }

  /** Compiles these files of app/ with the project's own TypeScript. Other packages' declaration files are not our concern. */
  async compile(...names: string[]): Promise<void> {
    this.write('tsconfig.json', {
      files: names.map((name) => `src/${name}.ts`),
      compilerOptions: {
        strict: true,
        experimentalDecorators: true,
        emitDecoratorMetadata: true,
        types: ['node'],
        rootDir: 'src',
        outDir: 'dist',
        ...this.options.compilerOptions,
      },
    });
    const output = await run(this.dir, [process.execPath, join(__dirname, 'compile.mjs')]);
    this.typeErrors = output.split('\n').filter(Boolean);
  }

  /** Runs a compiled spec under Jest, which has to exit by itself: a connection or timer left open hangs it. */
  async test(spec: string, storeUrl?: string): Promise<void> {
    const config = JSON.stringify({ transform: {}, testTimeout: 60_000, cacheDirectory: '.cache', watchman: false });
    const flags = this.options.type === 'module' ? ['--experimental-vm-modules'] : [];
    const output = await run(
      this.dir,
      [process.execPath, ...flags, 'node_modules/jest/bin/jest.js', '--config', config, '-i', `dist/${spec}.spec.js`],
      { STORE_URL: storeUrl, NAMESPACE: uniqueName(), FORCE_COLOR: '0' },
    );
    expect(output).toMatch(/^Tests: +(\d+) passed, \1 total$/m);
  }

  /** Starts a compiled program. */
  start<Message>(program: string, ...args: string[]): Child<Message> {
    return startChild(`dist/${program}.js`, { cwd: this.dir, args });
  }

  /** Runs a JavaScript file of app/ to its end, and gives what it printed. */
  run(file: string, ...args: string[]): Promise<string> {
    return run(this.dir, [process.execPath, `src/${file}`, ...args]);
  }

  private write(file: string, json: object): void {
    writeFileSync(join(this.dir, file), JSON.stringify(json));
  }
}

import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { OFFLINE_PRISMA } from '../layers/prisma-client.js';
import { type Child, freshDatabase, lacks } from '../support/index.js';
import { Project } from './project.js';
import { run } from './release.js';

const SCHEMA = `
generator client {
  provider            = "prisma-client"
  output              = "./src/generated"
  moduleFormat        = "cjs"
  importFileExtension = "js"
}
datasource db {
  provider = "postgresql"
}
model Wallet {
  id      Int @id
  balance Int
}
`;

/** A function, so that it shares the tarball of the other projects. */
export function describePrismaProject(packed: () => { scratch: string; tarball: string }) {
  describe.skipIf(lacks('postgres'))('Nest 11 with Prisma and pg alone', () => {
    let dir: string;
    let project: Project;
    let url: string;
    let wallet: Child<any>;
    let report: any;

    beforeAll(async () => {
      const { scratch, tarball } = packed();
      dir = join(scratch, 'prisma');
      project = new Project(dir, {
        type: 'commonjs',
        platform: 'Express',
        compilerOptions: { module: 'nodenext', target: 'es2023', isolatedModules: true, skipLibCheck: true },
      });
      await project.install(
        // Prisma's own script would download an engine that generating does not use.
        '--ignore-scripts',
        tarball,
        ...['@nestjs/common@11.2.8', '@nestjs/core@11.2.8', 'reflect-metadata@0.2.2', 'rxjs@7.8.2', 'pg@8.23.1'],
        ...['prisma@7.10.1', '@prisma/client@7.10.1', '@prisma/adapter-pg@7.10.1'],
        ...['typescript@5.9.3', '@types/node@20.19.43'],
      );
      writeFileSync(join(dir, 'schema.prisma'), SCHEMA);
      await run(dir, ['npx', '--no', 'prisma', 'generate'], OFFLINE_PRISMA);
      await project.compile('wallet');
      url = await freshDatabase('postgres');
      wallet = project.start('wallet', url);
      report = await wallet.next(undefined, 120_000);
    });
    afterAll(() => wallet?.kill());

    it('type-checks against the generated client, with no other data layer installed', () => {
      expect(project.typeErrors).toEqual([]);
      expect(
        ['typeorm', 'drizzle-orm', 'kysely', 'sequelize', '@mikro-orm'].filter((name) => project.has(name)),
      ).toEqual([]);
    });

    it('locks across two instances, and rolls back an evicted holder', () => {
      expect(report.credited.toSorted((a: number, b: number) => a - b)).toEqual([1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
      expect([report.evicted, report.balance]).toEqual(['LockLostError', 10]);
    });

    it('runs the command line', async () => {
      const cli = (...args: string[]) =>
        run(dir, ['npx', '--no', 'nestjs-distributed-lock', ...args], { LOCK_URL: url });

      // It rejects on any exit code but 0.
      expect(await cli('doctor')).toContain('A lock was taken and freed');
      expect(JSON.parse(await cli('list', '--json'))).toMatchObject({
        locks: [{ key: 'nightly-report', holders: [{ pid: wallet.pid }] }],
      });
    });

    it('ends by itself once it is closed', async () => {
      wallet.send('end');
      expect(await wallet.exited).toEqual({ code: 0, signal: null });
    });
  });
}

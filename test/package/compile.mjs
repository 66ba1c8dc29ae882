// What `tsc` does, with the TypeScript of the project in the working directory. It checks the project's source and our
// declaration files, and not those of other packages, which would take most of the time.
import { createRequire } from 'node:module';
import { resolve } from 'node:path';

const load = createRequire(resolve('package.json'));
const ts = load('typescript');
const { fileNames, options, errors } = ts.parseJsonConfigFileContent(load('./tsconfig.json'), ts.sys, process.cwd());
const program = ts.createProgram(fileNames, options);
const isOurs = ({ fileName }) => !/\/node_modules\/(?!nestjs-distributed-lock\/)/.test(fileName);
const diagnostics = [
  ...errors,
  ...program.getOptionsDiagnostics(),
  ...program.getGlobalDiagnostics(),
  ...program
    .getSourceFiles()
    .filter(isOurs)
    .flatMap((file) => [
      ...program.getSyntacticDiagnostics(file),
      ...program.getSemanticDiagnostics(file),
      // File by file, since emitting the whole program checks all of it.
      ...program.emit(file).diagnostics,
    ]),
];
const host = { getCurrentDirectory: () => process.cwd(), getCanonicalFileName: (name) => name, getNewLine: () => '\n' };
process.stdout.write(ts.formatDiagnostics(diagnostics, host));

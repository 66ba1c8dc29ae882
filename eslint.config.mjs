import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import tseslint from 'typescript-eslint';

const NEST = '^@nestjs/';
const SELF = '^nestjs-distributed-lock(/|$)';
const ENTRY_POINTS = '^(\\.\\./)+(index|redis|zookeeper|typeorm|testing|terminus|opentelemetry)\\.js$';
const DRIVERS = { redis: 'ioredis', zookeeper: 'node-zookeeper-client', sql: 'typeorm' };
const ADD_ONS = ['nest-zookeeper', 'conformance', 'testing', 'terminus', 'opentelemetry'];
const BACKENDS = ['redis', 'zookeeper', 'sql', 'memory'];

/** @type {(...names: string[]) => string} */
const folder = (...names) => `^\\.\\.?/(.*/)?(${names.join('|')})/`;

/** @type {(own?: string) => string} */
const driversExcept = (own) => {
  const others = Object.entries(DRIVERS).filter(([backend]) => backend !== own);
  return `^(${others.map(([, driver]) => driver).join('|')}|pg|mysql2|better-sqlite3)(/|$)`;
};

/**
 * Forbids imports that match, dynamic ones and re-exports too.
 * @type {(files: string, message: string, patterns: string[]) => import('eslint').Linter.Config}
 */
const boundary = (files, message, patterns) => ({
  files: [files],
  rules: {
    'no-restricted-imports': ['error', { patterns: patterns.map((regex) => ({ regex, message })) }],
    'no-restricted-syntax': [
      'error',
      ...patterns.map((regex) => ({
        selector: `ImportExpression[source.value=/${regex.replaceAll('/', '\\x2f')}/]`,
        message,
      })),
    ],
  },
});

/** @type {(files: string, message: string, patterns: string[]) => import('eslint').Linter.Config} */
const layer = (files, message, patterns) => boundary(files, message, [...patterns, SELF, ENTRY_POINTS]);

export default defineConfig(
  globalIgnores(['**/dist/', 'coverage/']),
  js.configs.recommended,
  tseslint.configs.recommendedTypeChecked,
  {
    languageOptions: {
      parserOptions: {
        project: ['tsconfig.json', 'sample-app/watch/page/tsconfig.json', 'sample-app/load/tsconfig.json'],
        tsconfigRootDir: import.meta.dirname,
      },
    },
    linterOptions: { reportUnusedDisableDirectives: 'error' },
    rules: {
      eqeqeq: ['error', 'always', { null: 'ignore' }],
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
      '@typescript-eslint/no-unused-vars': ['error', { argsIgnorePattern: '^_', ignoreRestSiblings: true }],
      // Without the await, a `finally` that releases a lock runs before the work has ended.
      '@typescript-eslint/return-await': ['error', 'error-handling-correctness-only'],
      '@typescript-eslint/switch-exhaustiveness-check': ['error', { considerDefaultExhaustiveForUnions: true }],
      // `async` without `await` is how a function promises to reject rather than throw.
      '@typescript-eslint/require-await': 'off',
      // An abort reason or a caught value is passed on as it is.
      '@typescript-eslint/prefer-promise-reject-errors': [
        'error',
        { allowThrowingAny: true, allowThrowingUnknown: true },
      ],
    },
  },

  layer('lib/core/**/*.ts', 'core/ knows neither Nest nor any store.', [
    NEST,
    driversExcept(),
    folder('nest', 'backends', ...ADD_ONS),
  ]),
  layer('lib/nest/**/*.ts', 'nest/ knows core/, and no back end.', [driversExcept(), folder('backends', ...ADD_ONS)]),
  layer('lib/{conformance,testing}/**/*.ts', 'What users test with is tied to no driver and no test runner.', [
    driversExcept(),
    folder('redis', 'zookeeper', 'sql'),
    '^(vitest|jest|@jest/.*|node:test)$',
  ]),
  layer('lib/{terminus,opentelemetry}/**/*.ts', 'An integration knows core/ and nest/, and no back end.', [
    driversExcept(),
    folder('backends', 'conformance', 'testing'),
  ]),
  layer('lib/nest-zookeeper/**/*.ts', 'This joins nest/ to the ZooKeeper back end, and to no other.', [
    driversExcept(),
    folder('redis', 'sql', 'memory', 'conformance'),
  ]),
  BACKENDS.map((own) =>
    layer(`lib/backends/${own}/**/*.ts`, 'A back end knows core/ and its own driver, and nothing else.', [
      NEST,
      driversExcept(own),
      folder('nest', ...ADD_ONS, ...BACKENDS.filter((other) => other !== own)),
    ]),
  ),
  {
    files: ['lib/*.ts'],
    rules: {
      'no-restricted-syntax': [
        'error',
        {
          selector: 'Program > :not(ExportNamedDeclaration[source], ExportAllDeclaration)',
          message: 'An entry point holds only re-exports.',
        },
      ],
    },
  },
  {
    files: ['lib/**/*.ts'],
    // lib/ builds as both CommonJS and ESM.
    rules: { 'no-console': 'error', 'no-restricted-globals': ['error', 'require', '__dirname', '__filename'] },
  },
  boundary('sample-app/**/*.ts', 'The sample uses the public entry points only.', [
    '^(\\.\\./)+(lib|dist/(cjs|esm))/',
    '^nestjs-distributed-lock/(?!(redis|zookeeper|typeorm|testing|terminus|opentelemetry)$)',
  ]),

  {
    files: ['test/**'],
    rules: {
      '@typescript-eslint/explicit-function-return-type': 'off',
      '@typescript-eslint/no-explicit-any': 'off',
      '@typescript-eslint/no-unsafe-argument': 'off',
      '@typescript-eslint/no-unsafe-assignment': 'off',
      '@typescript-eslint/no-unsafe-call': 'off',
      '@typescript-eslint/no-unsafe-member-access': 'off',
      '@typescript-eslint/no-unsafe-return': 'off',
      '@typescript-eslint/unbound-method': 'off',
      // `await using _held = …` holds a lock without reading it.
      '@typescript-eslint/no-unused-vars': [
        'error',
        { argsIgnorePattern: '^_', ignoreRestSiblings: true, ignoreUsingDeclarations: true, varsIgnorePattern: '^_' },
      ],
    },
  },
  {
    files: ['**/*.{js,cjs,mjs}'],
    // Types are in JSDoc there, and the compiler knows the globals.
    rules: { '@typescript-eslint/explicit-function-return-type': 'off', 'no-undef': 'off' },
  },
);

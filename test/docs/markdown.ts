import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT } from '../support/index.js';

export interface Page {
  /** From the root of the checkout. */
  path: string;
  /** The text with its code blocks blanked out. */
  prose: string;
  blocks: { language: string; code: string; fenceLine: number }[];
}

const FENCED = /^([ \t]*)(`{3,})(\w*).*\n([^]*?)^[ \t]*\2[ \t]*$/gm;

export function parsePage(path: string, text: string): Page {
  const blocks = [...text.matchAll(FENCED)].map((match) => ({
    language: match[3]!,
    code: match[4]!,
    fenceLine: text.slice(0, match.index).split('\n').length,
  }));
  return { path, prose: text.replace(FENCED, ''), blocks };
}

export function readPage(path: string): Page {
  return parsePage(path, readFileSync(join(ROOT, path), 'utf8'));
}

/** The pages at the root, under docs/ and of the sample. */
export function readManual(): Page[] {
  return ['.', 'docs', 'sample-app'].flatMap((folder) =>
    readdirSync(join(ROOT, folder))
      .filter((name) => name.endsWith('.md'))
      .map((name) => readPage(join(folder, name))),
  );
}

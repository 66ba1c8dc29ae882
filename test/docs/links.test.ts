import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { ROOT } from '../support/index.js';
import { type Page, parsePage, readManual, readPage } from './markdown.js';

/** The anchors that GitHub gives a page's headings. */
function anchorsOf({ prose }: Page): string[] {
  const slugs = [...prose.matchAll(/^#+ +(.*)$/gm)].map(([, heading]) =>
    heading!
      .toLowerCase()
      .replace(/\]\(.*?\)|[^\p{L}\p{N} _-]/gu, '')
      .replaceAll(' ', '-'),
  );
  return slugs.map((slug, index) => {
    const earlier = slugs.slice(0, index).filter((other) => other === slug).length;
    return earlier ? `${slug}-${earlier}` : slug;
  });
}

function brokenLinks(page: Page): string[] {
  const text = page.prose.replace(/`[^`\n]*`/g, '');
  return [...text.matchAll(/(?:\]\(|^\[[^\]^]+\]: +|(?:src|href)=")([^\s)"]+)/gm)]
    .map(([, link]) => link!)
    .filter((link) => !/^[a-z]+:/.test(link))
    .filter((link) => {
      const [file, anchor] = decodeURI(link).split('#');
      const path = join(dirname(page.path), file!);
      if (path.startsWith('..') || !existsSync(join(ROOT, path))) return true;
      if (!anchor || (file && !file.endsWith('.md'))) return false;
      return !anchorsOf(file ? readPage(path) : page).includes(anchor);
    });
}

describe('relative links', () => {
  it.each(readManual())('lead somewhere in $path', (page) => {
    expect(brokenLinks(page)).toEqual([]);
  });

  it('are checked down to the heading', () => {
    const text = '## The `wait` option\n[a](#the-wait-option) [b](#lease) [c](../LICENSE) ![d](gone.png) [e](../..)';
    expect(brokenLinks(parsePage('docs/page.md', text))).toEqual(['#lease', 'gone.png', '../..']);
  });
});

import { AsyncLocalStorage } from 'node:async_hooks';
import type { Lock } from '../types/lock.js';
import { awaitMarked } from './marks.js';
import { sharedState } from './shared-state.js';

/** Something that code runs inside. `kind` stands in for `instanceof`, which fails between the two module formats. */
export interface Enclosure {
  readonly kind: 'lock' | 'transaction' | 'fenced call' | 'statement' | 'inheritance';
  /** Once it is `false`, it stays so. */
  readonly open: boolean;
}

/** One enclosure of a scope. A list, so that nested calls share their outer part and recursion takes linear memory. */
export interface ScopeLink {
  readonly enclosure: Enclosure;
  outer: Scope;
  /** For a lock: which of the nearest outer enclosures were awaiting its body when that began. */
  readonly awaitedBy: ReadonlySet<Enclosure> | undefined;
}

/**
 * What the async context is inside, innermost first. It only names candidates: the context also reaches listeners,
 * timers and the next task of a shared queue. `awaiting.ts` finds out which of them a call really belongs to.
 */
export type Scope = ScopeLink | undefined;

const storage = sharedState('scope', () => new AsyncLocalStorage<Scope>());

function skipClosed(scope: Scope): Scope {
  while (scope && !scope.enclosure.open) scope = scope.outer;
  return scope;
}

/** The scope of the running call. */
export function currentScope(): Scope {
  return storage.getStore();
}

/** Whether any enclosure of the scope is still open. */
export function isNested(scope: Scope): boolean {
  return skipClosed(scope) !== undefined;
}

/** The links whose enclosure is still open, innermost first. */
export function openLinks(scope: Scope): ScopeLink[] {
  const links: ScopeLink[] = [];
  for (let link = skipClosed(scope); link; link = link.outer) {
    links.push(link);
    // Closed ones are cut out, or a locked method that schedules its own next run would grow the scope for good.
    link.outer = skipClosed(link.outer);
  }
  return links;
}

/** The open enclosures of one kind, innermost first. */
export function enclosuresIn<T extends Enclosure>(scope: Scope, kind: T['kind']): T[] {
  const found: T[] = [];
  // Not `flatMap`, which is many times slower, and this runs for each statement of a transaction.
  for (const { enclosure } of openLinks(scope)) if (enclosure.kind === kind) found.push(enclosure as T);
  return found;
}

/** A copy of the scope without the enclosures that `drop` picks. */
export function without(scope: Scope, drop: (enclosure: Enclosure) => boolean): Scope {
  const kept = openLinks(scope).filter(({ enclosure }) => !drop(enclosure));
  return kept.reduceRight<Scope>((outer, link) => ({ ...link, outer }), undefined);
}

/** Whether `value` can be awaited. `in` comes first, since a strict proxy throws when an unknown name is read. */
export function isThenable(value: unknown): value is PromiseLike<unknown> {
  if (value instanceof Promise) return true;
  return typeof value === 'object' && value !== null && 'then' in value && typeof value.then === 'function';
}

/** Runs `fn` with `scope` as its context. */
export function runIn<T>(scope: Scope, fn: () => T): T {
  return storage.run(scope, fn);
}

/**
 * Runs `body` inside `enclosure`, where the calls that it awaits can see that it does. A thenable result is awaited
 * inside too, since a query builder starts its work only then.
 */
export function runInside<T>(
  outer: Scope,
  enclosure: Enclosure,
  body: () => T,
  awaitedBy?: ReadonlySet<Enclosure>,
): T | Promise<Awaited<T>> {
  return storage.run({ enclosure, outer: skipClosed(outer), awaitedBy }, () => {
    const result = body();
    return isThenable(result) ? (awaitMarked(enclosure, result) as Promise<Awaited<T>>) : result;
  });
}

/** Puts the rest of the calling function inside `enclosure`, where there is no body to run. Nothing can be seen to await. */
export function enter(enclosure: Enclosure): void {
  storage.enterWith({ enclosure, outer: skipClosed(currentScope()), awaitedBy: undefined });
}

/** The innermost lock of the running call, or `undefined` if it holds none. */
export function currentLock(): Lock | undefined {
  let link = currentScope();
  while (link && !(link.enclosure.kind === 'lock' && link.enclosure.open)) link = link.outer;
  return link?.enclosure as Lock | undefined;
}

/** Runs `fn` outside every lock and transaction, so that it queues like anybody else. */
export function detach<T>(fn: () => T): T {
  return currentScope() === undefined ? fn() : storage.run(undefined, fn);
}

// As entries come and go, V8 gives a Set or Map new tables, and links each old table to the next. Once one table has
// reached the old generation, those links promote every later one, with its entries. In collections that every call
// passes through, that costs more than the rest of their work, so the ones here are replaced now and then.

const DELETES_PER_MAP = 256;

/** A map whose entries come and go with each call. An iteration that is under way may still meet a deleted entry. */
export class BusyMap<Key, Value> {
  /** Read it anew each time, and delete only through `delete`. */
  current = new Map<Key, Value>();
  private deletes = 0;

  delete(key: Key): void {
    const { current } = this;
    if (current.size === 1 && current.has(key)) return void (this.current = new Map());
    current.delete(key);
    // The more there is to copy, the more seldom.
    if (++this.deletes < DELETES_PER_MAP + 8 * current.size) return;
    this.deletes = 0;
    this.current = new Map(current);
  }
}

/** What is due to be sent, oldest first and each once. */
export class DueSet<T> {
  private members: Set<T> | undefined;

  get size(): number {
    return this.members?.size ?? 0;
  }

  add(member: T): void {
    (this.members ??= new Set()).add(member);
  }

  delete(member: T): void {
    this.members?.delete(member);
  }

  /** Removes the `count` oldest members, and returns them. */
  take(count = Infinity): T[] {
    const { members } = this;
    if (!members) return [];
    if (members.size > count) return takeFirst(members, count);
    this.members = undefined;
    return [...members];
  }
}

/** Removes the `count` oldest members of `set`, and returns them. */
export function takeFirst<T>(set: Set<T>, count: number): T[] {
  const taken: T[] = [];
  if (set.size === 0 || count <= 0) return taken;
  for (const member of set) {
    set.delete(member);
    if (taken.push(member) >= count) break;
  }
  return taken;
}

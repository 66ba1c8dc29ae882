/** A member's place in a `Roster`. */
export interface RosterPlace<T> {
  readonly member: T;
  earlier: RosterPlace<T> | undefined;
  later: RosterPlace<T> | undefined;
}

/**
 * Members in the order of their coming, for those that come and go with every call. A `Set` would rebuild its table
 * every few calls, and V8 keeps the old tables, with their members, until its next full collection.
 */
export class Roster<T> implements Iterable<T> {
  size = 0;
  private first: RosterPlace<T> | undefined;
  private last: RosterPlace<T> | undefined;

  add(member: T): RosterPlace<T> {
    const place: RosterPlace<T> = { member, earlier: this.last, later: undefined };
    if (this.last) this.last.later = place;
    else this.first = place;
    this.size++;
    return (this.last = place);
  }

  /** Does nothing if the place has been given up before. */
  remove(place: RosterPlace<T>): void {
    const { earlier, later } = place;
    if (!earlier && this.first !== place) return;
    place.earlier = place.later = undefined;
    if (earlier) earlier.later = later;
    else this.first = later;
    if (later) later.earlier = earlier;
    else this.last = earlier;
    this.size--;
  }

  /** Copy it first if members may leave meanwhile. */
  *[Symbol.iterator](): Iterator<T> {
    for (let place = this.first; place; place = place.later) yield place.member;
  }
}

import { RATE } from '../history.js';
import { stretched } from '../world.js';
import { byStart, endOf, type Rule, type Use } from './uses.js';

/** A caller has its place within this many messages, which allows for writes that lose a race. */
const TRIPS_TO_QUEUE = 16;

const grantedAt = ({ worked }: Use) => worked?.value;
const costOf = (uses: Use[]) => uses.reduce((sum, { cost }) => sum + cost!, 0);
const namesOf = (uses: Use[]) => uses.map(({ call }) => call).join(', ');

/** No window has more than the limit, and a grant leaves room for all who asked before it and still wait. */
export const rateLimit: Rule = function* (uses, { kept, tripOf }) {
  const grants = byStart(uses).sort((a, b) => grantedAt(a)! - grantedAt(b)!);
  for (const [index, grant] of grants.entries()) {
    const at = grantedAt(grant)!;
    const window = grants.slice(0, index + 1).filter((other) => grantedAt(other)! > at - RATE.per);
    const [from, to] = [Math.min(...window.map(({ at }) => at)), Math.max(...window.map(({ worked }) => worked!.at))];
    if (!kept(from, to)) continue;
    if (costOf(window) > RATE.limit) {
      yield [to, `${namesOf(window)} were granted ${costOf(window)} within ${at - grantedAt(window[0]!)!} ms`];
      continue;
    }
    const ahead = uses.filter((other) => {
      if (other.at >= grant.at || endOf(other) < at || !kept(other.at, at)) return false;
      const marginMs = stretched(TRIPS_TO_QUEUE * tripOf(other.worker, other.at, endOf(other)));
      // One that is refused gives up its place before it hears of that.
      const stillWaits = (grantedAt(other) ?? endOf(other) - marginMs) > at;
      return stillWaits && other.at + marginMs < grant.at;
    });
    if (costOf(window) + costOf(ahead) > RATE.limit) yield [to, `${grant.call} took the room of ${namesOf(ahead)}`];
  }
};

import { EXTENDED_MS, RESERVED_MS } from '../history.js';
import { byStart, endOf, type Rule, succeeded, type Use } from './uses.js';

const tokenOf = ({ worked }: Use) => worked!.value!;
const durationOf = ({ recipe }: Use) => (recipe === 'reservation' ? RESERVED_MS : EXTENDED_MS);

/** Until when a reservation certainly stood, and from when it certainly did not, after what any process did to it. */
function spanOf(made: Use, about: Use[]): { heldUntil: number; goneFrom: number } {
  const writes = [made, ...about.filter(({ recipe }) => recipe === 'reservation extend')];
  const releases = about.filter(({ recipe }) => recipe === 'reservation release');
  // The store's clock counts whole milliseconds. The result of a call is the `expiresAt` that it was told.
  const promised = writes
    .filter(succeeded)
    .flatMap((use) => [use.at + durationOf(use) - 1, Number(use.returned!.value)]);
  // An extension that was not answered may be applied at any time. So may one whose repeat has found the end.
  const possible = writes.map((use) => {
    if (succeeded(use)) return endOf(use) + durationOf(use);
    return use.returned?.code === 'LOCK_LOST' ? endOf(use) : Infinity;
  });
  return {
    heldUntil: Math.min(Math.max(...promised), ...releases.map(({ at }) => at)),
    goneFrom: Math.min(Math.max(...possible), ...releases.filter(succeeded).map(endOf)),
  };
}

/** Reservations do not overlap and their tokens rise. A ticket works in every process for as long as its reservation. */
export const reservation: Rule = function* (uses, { kept }) {
  const held = byStart(uses.filter(({ recipe }) => recipe === 'reservation'));
  for (const earlier of held) {
    const token = tokenOf(earlier);
    const about = uses.filter((use) => use.token === token);
    const { heldUntil, goneFrom } = spanOf(earlier, about);
    for (const later of held.filter((other) => other !== earlier)) {
      const { at } = later.worked!;
      if (later.at > earlier.worked!.at && tokenOf(later) <= token) {
        yield [at, `${later.call} got no higher token than ${earlier.call}`];
      }
      if (tokenOf(later) >= token && at < heldUntil && kept(Math.min(earlier.at, later.at), Math.max(heldUntil, at))) {
        yield [at, `${later.call} reserved what ${earlier.call} still had`];
      }
    }
    const replacedAt = held.find((later) => tokenOf(later) > token)?.worked!.at ?? Infinity;
    for (const use of about.filter(({ recipe }) => recipe !== 'reservation release')) {
      const [at, names] = [endOf(use), `${use.call} found the reservation of ${earlier.call}`];
      const isFound = succeeded(use) && use.returned!.value !== undefined;
      const isMissed = succeeded(use) ? !isFound : use.returned?.code === 'LOCK_LOST';
      if (use.worked && tokenOf(use) !== token) yield [at, `${names} with another token`];
      if (isFound && use.at > Math.min(goneFrom, replacedAt)) yield [at, `${names} after its end`];
      if (isMissed && at < heldUntil && kept(earlier.at, at)) yield [at, `${names} gone before its end`];
    }
  }
};

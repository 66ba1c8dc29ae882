import { byStart, endOf, only, type Rule, succeeded, type Use } from './uses.js';

const releasesOf = (uses: Use[], { call }: Use) => byStart(uses.filter(({ of }) => of === call));
const tokenOf = ({ worked }: Use) => BigInt(worked!.value!);

/** Until when a reservation certainly stood: as its result says, unless another process began to release it sooner. */
function stoodUntil(uses: Use[], reserved: Use): number {
  return Math.min(Number(reserved.returned?.value ?? -Infinity), releasesOf(uses, reserved)[0]?.worked!.at ?? Infinity);
}

/** From when it certainly no longer stood. */
function endedBy(uses: Use[], reserved: Use): number {
  const expiry = succeeded(reserved) ? endOf(reserved) + (reserved.lastsMs ?? Infinity) : Infinity;
  const successors = byStart(only(uses, 'reservation')).filter(({ at }) => at > reserved.worked!.at);
  const releases = releasesOf(uses, reserved).filter(succeeded);
  return Math.min(expiry, successors[0]?.worked!.at ?? Infinity, ...releases.map(endOf));
}

/** A ticket resumes its own reservation, for as long as that stands and no longer. */
const resume: Rule = function* (uses, { kept }) {
  for (const use of only(uses, 'reservation resume').filter(succeeded)) {
    const reserved = uses.find(({ call }) => call === use.of)!;
    const { at, value } = use.returned!;
    if (value !== undefined && BigInt(value) !== tokenOf(reserved)) {
      yield [at, `${use.call} resumed ${reserved.call} with another token`];
    }
    if (!kept(reserved.at, at)) continue;
    if (value === undefined && at < stoodUntil(uses, reserved)) {
      yield [at, `${use.call} could not resume ${reserved.call}, which still stood`];
    }
    if (value !== undefined && use.at > endedBy(uses, reserved)) {
      yield [at, `${use.call} resumed ${reserved.call}, which had ended`];
    }
  }
};

/** A key has one reservation at a time, and their tokens rise. */
export const reservation: Rule = function* (uses, { kept }) {
  const held = byStart(only(uses, 'reservation'));
  for (const earlier of held) {
    const until = stoodUntil(uses, earlier);
    for (const later of held) {
      if (earlier === later) continue;
      const { at } = later.worked!;
      const isAfter = later.at > earlier.worked!.at;
      if (isAfter && tokenOf(later) <= tokenOf(earlier)) {
        yield [at, `${later.call} got no higher token than ${earlier.call}`];
      }
      const overlaps = tokenOf(later) >= tokenOf(earlier) && at < until;
      if (overlaps && kept(Math.min(earlier.at, later.at), Math.max(endOf(earlier), at))) {
        yield [at, `${later.call} reserved what ${earlier.call} still had`];
      }
    }
  }
  yield* resume(uses, { kept });
};

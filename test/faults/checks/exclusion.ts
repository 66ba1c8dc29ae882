import type { Belief, Finding } from './calls.js';
import type { Excuses } from './excuses.js';

const describe = ({ call, mode, token }: Belief) => `${call} (${mode}, token ${token})`;

/** For each belief, those that had begun before it and certainly had not ended. */
function* encounters(beliefs: readonly Belief[]): Generator<[Belief, Belief[]]> {
  let active: Belief[] = [];
  for (const belief of beliefs) {
    active = active.filter(({ to }) => to > belief.from);
    yield [belief, active.filter(({ from }) => from < belief.to)];
    active.push(belief);
  }
}

/** An exclusive holder is alone. */
export function* checkOverlap(beliefs: readonly Belief[], excuses: Excuses): Generator<Finding> {
  for (const [later, inside] of encounters(beliefs)) {
    for (const earlier of inside) {
      if (later.mode === 'semaphore' || (later.mode === 'read' && earlier.mode === 'read')) continue;
      const ms = Math.max(0, Math.round(Math.min(earlier.to, later.to) - later.from));
      yield {
        check: 'overlap',
        at: later.from,
        text: `${describe(earlier)} and ${describe(later)} both believed that they held ${later.key}, for ${ms} ms`,
        excuse: excuses(earlier, later, beliefs) ?? excuses(later, earlier, beliefs),
      };
    }
  }
}

/** A semaphore has at most `permits` holders. */
export function* checkPermits(beliefs: readonly Belief[], excuses: Excuses): Generator<Finding> {
  for (const [latest, inside] of encounters(beliefs)) {
    if (latest.mode !== 'semaphore' || inside.length < latest.permits) continue;
    const holders = [...inside, latest];
    const stale = holders.flatMap(
      (holder) => holders.map((other) => other !== holder && excuses(holder, other, beliefs)).find(Boolean) || [],
    );
    yield {
      check: 'permits',
      at: latest.from,
      text: `${latest.key} has ${latest.permits} permits, and was held by ${holders.map(({ call }) => call).join(', ')}`,
      excuse: holders.length - stale.length <= latest.permits ? stale[0] : undefined,
    };
  }
}

/** An exclusive holder's token is above that of every one that certainly entered before it. */
export function* checkTokens(beliefs: readonly Belief[], excuses: Excuses): Generator<Finding> {
  const exclusive = beliefs.filter(({ mode }) => mode === 'exclusive' || mode === 'write');
  let highest: Belief | undefined;
  let passed = 0;
  for (const belief of [...exclusive].sort((a, b) => a.enteringAt - b.enteringAt)) {
    for (let earlier; (earlier = exclusive[passed]) && earlier.from < belief.enteringAt; passed++) {
      if (!highest || earlier.token > highest.token) highest = earlier;
    }
    if (!highest || belief.token > highest.token) continue;
    yield {
      check: 'tokens',
      at: belief.from,
      text: `${describe(belief)} entered ${belief.key} after ${describe(highest)}`,
      // No exception allows the same token twice.
      excuse: belief.token === highest.token ? undefined : excuses(belief, highest, beliefs),
    };
  }
}

import type { Dialect } from '../../sql-schema/dialects.js';
import type { OwnClaim } from './local-queue.js';
import { select, type Select } from './script.js';
import type { Statements } from './statements.js';

/** The steps that delete released claims. `released` gets a row for each holder that was still there. */
export function releaseSteps(
  sql: Statements,
  releases: readonly OwnClaim[],
  dialect: Dialect,
): { check?: Select; removal?: string | Select; released?: Select } {
  if (releases.length === 0) return {};
  const removal = sql.remove(releases.map(({ claim }) => claim.id));
  const holders = releases.filter(({ checksRelease }) => checksRelease);
  if (holders.length === 0) return { removal };
  if (dialect.name === 'postgres') {
    const released = select(`${removal} RETURNING id`);
    return { removal: released, released };
  }
  const released = select(sql.selectIds(holders.map(({ claim }) => claim.id)));
  return { check: released, removal, released };
}

/** The kinds of work that a run counts, by the workers that do them. */
export const WORK_KINDS = {
  current: [
    'updates through TypeORM',
    'updates through Kysely',
    'updates by a listener',
    "updates in the caller's transaction",
    'read locks, several at once',
    'permits, several at once',
    'terms as leader',
    'results of once',
    'grants of a rate limit',
    'reservations',
    'tickets resumed elsewhere',
    'latches passed',
    'barriers passed',
    'ticks run',
  ],
  released: ['updates by the released version'],
} as const;

export type WorkKind = (typeof WORK_KINDS)[keyof typeof WORK_KINDS][number];

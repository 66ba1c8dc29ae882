/** A mistake that somebody could make in lib/, as the one piece of text that it replaces. */
export interface PlantedBug {
  name: string;
  file: string;
  right: string;
  wrong: string;
}

export const PLANTED_BUGS: PlantedBug[] = [
  {
    name: 'The deadline is counted from the reply',
    file: 'core/acquiring/batch-claim.ts',
    right: 'sentAtMonoMs + leaseMs * TRUSTED_SHARE',
    wrong: 'this.clock.now() + leaseMs * TRUSTED_SHARE',
  },
  {
    name: 'A holder trusts the whole lease, with no allowance for drift',
    file: 'store/clock.ts',
    right: 'const TRUSTED_SHARE = 0.9;',
    wrong: 'const TRUSTED_SHARE = 1;',
  },
  {
    name: 'A turn starts on a stale claim',
    file: 'core/acquiring/batch-claim.ts',
    right: "this.mode === 'read') && this.fresh;",
    wrong: "this.mode === 'read') && this.leaseMs > 0;",
  },
  {
    name: 'The turns of a batch share one token',
    file: 'core/acquiring/batch.ts',
    right: 'TURNS[this.turnsTaken++]',
    wrong: 'TURNS[this.turnsTaken++ && 0]',
  },
  {
    name: 'A batch takes callers after its window',
    file: 'core/acquiring/batch.ts',
    right: 'return this.keyState.connection.runtime.clock.now() <= this.openUntilMonoMs;',
    wrong: 'return this.newest.token === undefined;',
  },
  {
    name: 'Two claims of one process count as neighbours, though another stands between them',
    file: 'core/acquiring/key-state.ts',
    right: 'behind.adjoins &&= claim.adjoins && ahead !== undefined;',
    wrong: 'behind.adjoins &&= ahead !== undefined;',
  },
  {
    name: '`assertHeld()` relies on the timer, and does not read the clock',
    file: 'core/holding/hold.ts',
    right: 'if (now >= this.claim.heldUntilMonoMs) {',
    wrong: "if (now >= this.claim.heldUntilMonoMs && new Error().stack?.includes('onTimer')) {",
  },
  {
    name: 'A renewal that finds the claim gone brings it back',
    file: 'store/client/tracked-claim.ts',
    right: 'if (this.end()) this.claim.drop(reason);',
    wrong: "if (this.state === 'ended') return; this.state = 'new'; this.token = undefined; this.refresh();",
  },
  {
    name: 'A claim whose request went unanswered still counts as in flight',
    file: 'store/client/claim-tracker.ts',
    right: "of [...renewals, ...enqueues]) tracked.inFlight = 'no';",
    wrong: "of enqueues) tracked.inFlight = 'no';",
  },
  {
    name: '`once` does not look for a result again under the lock',
    file: 'recipes/once/once.ts',
    right: '?? (await begin(call));',
    wrong: ';',
  },
  {
    name: 'A write of a record that lost the race counts as done',
    file: 'recipes/shared/shared-record.ts',
    right: 'if (!outcome.written) continue;',
    wrong: '',
  },
];

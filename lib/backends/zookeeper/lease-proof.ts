/**
 * Works out, for one connection, the time from which the leader is known to count the session's timeout.
 *
 * A follower does not pass on a sign of life with the request that gave it. It saves it for the leader's next ping,
 * which comes every half tick. So a write that succeeds just before the follower is cut off has renewed nothing. But
 * a write that was sent half a tick after an earlier reply travels behind the answer to such a ping, and proves that
 * the leader has heard of that earlier request. A session lasts two ticks or more, so a quarter of it is long enough.
 */
export class LeaseProof {
  private readonly unproven: { readonly sentAtMonoMs: number; readonly reportedByMonoMs: number }[] = [];

  /** The handshake itself goes through the leader, so the proof starts with the time at which that was begun. */
  constructor(
    private provenMonoMs: number,
    private readonly timeoutMs: number,
  ) {}

  /** The server has answered a heartbeat, which was a sign of life. */
  answered(sentAtMonoMs: number, answeredAtMonoMs: number): void {
    this.unproven.push({ sentAtMonoMs, reportedByMonoMs: answeredAtMonoMs + this.timeoutMs / 4 });
    // An idle session proves nothing, and the write that ends its idleness can use only the latest few.
    if (this.unproven.length > 8) this.unproven.shift();
  }

  /** A write that was sent at this time has succeeded. Gives the time from which the session is sure to last. */
  written(sentAtMonoMs: number): number {
    while (this.unproven[0] && this.unproven[0].reportedByMonoMs <= sentAtMonoMs) {
      this.provenMonoMs = this.unproven[0].sentAtMonoMs;
      this.unproven.shift();
    }
    return this.provenMonoMs;
  }
}

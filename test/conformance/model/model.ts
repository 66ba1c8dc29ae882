// What the promises say must happen with batchWindow 0, in as few lines as can say it. It shares no code with lib/.

export type Mode = 'exclusive' | 'write' | 'read' | 'semaphore';
export type State = 'waiting' | 'running' | 'done' | 'cancelled' | 'LOCK_TIMEOUT' | 'LOCK_USAGE';

export interface Request {
  key: string;
  mode: Mode;
  permits: number;
  instance: number;
  waitMs: number;
}

export interface Call extends Request {
  id: number;
  state: State;
  deadlineMs: number;
  /** The call from whose work this one was made. */
  caller?: Call;
  /** The call whose lock it re-enters. */
  lender?: Call;
}

const isWriter = ({ mode }: Request) => mode === 'exclusive' || mode === 'write';

/** A semaphore and a lock with one key are unrelated. */
export const queueOf = ({ key, mode }: Pick<Request, 'key' | 'mode'>) =>
  `${mode === 'semaphore' ? 'semaphore' : 'lock'} ${key}`;

export class Model {
  readonly calls: Call[] = [];
  nowMs = 0;

  inState(state: State): Call[] {
    return this.calls.filter((call) => call.state === state);
  }

  /** A call keeps its lock while it runs, and while any branch that re-entered does. */
  holds(call: Call): boolean {
    return call.state === 'running' || (call.state === 'done' && this.borrowers(call).some((one) => this.holds(one)));
  }

  /** The claims that the store has in one queue. */
  claims(queue: string): { holders: Call[]; waiters: Call[] } {
    const all = this.calls.filter((call) => !call.lender && queueOf(call) === queue);
    return { holders: all.filter((call) => this.holds(call)), waiters: all.filter(({ state }) => state === 'waiting') };
  }

  /** The promises leave open what a chain gets that asks for a lock which only its cousins still hold, or that writes inside a read inside a write. */
  isDefined(request: Request, caller: Call | undefined): boolean {
    const lender = this.lenderFor(request, caller);
    if (lender?.state === 'done') return false;
    for (let outer = lender?.lender; outer; outer = outer.lender) {
      if (isWriter(request) && lender?.mode === 'read' && isWriter(outer)) return false;
    }
    return true;
  }

  /** They also leave open whether readers may join a read that outlives its write, and what becomes of waiting branches. */
  mayEnd(call: Call): boolean {
    const below = (outer: Call): Call[] => this.borrowers(outer).flatMap((one) => [one, ...below(one)]);
    const outlives = (one: Call) =>
      one.state === 'waiting' || (isWriter(call) && one.mode === 'read' && this.holds(one));
    return !below(call).some(outlives);
  }

  ask(request: Request, caller: Call | undefined): Call {
    const lender = this.lenderFor(request, caller);
    const deadlineMs = this.nowMs + request.waitMs;
    const call: Call = { ...request, id: this.calls.length, state: 'waiting', deadlineMs, caller, lender };
    this.calls.push(call);
    if (lender?.mode === 'read' && isWriter(call)) call.state = 'LOCK_USAGE';
    this.admit();
    if (call.state === 'waiting' && request.waitMs === 0) call.state = 'LOCK_TIMEOUT';
    return call;
  }

  finish(call: Call, state: State): void {
    call.state = state;
    this.admit();
  }

  advance(ms: number): void {
    this.nowMs += ms;
    for (const call of this.inState('waiting').sort((a, b) => a.deadlineMs - b.deadlineMs || 0)) {
      if (call.state === 'waiting' && call.deadlineMs <= this.nowMs) this.finish(call, 'LOCK_TIMEOUT');
    }
  }

  private borrowers(call: Call): Call[] {
    return this.calls.filter(({ lender }) => lender === call);
  }

  private lenderFor(request: Request, caller: Call | undefined): Call | undefined {
    if (!caller) return undefined;
    return queueOf(caller) === queueOf(request) && this.holds(caller) ? caller : this.lenderFor(request, caller.caller);
  }

  /** Branches of one holder treat each other as separate callers do, with one permit among them. */
  private admit(): void {
    for (const call of this.inState('waiting')) {
      const rivals = this.calls.filter((one) => one.lender === call.lender && queueOf(one) === queueOf(call));
      if (rivals.find(({ state }) => state === 'waiting') !== call) continue;
      const holders = rivals.filter((one) => this.holds(one));
      const fits =
        call.mode === 'semaphore'
          ? holders.length < (call.lender ? 1 : call.permits)
          : holders.every(({ mode }) => mode === 'read' && call.mode === 'read');
      if (fits) call.state = 'running';
    }
  }
}

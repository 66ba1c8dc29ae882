import type { ClaimRequest, DriverHost, StoreDriver } from '../../lib/store/client/driver.js';
import { SilenceWatch } from '../../lib/store/client/silence-watch.js';
import type { TrackedClaim } from '../../lib/store/client/tracked-claim.js';
import { EVICTED, type LockState, type LockTarget } from '../../lib/store/contract.js';
import type { RecordStore } from '../../lib/store/records.js';
import type { Link, Socket } from './network.js';
import type { Client, Server, Status } from './server.js';

interface Reply {
  released: boolean[];
  renewed: Status[];
  enqueued: Status[];
  /** For each renewal and then each enqueue, this process's claim that stands directly ahead. */
  neighbours: (string | undefined)[];
}

/** What the real `DriverStore` needs to reach the simulated store. */
export class SimulatedDriver implements StoreDriver<Reply>, Client {
  /** For each record, the store's time of the last write that this process saw acknowledged. */
  readonly writtenAtMs = new Map<string, number>();
  readonly watches = new Map<string, () => void>();
  private host!: DriverHost;
  private socket: Socket | undefined;
  /** `DriverStore` watches only the requests about claims. As on a real back end, the driver watches the others. */
  private readonly silence: SilenceWatch;

  readonly records: RecordStore = {
    read: (key) => this.ask(() => this.server.read(key)),
    write: async (key, expected, content) => {
      const outcome = await this.ask(() => this.server.write(key, expected, content), true);
      if (outcome.written) this.writtenAtMs.set(key, outcome.record!.writtenAtMs);
      return outcome;
    },
    watch: (key, onChange) => {
      this.watches.set(key, onChange);
      this.placeWatch(key);
      return () => void this.watches.delete(key);
    },
    list: (prefix) => this.ask(() => this.server.list(prefix)),
  };

  constructor(
    private readonly server: Server,
    private readonly link: Link,
    leaseMs: number,
  ) {
    const progress = () => this.socket?.progress;
    this.silence = new SilenceWatch(link.machine, leaseMs / 4, progress, (cause) => this.host.fail(cause, 'outage'));
  }

  get pid(): number {
    return this.link.machine.pid;
  }

  async connect(host: DriverHost): Promise<void> {
    this.host = host;
    this.socket = this.link.open((cause) => host.fail(cause));
    await this.ping();
    for (const key of this.watches.keys()) this.placeWatch(key);
  }

  disconnect(cause: Error): void {
    this.silence.stop();
    this.socket?.close(cause);
  }

  close(): void {
    this.disconnect(new Error('the back end is closed'));
  }

  send({ releases, renewals, enqueues }: ClaimRequest): Promise<Reply> {
    return this.ask(() => ({
      released: releases.map(({ claim }) => this.server.release(claim)),
      renewed: renewals.map(({ claim }) => this.server.renew(claim)),
      enqueued: enqueues.map(({ claim }) => this.server.enqueue(claim, this)),
      neighbours: [...renewals, ...enqueues].map(({ claim }) => this.server.neighbourOf(claim)),
    }));
  }

  receive(reply: Reply, { releases, renewals, enqueues, sentAtMonoMs }: ClaimRequest): void {
    const { released, renewed, enqueued, neighbours } = reply;
    const found = (tracked: TrackedClaim, status: Status) => {
      tracked.holdBack(status === 'held back' ? 'it has restarted' : undefined);
      tracked.found(typeof status === 'bigint' ? status : undefined, sentAtMonoMs);
    };
    releases.forEach((tracked, at) => released[at] || tracked.missingAtRelease());
    renewals.forEach((tracked, at) => (renewed[at] === 'gone' ? tracked.drop() : found(tracked, renewed[at]!)));
    enqueues.forEach((tracked, at) => (enqueued[at] === 'gone' ? tracked.refuse() : found(tracked, enqueued[at]!)));
    // A store need not say so, and may say so late or again. Here each renewal is another chance.
    for (const [at, tracked] of [...renewals, ...enqueues].entries()) {
      if (neighbours[at] && this.link.machine.random() < 0.9) tracked.follows(neighbours[at]);
    }
  }

  inspect(target: LockTarget): Promise<LockState> {
    return this.ask(() => this.server.inspect(target));
  }

  evict(target: LockTarget): Promise<void> {
    return this.ask(() => this.server.evict(target));
  }

  list(): Promise<LockTarget[]> {
    return Promise.reject(new Error('The simulation lists no locks.'));
  }

  ping(): Promise<void> {
    return this.ask(() => undefined);
  }

  granted(id: string, token: bigint): void {
    this.socket?.push(() => this.host.claims.get(id)?.grant(token));
  }

  evicted(id: string): void {
    this.socket?.push(() => this.host.claims.get(id)?.drop(EVICTED));
  }

  changed(key: string): void {
    if (this.watches.has(key)) this.socket?.push(() => this.watches.get(key)?.());
  }

  private placeWatch(key: string): void {
    // After a failure, the next connection places it.
    this.ask(() => this.server.watch(key, this)).then(
      () => this.watches.get(key)?.(),
      () => undefined,
    );
  }

  private ask<T>(serve: () => T, answersLast = false): Promise<T> {
    const answer = this.socket!.request(serve, answersLast);
    if (this.socket!.progress !== undefined) this.silence.start();
    return answer.then((value) => (this.silence.answered(), value));
  }
}

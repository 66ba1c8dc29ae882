import type { ManagedServer } from './managed.js';
import { startPostgres } from './postgres.js';
import { type FaultProxy, startProxy } from './proxy.js';
import { until } from '../system/until.js';

/** A PostgreSQL primary that an asynchronous standby can replace. Clients follow, as through a proxy or a DNS name. */
export class PostgresPair implements AsyncDisposable {
  private standby: { server: ManagedServer; link: FaultProxy } | undefined;
  private readonly routes: FaultProxy[];

  constructor(
    public primary: ManagedServer,
    private readonly front: FaultProxy,
  ) {
    this.routes = [front];
  }

  /** Leads to whichever server is the primary. */
  get url(): string {
    return this.front.url;
  }

  /** One more way to whichever server is the primary. */
  async addRoute(): Promise<FaultProxy> {
    const proxy = await startProxy(this.primary.url);
    this.routes.push(proxy);
    return proxy;
  }

  /** Copies the primary, and resolves once the copy is streaming its commits. */
  async addStandby(): Promise<void> {
    const link = await startProxy(this.primary.url);
    const server = await startPostgres({ standbyOf: link.url });
    this.standby = { server, link };
    await until(() => server.log().includes('started streaming WAL'), { what: 'the standby to stream' });
  }

  /** The standby gets no further commit. */
  stallStandby(): void {
    this.standby!.link.silence();
  }

  /** Deletes the primary, and resolves once the standby takes writes in its place. */
  async promote(): Promise<void> {
    const { server, link } = this.standby!;
    await this.primary.stop();
    await link.stop();
    [this.primary, this.standby] = [server, undefined];
    // Clients may come while it is still read-only.
    for (const route of this.routes) route.target = server.url;
    await server.run('pg_ctl', 'promote', '-D', 'data', '--wait');
  }

  async stop(): Promise<void> {
    const parts = [this.primary, this.standby?.server, this.standby?.link, ...this.routes];
    await Promise.all(parts.flatMap((part) => part?.stop() ?? []));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }
}

/** Starts the primary. It has no standby until `addStandby`. */
export async function startPostgresPair(): Promise<PostgresPair> {
  const primary = await startPostgres();
  return new PostgresPair(primary, await startProxy(primary.url));
}

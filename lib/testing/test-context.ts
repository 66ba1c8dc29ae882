import type { DistributedLockOptions } from '../core/types/options.js';
import type { ConformanceFixture, ConformanceLink, ConformanceSpace, FixtureAbility } from './fixture.js';
import { Instance } from './instance.js';

/** So long that neither an expiry nor a renewal can make up for a missed release or a missed wake-up. */
const LONG_LEASE_MS = 60_000;

/** What a case needs: an ability, a full `queue` or the lack of one, or waiters that are woken by a `push`. */
export type Need = FixtureAbility | 'queue' | 'exclusiveOnly' | 'push';

/** A case before it is bound to a fixture. */
export interface CaseDefinition {
  readonly name: string;
  readonly needs: readonly Need[];
  readonly run: (context: TestContext) => Promise<void>;
}

/** Defines a case. */
export function check(
  name: string,
  needs: readonly Need[],
  run: (context: TestContext) => Promise<void>,
): CaseDefinition {
  return { name, needs, run };
}

/** The name space and the instances of one case. */
export class TestContext {
  /** The short lease, for cases that wait for one to run out. */
  readonly leaseMs: number;
  readonly slackMs: number;
  private readonly instances: Instance[] = [];
  private readonly links: ConformanceLink[] = [];
  private readonly spaces: ConformanceSpace[];

  private constructor(
    private readonly fixture: ConformanceFixture,
    readonly space: ConformanceSpace,
  ) {
    this.leaseMs = fixture.leaseMs ?? 2000;
    this.slackMs = fixture.slackMs ?? 1900;
    this.spaces = [space];
  }

  /** Runs `body` in a fresh name space, and closes whatever it started. */
  static async run(fixture: ConformanceFixture, body: (context: TestContext) => Promise<void>): Promise<void> {
    const context = new TestContext(fixture, await fixture.createSpace());
    try {
      await body(context);
    } finally {
      await context.close();
    }
  }

  /** A further name space of the same store. */
  async otherSpace(): Promise<ConformanceSpace> {
    const space = await this.fixture.createSpace();
    this.spaces.push(space);
    return space;
  }

  /** A link that no instance uses yet. */
  async link(space = this.space): Promise<ConformanceLink> {
    const link = await space.link();
    this.links.push(link);
    return link;
  }

  /** An instance that may not have reached the store yet. */
  boot(link: ConformanceLink, options: DistributedLockOptions = {}): Instance {
    const backend = options.backends ? undefined : link.backend;
    const instance = new Instance(link, { backend, lease: LONG_LEASE_MS, shutdownTimeout: 0, ...options });
    this.instances.push(instance);
    return instance;
  }

  /** A connected instance with a link of its own. */
  async start(options?: DistributedLockOptions): Promise<Instance> {
    const instance = this.boot(await this.link(), options);
    await instance.untilConnected();
    // A busy database may take longer to create its tables than a short lease allows, which is rightly logged.
    instance.warnings.length = 0;
    return instance;
  }

  /** Two connected instances. `options` are those of the first. */
  pair(options?: DistributedLockOptions): Promise<[Instance, Instance]> {
    return Promise.all([this.start(options), this.start()]);
  }

  /** Three connected instances. `options` are those of the first. */
  trio(options?: DistributedLockOptions): Promise<[Instance, Instance, Instance]> {
    return Promise.all([this.start(options), this.start(), this.start()]);
  }

  private async close(): Promise<void> {
    await Promise.all(this.instances.map((instance) => instance.close()));
    await Promise.all(this.links.map(async (link) => link.close?.()));
    await Promise.all(this.spaces.map(async (space) => space.close?.()));
  }
}

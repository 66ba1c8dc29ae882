import { Injectable, type OnModuleInit, ServiceUnavailableException } from '@nestjs/common';
import { ZooKeeperNodes } from 'nestjs-distributed-lock/zookeeper';

const INSTANCES = '/inventory-sample/instances';

/** A service registry: one ephemeral node for each live instance, named after its address. */
@Injectable()
export class RegistryService implements OnModuleInit {
  private urls: string[] | undefined;

  constructor(private readonly nodes: ZooKeeperNodes) {}

  /** The watch survives reconnects and session expiry, and ends at shutdown. */
  onModuleInit(): void {
    this.nodes.watchChildren(INSTANCES).subscribe((names = []) => (this.urls = names.map(decodeURIComponent)));
  }

  /** The node goes at shutdown, or one lease after a crash, and comes back by itself after a cut link. */
  register(url: string): void {
    this.nodes.register(`${INSTANCES}/${encodeURIComponent(url)}`);
  }

  /** The live instances, as last heard from ZooKeeper. */
  list(): string[] {
    if (!this.urls) throw new ServiceUnavailableException('ZooKeeper has not answered yet.');
    return this.urls;
  }
}

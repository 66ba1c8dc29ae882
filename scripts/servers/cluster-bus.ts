import { once } from 'node:events';
import { connect, createServer, type Server, type Socket } from 'node:net';
import { freePort, LOOPBACK } from '../system/ports.js';

/** Where each message on a Redis Cluster's bus has its sender's id. */
const SENDER = [40, 80] as const;

/** Carries the gossip of a Redis Cluster, so that one node can be cut off from the others in both directions. */
export class ClusterBus {
  /** Nothing passes to this node or from it. */
  cutOffId: string | undefined;

  private readonly relays: Server[] = [];
  private readonly callers = new Set<Socket>();

  /** Gives a port for a node to announce, which leads to its bus port. `idOf` gives that node's id. */
  async relayTo(busPort: number, idOf: () => string | undefined): Promise<number> {
    const relay = createServer({ noDelay: true }, (caller) => this.carry(caller, busPort, idOf));
    this.relays.push(relay);
    const port = await freePort();
    await once(relay.listen(port, LOOPBACK), 'listening');
    return port;
  }

  stop(): void {
    for (const relay of this.relays) relay.close();
    for (const caller of this.callers) caller.destroy();
  }

  private carry(caller: Socket, busPort: number, idOf: () => string | undefined): void {
    const called = connect({ host: LOOPBACK, port: busPort, noDelay: true });
    let callerId: string | undefined;
    let isTorn = false;
    this.callers.add(caller);
    caller.once('data', (chunk) => (callerId = chunk.toString('latin1', ...SENDER)));
    caller.once('close', () => this.callers.delete(caller));
    const forward = (from: Socket, to: Socket): void => {
      from.on('error', () => undefined).on('close', () => to.destroy());
      from.on('data', (chunk) => {
        if (this.cutOffId !== undefined && [callerId, idOf()].includes(this.cutOffId)) isTorn = true;
        // What follows a gap would make no sense.
        else if (isTorn) from.destroy();
        else to.write(chunk);
      });
    };
    forward(caller, called);
    forward(called, caller);
  }
}

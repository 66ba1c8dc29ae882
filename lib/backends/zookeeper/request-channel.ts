import { ACL, type Exception, Id } from 'node-zookeeper-client';
import { Throttle } from '../../store/client/throttle.js';
import { reasonOf, ReplyError, ZooKeeperError } from './error.js';
import type { Server, SessionKey, Settings } from './settings.js';
import { Wire } from './wire.js';

/** What a connection reports. */
export interface ConnectionEvents {
  /** The server accepted the session. Requests may be made from now on. */
  opened(key: SessionKey, timeoutMs: number): void;
  /** The server says that the session has ended. `closed` follows. */
  expired(): void;
  changed(path: string): void;
  /** Called once, before the unanswered requests reject. */
  closed(cause: ZooKeeperError): void;
}

/** `first` passes the requests that wait for their turn, and `now` is not counted at all. */
export type Priority = 'first' | 'now';

/** As the client calls back. */
export type Callback<T> = (error: Error | Exception | null | undefined, value?: T) => void;

/** After these, only a new handshake can say what has become of the session. */
const FATAL = ['CONNECTION_LOSS', 'OPERATION_TIMEOUT', 'SESSION_EXPIRED', 'SESSION_MOVED', 'SASL_REQUIRED'];
/** The most that a heartbeat can find ahead of it. By default a server stops reading from everybody at 1,000. */
const MAX_IN_FLIGHT = 512;

/**
 * One TCP connection to one server. Requests are applied in order, unless they have a `Priority`, and are never
 * repeated. Its watches end with it.
 */
export class RequestChannel {
  readonly #wire: Wire;
  readonly #acl: ACL[];
  private readonly unanswered = new Set<(error: Error) => void>();
  private readonly throttle = new Throttle(MAX_IN_FLIGHT);
  private isEnding = false;
  private failure: ZooKeeperError | undefined;

  constructor(
    private readonly server: Server,
    settings: Settings,
    session: { readonly timeoutMs: number; readonly key: SessionKey | undefined },
    private readonly events: ConnectionEvents,
  ) {
    this.#acl = settings.acl.map(({ scheme, id, bits }) => new ACL(bits, new Id(scheme, id)));
    this.#wire = new Wire(
      server,
      settings.chroot,
      { sessionTimeout: session.timeoutMs, ...session.key },
      {
        changed: (path) => events.changed(path),
        // Node gives no message when every address of a host refuses.
        ended: (cause: NodeJS.ErrnoException) => this.destroy(cause.message || String(cause.code), cause),
      },
    );
    const { client } = this.#wire;
    if (settings.digest) client.addAuthInfo('digest', Buffer.from(settings.digest));
    client.on('connected', () => {
      const key = { sessionId: client.getSessionId(), sessionPassword: client.getSessionPassword() };
      events.opened(key, client.getSessionTimeout());
    });
    client.on('expired', () => {
      events.expired();
      this.destroy('the session expired');
    });
    client.on('authenticationFailed', () => this.destroy('it rejected the credentials in the option "auth"'));
    this.#wire.open();
  }

  /** Tells a slow server from a silent one, even in the middle of a long reply. */
  get bytesRead(): number {
    return this.#wire.bytesRead;
  }

  /** The server's latest transaction id, as of its last reply. */
  get latestZxid(): bigint {
    return this.#wire.latestZxid;
  }

  // Getters, so that printing the store shows no credentials.
  protected get wire(): Wire {
    return this.#wire;
  }

  protected get acl(): ACL[] {
    return this.#acl;
  }

  /** Ends the session, and with it all of its ephemeral nodes. Resolves when the server has closed the connection. */
  endSession(): Promise<unknown> {
    this.isEnding = true;
    this.#wire.client.close();
    return new Promise((resolve) => this.unanswered.add(resolve));
  }

  /** Drops the connection and leaves the session alone. */
  destroy(why: string, cause?: Error): void {
    if (this.failure) return;
    const { host, port } = this.server;
    const address = host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`;
    this.failure = new ZooKeeperError('CONNECTION_LOSS', `No connection to ZooKeeper at ${address}: ${why}.`, cause);
    this.#wire.destroy();
    this.events.closed(this.failure);
    for (const reject of this.unanswered) reject(this.failure);
    this.unanswered.clear();
  }

  protected request<T>(
    path: string | (() => string),
    send: (done: Callback<T>) => void,
    { opcode, priority }: { opcode?: number; priority?: Priority } = {},
  ): Promise<T | undefined> {
    const start = (): Promise<T | undefined> => this.start(path, send, opcode);
    return priority === 'now' ? start() : this.throttle.run(start, priority === 'first');
  }

  private start<T>(
    path: string | (() => string),
    send: (done: Callback<T>) => void,
    opcode?: number,
  ): Promise<T | undefined> {
    return new Promise((resolve, reject) => {
      if (this.failure) return reject(this.failure);
      const done: Callback<T> = (error, value) => {
        if (this.failure) return;
        const reason = error && reasonOf(this.#wire.resultCode || (error as Exception).code);
        const about = typeof path === 'string' ? path : path();
        if (reason && FATAL.includes(reason)) return this.destroy(`it answered ${reason}`);
        this.unanswered.delete(reject);
        if (!reason) resolve(value);
        else if (reason === 'NO_NODE') resolve(undefined);
        else reject(new ReplyError(reason, about));
      };
      this.unanswered.add(reject);
      if (!this.isEnding) this.#wire.send(() => send(done), opcode);
    });
  }
}

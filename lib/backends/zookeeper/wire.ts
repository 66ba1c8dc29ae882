import type { Socket } from 'node:net';
import { type Client, createClient, type Option, type Transaction } from 'node-zookeeper-client';
import type { Server, SessionKey } from './settings.js';

// Every use of node-zookeeper-client's private parts is in this file, and is why its version is pinned.

interface Request {
  toBuffer(): Buffer;
}

interface ConnectionManager {
  socket: Socket;
  xid: number;
  connectTimeoutHandler: NodeJS.Timeout;
  watcherManager: object;
  findNextServer: (callback: (server: Server) => void) => void;
  onSocketData: (chunk: Buffer) => void;
  queue: (request: Request, callback: unknown) => void;
}

/** What a wire reports. */
export interface WireEvents {
  /** A watch on this path fired. */
  changed(path: string): void;
  /** The socket is finished. May be called again. */
  ended(cause: Error): void;
}

/** Requests that the client lacks. Each is laid out like one that it has, so only the opcode differs. */
export const Opcode = {
  transaction: 14,
  createWithStat: 15,
  removeWatches: 18,
  createContainer: 19,
  addWatch: 106,
} as const;

const LENGTH_BYTES = 4;
const OPCODE_OFFSET = 8;
const ZXID_OFFSET = 8;
const RESULT_OFFSET = 16;
const SHORTEST_FRAME_BYTES = 20;
const STAT_BYTES = 68;
const FAILED_STEP_BYTES = 13;
const AUTH_XID = -4;
const SYSTEM_ERROR = -1;

/**
 * A client that lives for one TCP connection. Its own reconnection is never used: that replays requests that callers
 * have given up on, sends them ahead of the credentials, keeps half a reply, and resends all watches in one packet.
 */
export class Wire {
  readonly client: Client;
  /** The true result code of the reply that is being handled. Read it inside the request's callback. */
  resultCode = 0;
  /** If that reply is to a transaction that failed, the index of the step at fault. */
  failedStep = 0;
  /** The server's latest transaction id, as of its last reply. */
  latestZxid = 0n;

  private readonly manager: ConnectionManager;
  /** For each unanswered request, whether it is a transaction. */
  private readonly areTransactions: boolean[] = [];
  private frame: Buffer = Buffer.alloc(0);
  private chunks: Buffer[] = [];
  private bufferedBytes = 0;
  private neededBytes = LENGTH_BYTES;
  private isPastHandshake = false;

  constructor(
    private readonly server: Server,
    chroot: string,
    options: Pick<Option, 'sessionTimeout'> & Partial<SessionKey>,
    private readonly events: WireEvents,
  ) {
    // The host is a placeholder, since the client's parser breaks IPv6 addresses.
    this.client = createClient(`unused${chroot}`, { ...options, retries: 0 });
    this.manager = (this.client as Client & { connectionManager: ConnectionManager }).connectionManager;
    const ignore = (): void => undefined;
    // The client's own table of watchers cannot forget one.
    this.manager.watcherManager = {
      emit: (event: { path?: string }) => events.changed(event.path ?? ''),
      isEmpty: () => true,
      registerDataWatcher: ignore,
      registerChildWatcher: ignore,
      registerExistenceWatcher: ignore,
    };
  }

  /** Connects, once. */
  open(): void {
    const { manager } = this;
    const deliver = manager.onSocketData.bind(manager);
    manager.onSocketData = (chunk) => {
      try {
        this.receive(chunk, deliver);
      } catch (cause) {
        this.events.ended(new Error("its reply is not in ZooKeeper's protocol", { cause }));
      }
    };
    manager.findNextServer = (connectTo) => {
      manager.findNextServer = () => undefined;
      connectTo(this.server);
    };
    this.client.connect();
    // It covers only the TCP connect, and would outlive a destroyed socket.
    clearTimeout(manager.connectTimeoutHandler);
    manager.socket.prependListener('error', (error) => this.events.ended(error));
    manager.socket.prependListener('close', () => this.events.ended(new Error('the server closed the connection')));
  }

  /** Runs `send`, which makes one request through `client`. With `opcode`, that request goes out as another kind. */
  send(send: () => void, opcode?: number): void {
    const { manager } = this;
    // The client never wraps its counter, and throws once it passes 2^31.
    if (manager.xid >= 2 ** 30) manager.xid = 0;
    // The requests of one tick share a packet.
    if (!manager.socket.writableCorked) {
      manager.socket.cork();
      process.nextTick(() => manager.socket.uncork());
    }
    this.areTransactions.push(opcode === Opcode.transaction);
    if (opcode === undefined || opcode === Opcode.transaction) return send();
    const { queue } = manager;
    manager.queue = (request, callback) => {
      const serialize = request.toBuffer.bind(request);
      request.toBuffer = () => {
        const bytes = serialize();
        bytes.writeInt32BE(opcode, OPCODE_OFFSET);
        return bytes;
      };
      queue.call(manager, request, callback);
    };
    try {
      send();
    } finally {
      manager.queue = queue;
    }
  }

  /** Adds a check of a node's version to a transaction. The client's own `check` reads 0 as "any". */
  check(transaction: Transaction, path: string, version: number): void {
    const { ops } = transaction.check(path) as Transaction & { ops: object[] };
    Object.assign(ops.at(-1) ?? {}, { version });
  }

  /** The new node's czxid, from the part of a create's reply that the client skips. Read it inside the callback. */
  get createdZxid(): bigint {
    return this.frame.readBigInt64BE(this.frame.length - STAT_BYTES);
  }

  get bytesRead(): number {
    return this.manager.socket.bytesRead;
  }

  /** Drops the socket and leaves the session alone. Unlike the client's `close`, it is safe in every state. */
  destroy(): void {
    this.manager.socket.destroy();
  }

  /** Hands the client whole replies, one at a time: it would recurse, and copy the rest, for each reply in a chunk. */
  private receive(chunk: Buffer, deliver: (frame: Buffer) => void): void {
    this.chunks.push(chunk);
    this.bufferedBytes += chunk.length;
    if (this.bufferedBytes < this.neededBytes) return;
    let rest = this.chunks.length === 1 ? chunk : Buffer.concat(this.chunks);
    while (!this.manager.socket.destroyed) {
      this.neededBytes = LENGTH_BYTES;
      if (rest.length < this.neededBytes) break;
      this.neededBytes += rest.readInt32BE(0);
      if (this.neededBytes < SHORTEST_FRAME_BYTES) throw new RangeError('A reply is shorter than its header.');
      if (rest.length < this.neededBytes) break;
      this.frame = rest.subarray(0, this.neededBytes);
      rest = rest.subarray(this.neededBytes);
      if (this.isPastHandshake) this.takeResultCode();
      this.isPastHandshake = true;
      deliver(this.frame);
    }
    this.chunks = rest.length > 0 ? [rest] : [];
    this.bufferedBytes = rest.length;
  }

  /** The client throws on a code that it does not know, so it gets to see only one. */
  private takeResultCode(): void {
    const { frame } = this;
    const xid = frame.readInt32BE(LENGTH_BYTES);
    this.resultCode = frame.readInt32BE(RESULT_OFFSET);
    this.failedStep = 0;
    if (xid >= 0) this.latestZxid = frame.readBigInt64BE(ZXID_OFFSET);
    // A negative number marks an event or a ping. A failed transaction has a code for each step in its body.
    if (xid >= 0 && this.areTransactions.shift() && this.resultCode === 0) {
      const isStep = (at: number): boolean => frame.readInt32BE(at) === -1 && frame[at + 4] === 0;
      for (let at = SHORTEST_FRAME_BYTES; isStep(at); at += FAILED_STEP_BYTES, this.failedStep++) {
        this.resultCode = frame.readInt32BE(at + 5);
        if (this.resultCode !== 0) break;
      }
    }
    if (this.resultCode !== 0 && xid !== AUTH_XID) frame.writeInt32BE(SYSTEM_ERROR, RESULT_OFFSET);
  }
}

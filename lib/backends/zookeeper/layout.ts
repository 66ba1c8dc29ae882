import { randomUUID } from 'node:crypto';
import type { LockMode } from '../../store/contract.js';

// The stored format, which is Apache Curator's. docs/zookeeper.md describes it.

/** The child of a key's node under which the callers of its semaphore queue. */
export const SEMAPHORE_QUEUE = 'locks';
/** The child of a key's node that has one node for each permit in use. */
export const SEMAPHORE_LEASES = 'leases';
/** Marks a node under `SEMAPHORE_LEASES`. */
export const LEASE_MARKER = 'lease-';

/** Marks a node in a queue. A semaphore's queue is a mutex. */
export const MARKERS: Readonly<Record<LockMode, string>> = {
  exclusive: 'lock-',
  write: '__WRIT__',
  read: '__READ__',
  semaphore: 'lock-',
};

/** The most that a node of ours adds to its parent's path, less the number that the server appends. */
export const MAX_PREFIX_LENGTH = 49;

/** The server's counter sticks here, and then repeats this number or gives negative ones. */
const LAST_SEQUENCE = 2 ** 31 - 1;

const QUEUE_NODE = /(lock-|__WRIT__|__READ__)(\d{10}|-\d{9,10})$/;
const PERMITS_IN_NAME = /^_c_([0-9a-f]{8})-[0-9a-f]{4}-8[0-9a-f]{3}-c/;
const OUR_NODE = /^_c_[0-9a-f]{8}-[0-9a-f]{4}-8/;

/** What its name says of a node in a queue. */
export interface QueueNode {
  readonly name: string;
  readonly sequence: number;
  readonly mode: Exclude<LockMode, 'semaphore'>;
  /** How many permits a semaphore's waiter has, or 0 if its name does not say. */
  readonly permits: number;
}

/** What a node's data says of its owner. */
export interface NodeOwner {
  readonly host: string;
  readonly pid?: number;
  readonly label?: string;
  readonly permits?: number;
  /** Tells apart the successive nodes at one path of the simple back end. */
  readonly attempt?: string;
}

/** A key as one path segment: every UTF-8 byte but ASCII letters, digits and `:._-` becomes `%XX`. */
export function encodeKey(key: string): string {
  if (key === '.' || key === '..') return key.replaceAll('.', '%2E');
  return key.replace(/[^\w:.-]+/g, (run) => Buffer.from(run).toString('hex').toUpperCase().replace(/../g, '%$&'));
}

/** The key that has this segment, unless another program made it and no key does. */
export function decodeKey(segment: string): string | undefined {
  try {
    const key = decodeURIComponent(segment);
    return encodeKey(key) === segment ? key : undefined;
  } catch {
    return undefined;
  }
}

/**
 * A new node's name, less the number that the server appends. Its UUID has version 8, where Curator's have 4. With
 * `permits`, it begins with that number and has the variant `c`, which no random UUID has.
 */
export function newNodePrefix(marker: string, permits?: number): string {
  const uuid = randomUUID();
  if (permits === undefined) return `_c_${uuid.slice(0, 14)}8${uuid.slice(15)}-${marker}`;
  const count = Math.min(permits, 0xffffffff).toString(16).padStart(8, '0');
  return `_c_${count}${uuid.slice(8, 14)}8${uuid.slice(15, 19)}c${uuid.slice(20)}-${marker}`;
}

/** Reads a child's name. Other children, such as those of the semaphore with the same key, give `undefined`. */
export function parseQueueNode(name: string): QueueNode | undefined {
  const match = QUEUE_NODE.exec(name);
  if (!match) return undefined;
  const mode = match[1] === MARKERS.read ? 'read' : match[1] === MARKERS.write ? 'write' : 'exclusive';
  const count = PERMITS_IN_NAME.exec(name)?.[1];
  return { name, sequence: Number(match[2]), mode, permits: count === undefined ? 0 : parseInt(count, 16) };
}

/** The queue among a node's children, first to last. */
export function queueOf(children: readonly string[]): QueueNode[] {
  const nodes = children.map(parseQueueNode).filter((node) => node !== undefined);
  return nodes.sort((a, b) => a.sequence - b.sequence);
}

/** Whether the node's number says where it stands in the queue. */
export function hasUsableSequence(name: string): boolean {
  const sequence = parseQueueNode(name)?.sequence ?? -1;
  return sequence >= 0 && sequence < LAST_SEQUENCE;
}

/** Whether this may be Curator's write lock, which can leave a read node with its own number behind. */
export function mayDowngrade(node: QueueNode): boolean {
  return node.mode === 'write' && !OUR_NODE.test(node.name);
}

/** The data of a claim's nodes. */
export function encodeOwner({ host, pid, label, permits, attempt }: NodeOwner): Buffer {
  return Buffer.from(JSON.stringify({ host, pid, label, permits, attempt }));
}

/** Reads a node's data. Curator's is plain text: an IP address, or a participant's id. */
export function decodeOwner(data: Buffer): NodeOwner {
  const text = data.toString();
  try {
    const { host, pid, label, permits, attempt } = JSON.parse(text) as Record<string, unknown>;
    if (typeof host !== 'string' || typeof pid !== 'number') return { host: text };
    return {
      host,
      pid,
      label: typeof label === 'string' ? label : undefined,
      permits: typeof permits === 'number' ? permits : undefined,
      attempt: typeof attempt === 'string' ? attempt : undefined,
    };
  } catch {
    return { host: text };
  }
}

import { closeSync, fstatSync, openSync, readdirSync, readSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import type { LockMode } from 'nestjs-distributed-lock';
import type { WorkKind } from './work-kinds.js';

/** Milliseconds on the machine's monotonic clock. Unlike `performance.now()`, it is the same in every process. */
export function monoMs(): number {
  return Number(process.hrtime.bigint() / 1000n) / 1000;
}

/** One update of a counter, as the database has it. Each names the one that it read. */
export interface Update {
  call: string;
  parent: string | null;
  token: string;
}

export interface Counter {
  head: string | null;
  updates: Update[];
  /** The holders whose listeners have stored a note. */
  notes?: string[];
}

export type RecipeName =
  'once' | 'tick' | 'rate-limit' | 'reservation' | 'reservation resume' | 'latch count' | 'latch wait' | 'barrier';

export type RecipeFact =
  | {
      type: 'began';
      call: string;
      worker: string;
      recipe: RecipeName;
      key: string;
      /** What counts a latch down. Default: the worker. */
      id?: string;
      /** The call whose ticket is resumed. */
      of?: string;
      /** The duration of a reservation. */
      lastsMs?: number;
      /** The time of a tick. */
      dueAt?: number;
    }
  /**
   * A recipe's work started, at some moment after `before`, or a resumed reservation is about to be released. `value` is
   * a reservation's token.
   */
  | { type: 'worked'; call: string; before?: number; value?: number | string }
  /** `value` is the result of `once`, until when a reservation certainly stands, or the token that was resumed. */
  | { type: 'returned'; call: string; value?: string; code?: string; message?: string };

export type Fact =
  // Written by the workers.
  | { type: 'asked'; call: string; worker: string; keys: string[]; mode: LockMode; permits?: number; kind?: WorkKind }
  /** The first `assertHeld()` of a call passed, at some moment between `before` and `at`. */
  | { type: 'entered'; call: string; before: number; tokens: Record<string, string> }
  /** A later one passed, at some moment after `before`. */
  | { type: 'held'; call: string; before: number }
  | { type: 'acknowledged'; call: string }
  /** The transaction rejected with a `LockLostError`. `byToken`: only the fence row knew. */
  | { type: 'refused'; call: string; byToken: boolean }
  /** The holder threw, to have its transaction rolled back. */
  | { type: 'undone'; call: string }
  /** A listener of this holder was told that its note was stored. */
  | { type: 'noted'; key: string; call: string }
  | RecipeFact
  | { type: 'ended'; call: string; code?: string; message?: string }
  | { type: 'aimed'; worker: string; point: string; call?: string }
  | { type: 'log'; worker?: string; message: string }
  // Written by the runner.
  | { type: 'planned'; kinds: WorkKind[] }
  | { type: 'fault'; step: number; kind: string; victim: string }
  | { type: 'stalled'; from: number }
  | { type: 'killed'; worker: string }
  | { type: 'crashed'; worker: string; output: string }
  /** A server was killed that keeps nothing on disk. It was dead at `at`. */
  | { type: 'forgot'; from: number }
  | { type: 'evicted'; key: string; from: number }
  /** From now on, nothing stands in the way of these workers. */
  | { type: 'clear'; step: number; workers: string[] }
  | { type: 'final'; counters: Record<string, Counter>; leftovers: string[] };

export type Entry = Fact & { at: number };
export type EntryOf<Type extends Entry['type']> = Extract<Entry, { type: Type }>;

export function entriesOf<Type extends Entry['type']>(history: readonly Entry[], type: Type): EntryOf<Type>[] {
  return history.filter((entry): entry is EntryOf<Type> => entry.type === type);
}

/** One process's part of the history. A fact is with the kernel when `record` returns, so kill -9 loses none. */
export class Journal implements Disposable {
  private readonly file: number;

  constructor(dir: string, name: string) {
    this.file = openSync(join(dir, `${name}.jsonl`), 'a');
  }

  record<F extends Fact>(fact: F): F & { at: number } {
    const entry = { at: monoMs(), ...fact };
    writeSync(this.file, `${JSON.stringify(entry)}\n`);
    return entry;
  }

  [Symbol.dispose](): void {
    closeSync(this.file);
  }
}

/** Follows the journals in a directory. */
export class HistoryReader {
  /** In the order in which they were read. */
  readonly entries: Entry[] = [];
  private readonly offsets = new Map<string, number>();
  private readonly finished = new Set<string>();

  constructor(private readonly dir: string) {}

  /** Reads what is new, and gives the entries from the `start`th on. */
  read(start = 0): Entry[] {
    for (const name of readdirSync(this.dir)) {
      if (name.endsWith('.jsonl') && !this.finished.has(name)) this.readFile(name);
    }
    return this.entries.slice(start);
  }

  /** Reads a dead worker's journal for the last time. */
  finish(worker: string): void {
    this.readFile(`${worker}.jsonl`);
    this.finished.add(`${worker}.jsonl`);
  }

  private readFile(name: string): void {
    const offset = this.offsets.get(name) ?? 0;
    const file = openSync(join(this.dir, name), 'r');
    const buffer = Buffer.alloc(fstatSync(file).size - offset);
    readSync(file, buffer, 0, buffer.length, offset);
    closeSync(file);
    // A line may be half written.
    const whole = buffer.subarray(0, buffer.lastIndexOf('\n') + 1);
    this.offsets.set(name, offset + whole.length);
    for (const line of whole.toString().split('\n')) if (line) this.entries.push(JSON.parse(line));
  }
}

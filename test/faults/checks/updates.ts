import type { Counter, Update } from '../history.js';
import type { Call, Finding } from './calls.js';

/** The updates that the counter's last value is built on, latest first. */
function lineageOf({ head, updates }: Counter): Update[] {
  const byCall = new Map<string | null, Update>(updates.map((update) => [update.call, update]));
  const lineage: Update[] = [];
  for (let update = byCall.get(head); update; update = byCall.get(update.parent)) lineage.push(update);
  return lineage;
}

/** The calls that were told that their update of `key` was made, and whose update the last value does not include. */
export function lostUpdates(key: string, counter: Counter, calls: readonly Call[]): Call[] {
  const kept = new Set(lineageOf(counter).map(({ call }) => call));
  return calls.filter(({ call, keys, acknowledged }) => acknowledged && keys.includes(key) && !kept.has(call));
}

/** No acknowledged write is lost, no refused one is applied, and none is built on that of a later holder. */
export function* checkUpdates(key: string, counter: Counter, calls: readonly Call[]): Generator<Finding> {
  for (const { call, acknowledged } of lostUpdates(key, counter, calls)) {
    yield { check: 'updates', at: acknowledged!.at, text: `the acknowledged update ${call} of ${key} was lost` };
  }
  const stored = new Set(counter.updates.map(({ call }) => call));
  const notes = new Set(counter.notes);
  for (const { call, refused, undone, noted } of calls) {
    const failure = refused ?? undone;
    if (failure && stored.has(call)) {
      yield { check: 'updates', at: failure.at, text: `the ${failure.type} update ${call} of ${key} was applied` };
    }
    if (noted?.key === key && !notes.has(call)) {
      yield { check: 'updates', at: noted.at, text: `the acknowledged note of a listener of ${call} was lost` };
    }
  }
  const lineage = lineageOf(counter);
  for (const [index, { call, token }] of lineage.entries()) {
    const parent = lineage[index + 1];
    if (!parent || BigInt(token) > BigInt(parent.token)) continue;
    const writer = calls.find((each) => each.call === call)!;
    const { at } = writer.acknowledged ?? writer;
    yield { check: 'updates', at, text: `${call} wrote ${key} with token ${token}, over token ${parent.token}` };
  }
}

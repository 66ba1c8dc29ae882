import { join } from 'node:path';
import { startChild } from '../support/index.js';
import type { InstanceSettings, Report } from './instance.js';

/** Starts instance.ts, and waits until its application has booted. */
export async function startInstance(settings: InstanceSettings) {
  const child = startChild<Report>(join(__dirname, 'instance.ts'), { args: [JSON.stringify(settings)] });
  const reported = (wanted: Report['type']) => child.next(({ type }) => type === wanted);
  await reported('ready');
  return Object.assign(child, { reported });
}

export function msBetween(fromNs: bigint, toNs: bigint): number {
  return Number(toNs - fromNs) / 1e6;
}

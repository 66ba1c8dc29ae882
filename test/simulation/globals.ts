import crypto from 'node:crypto';
import { syncBuiltinESMExports } from 'node:module';
import os from 'node:os';
import type { Timer } from '../../lib/store/clock.js';
import { EPOCH_MS, HOST, type World } from './world.js';

/**
 * Replaces what the library reads from Node and not from its `Clock`, and gives the way to restore it. Timers, the
 * monotonic clock and the pid are those of the process whose event is running.
 */
export function replaceGlobals(world: World): () => void {
  const restores: (() => void)[] = [];
  const replace = (owner: object, name: string, descriptor: PropertyDescriptor) => {
    const real = Object.getOwnPropertyDescriptor(owner, name);
    Object.defineProperty(owner, name, { configurable: true, ...descriptor });
    restores.push(() => (real ? Object.defineProperty(owner, name, real) : Reflect.deleteProperty(owner, name)));
  };
  const machine = () => world.current!;
  // RxJS makes its delays with `setInterval`.
  const setInterval = (callback: () => void, ms: number) => {
    const repeat = (): Timer => machine().setTimeout(() => ((interval.timer = repeat()), callback()), ms);
    const interval = { timer: repeat() };
    return interval;
  };
  const randomBytes = (size: number) => Buffer.from(Array.from({ length: size }, () => world.random.between(0, 256)));

  replace(Date, 'now', { value: () => EPOCH_MS + Math.floor(world.now) });
  replace(performance, 'now', { value: () => world.current?.now() ?? world.now });
  replace(process, 'pid', { get: () => world.current?.pid ?? 0 });
  replace(os, 'hostname', { value: () => HOST });
  replace(crypto, 'randomBytes', { value: randomBytes });
  replace(globalThis, 'setTimeout', { value: (run: () => void, ms: number) => machine().setTimeout(run, ms) });
  replace(globalThis, 'clearTimeout', { value: (timer?: Timer) => machine().clearTimeout(timer) });
  replace(globalThis, 'setInterval', { value: setInterval });
  replace(globalThis, 'clearInterval', { value: ({ timer }: { timer: Timer }) => machine().clearTimeout(timer) });
  syncBuiltinESMExports();
  return () => {
    for (const restore of restores) restore();
    syncBuiltinESMExports();
  };
}

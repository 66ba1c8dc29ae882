import { call, expectOk } from '../demo/http.js';
import type { Instance } from '../demo/instance.js';
import type { Route } from '../demo/routes.js';
import type { Stock } from '../src/inventory/stock.service.js';
import { FREEZE_HEADER, type FreezePoint, machineMonoMs, type Mark, WATCH_HEADER } from './marks.js';
import { Timeline } from './timeline.js';
import type { Burst } from './view.js';

const OFFERED = 10;
/** A bound for the case that somebody keeps adding stock. */
const MAX_PURCHASES_EACH = 3 * OFFERED;
/** The second instance's second purchase, so that the timeline shows normal work before the freeze and after it. */
const FREEZE = { lane: 1, purchase: 1 };
/** The frozen holder wakes when this many others have entered, which is past its lease whatever that is. */
const OVERTAKERS = 3;

export interface BurstOptions {
  readonly instances: readonly [Instance, ...Instance[]];
  readonly secret: string;
  readonly route: Route;
  readonly freeze: boolean;
}

/** One buyer on each instance buys until the product is sold out. `show` gets the state after each change. */
export async function fireBurst(options: BurstOptions, show: (burst: Burst) => void): Promise<void> {
  const { instances, secret, route, freeze } = options;
  const stockPath = `/stock/${route.name}`;
  const freezePoint: FreezePoint = route.lock === 'fenced' ? 'beforeTransaction' : 'afterRead';
  let counts = { stock: OFFERED, sold: 0 };
  let error: string | undefined;
  let frozen: Instance | undefined;
  let buyersLeft = instances.length;

  const startMonoMs = machineMonoMs();
  const timeline = new Timeline(instances.length, startMonoMs);
  const changed = (isDone = false): void => {
    if (frozen && (timeline.overtakers >= OVERTAKERS || buyersLeft === 1)) {
      frozen.process.stdin?.write('\n');
      frozen = undefined;
    }
    const { stock, sold } = counts;
    const elapsedMs = machineMonoMs() - startMonoMs;
    show({ route, offered: OFFERED, stock, sold, lanes: timeline.lanes, elapsedMs, isDone, error });
  };

  const buyUntilSoldOut = async (instance: Instance, lane: number): Promise<void> => {
    let onAnswered: ((isRecorded: boolean) => void) | undefined;
    const onMark = (mark: Mark): void => {
      timeline.mark(lane, mark);
      if (mark.step === 'frozen') frozen = instance;
      if (mark.step === 'answered') onAnswered?.(mark.isRecorded);
      changed();
    };
    instance.process.on('message', onMark);
    try {
      for (let purchase = 0; purchase < MAX_PURCHASES_EACH; purchase++) {
        const mustFreeze = freeze && lane === FREEZE.lane && purchase === FREEZE.purchase;
        const headers = { [WATCH_HEADER]: secret, ...(mustFreeze && { [FREEZE_HEADER]: freezePoint }) };
        // The marks and the answer travel separately, and either may come first.
        const [isRecorded, { status, body }] = await Promise.all([
          new Promise<boolean>((resolve) => (onAnswered = resolve)),
          call('POST', `${instance.url}/${route.name}`, { headers }),
        ]);
        const outcome = timeline.finish(lane, isRecorded, { status, code: body.code });
        if (outcome === 'error') throw new Error(`${status} ${body.message}`);
        // The buyer who was frozen leaves, which keeps its lane free for what became of that purchase.
        if (outcome === 'soldOut' || mustFreeze) return;
        const latest = await expectOk<Stock>('GET', instance.url + stockPath);
        if (latest.sold >= counts.sold) counts = latest;
      }
    } catch (failure) {
      error ??= `Instance ${lane + 1}: ${(failure as Error).message}`;
    } finally {
      instance.process.off('message', onMark);
      buyersLeft--;
      changed();
    }
  };

  try {
    changed();
    await expectOk('PUT', instances[0].url + stockPath, { stock: OFFERED });
    await Promise.all(instances.map(buyUntilSoldOut));
    counts = await expectOk<Stock>('GET', instances[0].url + stockPath);
  } catch (failure) {
    error ??= (failure as Error).message;
  }
  changed(true);
}

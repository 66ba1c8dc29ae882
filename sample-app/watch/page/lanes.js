/** @import { Burst, Span } from '../view.js' */

const SHORTEST_AXIS_MS = 3000;
/** The part of the axis that is kept free after a thaw, for the flag. */
const FLAG_SHARE = 0.21;
const EMPTY_LANES = [[], [], [], []];

/** @type {Partial<Record<Span['state'], string>>} */
const LABELS = { frozen: 'frozen while holding the lock', lost: 'lock lost' };

/**
 * @param {string} className
 * @param {...(string | Node)} content
 * @returns {HTMLElement}
 */
function box(className, ...content) {
  const element = document.createElement('div');
  element.className = className;
  element.append(...content);
  return element;
}

/**
 * Draws a lane for each instance, and the time axis under them.
 * @param {Burst | undefined} burst
 * @param {number} nowMs where the spans that still last end
 * @returns {HTMLElement[]}
 */
export function drawLanes(burst, nowMs) {
  const thawMs = burst?.lanes.flat().find(({ state }) => state === 'lost')?.toMs ?? 0;
  const axisMs = Math.max(SHORTEST_AXIS_MS, nowMs, thawMs / (1 - FLAG_SHARE));
  /** @type {(element: HTMLElement, fromMs: number, toMs?: number) => HTMLElement} */
  const place = (element, fromMs, toMs) => {
    element.style.left = `${(100 * fromMs) / axisMs}%`;
    if (toMs !== undefined) element.style.width = `${(100 * Math.max(0, toMs - fromMs)) / axisMs}%`;
    return element;
  };
  /** @type {(span: Span) => HTMLElement[]} */
  const drawSpan = ({ state, fromMs, toMs = nowMs, stock, outcome }) => {
    const label = state === 'holding' ? String(stock) : (LABELS[state] ?? '');
    const bar = place(box(`span ${state} ${outcome ?? ''}`, label), fromMs, toMs);
    if (state !== 'lost' || !outcome) return [bar];
    const flag = box(`flag ${outcome}`, outcome === 'refused' ? 'stale write refused' : 'stale write landed');
    return outcome === 'soldOut' || outcome === 'error' ? [bar] : [bar, place(flag, toMs)];
  };

  const stepS = Math.ceil(axisMs / 10_000);
  const ticks = Array.from({ length: Math.ceil((axisMs * 0.96) / 1000 / stepS) }, (_, n) =>
    place(box('tick', `${n * stepS} s`), n * stepS * 1000),
  );
  return [
    ...(burst?.lanes ?? EMPTY_LANES).map((spans, n) =>
      box('lane', box('name', `Instance ${n + 1}`), box('track', ...spans.flatMap(drawSpan))),
    ),
    box('axis', box('name'), box('track', ...ticks)),
  ];
}

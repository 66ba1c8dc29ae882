import { call } from './http.js';

/** The purchases to make on one route. */
export interface Load {
  readonly urls: readonly string[];
  readonly route: string;
  readonly buyers: number;
  readonly purchases: number;
  readonly stock: number;
}

/** What the buyers saw. */
export interface Tally {
  /** Purchases that were answered with a receipt. */
  readonly receipts: number;
  /** Purchases that were answered with neither a receipt nor "sold out". */
  readonly errors: number;
  readonly firstError: string | undefined;
  readonly perSecond: number;
  readonly p99Ms: number;
}

/** Makes the purchases, and may report how many are done. */
export type LoadTool = (load: Load, onProgress: (done: number) => void) => Promise<Tally>;

/** One purchase. Its `status` is 0 if there was no answer. */
export interface Sample {
  readonly startMs: number;
  readonly tookMs: number;
  readonly status: number;
  readonly message: string;
}

const SOLD = 201;
const SOLD_OUT = 410;

export function tally(samples: readonly Sample[]): Tally {
  const errors = samples.filter(({ status }) => status !== SOLD && status !== SOLD_OUT);
  const times = samples.map(({ tookMs }) => tookMs).sort((a, b) => a - b);
  const endMs = Math.max(...samples.map(({ startMs, tookMs }) => startMs + tookMs));
  return {
    receipts: samples.filter(({ status }) => status === SOLD).length,
    errors: errors.length,
    firstError: errors[0] && `${errors[0].status} ${errors[0].message}`,
    perSecond: (samples.length * 1000) / (endMs - Math.min(...samples.map(({ startMs }) => startMs))),
    p99Ms: times[Math.ceil(times.length * 0.99) - 1] ?? 0,
  };
}

/** The demo's own buyers. Each keeps to one instance, and buys again as soon as it has its answer. */
export const buyers: LoadTool = async (load, onProgress) => {
  const samples: Sample[] = [];
  let left = load.purchases;
  const buy = async (url: string): Promise<void> => {
    while (left-- > 0) {
      const startMs = performance.now();
      const { status, body } = await call('POST', url).catch(({ message }: Error) => ({
        status: 0,
        body: { message },
      }));
      samples.push({ startMs, tookMs: performance.now() - startMs, status, message: body.message ?? '' });
      onProgress(samples.length);
    }
  };
  await Promise.all(
    Array.from({ length: load.buyers }, (_, n) => buy(`${load.urls[n % load.urls.length]}/${load.route}`)),
  );
  return tally(samples);
};

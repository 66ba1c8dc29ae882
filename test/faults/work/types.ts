import type { BackendSpec } from '../../conformance/backend-spec.js';
import type { Point } from '../workload.js';

export interface Job {
  name: string;
  seed: string;
  spec: BackendSpec;
  dataUrl: string;
  historyDir: string;
  leaseMs: number;
  /** Multiplies the pauses between calls. */
  pauses?: number;
  fenced: boolean;
}

/** Makes the next holder at `point` stay there while the file `gate` exists, so that a fault finds it there. */
export interface Aim {
  point: Point | 'anywhere';
  gate: string;
  /** `block` stops the event loop. `linger` goes on calling `assertHeld()`, and leaves once that throws. */
  how: 'block' | 'linger';
}

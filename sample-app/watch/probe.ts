import { AsyncLocalStorage } from 'node:async_hooks';
import { readSync } from 'node:fs';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import type { INestApplication } from '@nestjs/common';
import { LockService } from 'nestjs-distributed-lock';
import { DataSource } from 'typeorm';
import { Product } from '../src/inventory/product.entity.js';
import { FREEZE_HEADER, type FreezePoint, machineMonoMs, type Mark, type Step, WATCH_HEADER } from './marks.js';

/** A real sale takes about a millisecond, which nobody could watch. */
const SLOW_SALE_MS = 250;
const SLOW_REFUSAL_MS = 100;

interface Purchase {
  freezeAt: unknown;
  isRecorded: boolean;
}

function report(step: Step): void {
  process.send?.({ ...step, atMonoMs: machineMonoMs() } satisfies Mark);
}

/** Blocks the whole thread, as a long garbage collection would, until the page's server writes a byte or is gone. */
function freezeIfAsked(purchase: Purchase | undefined, point: FreezePoint): void {
  if (purchase?.freezeAt !== point) return;
  purchase.freezeAt = undefined;
  report({ step: 'frozen' });
  readSync(0, Buffer.alloc(1));
  report({ step: 'thawed' });
}

/** Reports, slows and freezes the page's purchases, through a middleware and TypeORM's hooks. Others pass untouched. */
export function attachProbe(app: INestApplication, secret: string): void {
  const watched = new AsyncLocalStorage<Purchase>();

  app.use((request: IncomingMessage, response: ServerResponse, next: () => void) => {
    if (request.headers[WATCH_HEADER] !== secret) return next();
    const purchase = { freezeAt: request.headers[FREEZE_HEADER], isRecorded: false };
    report({ step: 'asked' });
    response.once('close', () => report({ step: 'answered', isRecorded: purchase.isRecorded }));
    watched.run(purchase, next);
  });

  // A fenced holder freezes when its method has begun and its transaction has not. That is at the BEGIN below or, on
  // SQLite, which opens the transaction out of TypeORM's sight, in the turn of the event loop that it first waits.
  app.get(LockService).events$.subscribe(({ type }) => {
    if (type === 'acquired' && watched.getStore()) setImmediate(freezeIfAsked, watched.getStore(), 'beforeTransaction');
  });

  app.get(DataSource).subscribers.push({
    beforeQuery({ query }) {
      const purchase = watched.getStore();
      if (!purchase) return;
      if (/^(BEGIN|START TRANSACTION)/.test(query)) freezeIfAsked(purchase, 'beforeTransaction');
      if (query.startsWith('ROLLBACK')) purchase.isRecorded = false;
    },
    async afterLoad(entity: unknown) {
      const purchase = watched.getStore();
      if (!purchase || !(entity instanceof Product)) return;
      report({ step: 'read', stock: entity.stock });
      await sleep(entity.stock > 0 ? SLOW_SALE_MS : SLOW_REFUSAL_MS);
      report({ step: 'paused' });
      freezeIfAsked(purchase, 'afterRead');
    },
    afterInsert() {
      const purchase = watched.getStore();
      if (purchase) purchase.isRecorded = true;
    },
  });
}

import { AsyncLocalStorage } from 'node:async_hooks';
import { readSync } from 'node:fs';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import type { INestApplication } from '@nestjs/common';
import { DataSource } from 'typeorm';
import { Product } from '../src/inventory/product.entity.js';
import { FREEZE_HEADER, machineMonoMs, type Mark, type Step, WATCH_HEADER } from './marks.js';

/** A real sale takes about a millisecond, which nobody could watch. */
const SLOW_SALE_MS = 250;
const SLOW_REFUSAL_MS = 100;

interface Purchase {
  mustFreeze: boolean;
  isRecorded: boolean;
}

function report(step: Step): void {
  process.send?.({ ...step, atMonoMs: machineMonoMs() } satisfies Mark);
}

/** Blocks the whole thread, as a long garbage collection would, until the page's server writes a byte or is gone. */
function freezeOnce(purchase: Purchase): void {
  if (!purchase.mustFreeze) return;
  purchase.mustFreeze = false;
  report({ step: 'frozen' });
  readSync(0, Buffer.alloc(1));
  report({ step: 'thawed' });
}

/** Reports, slows and freezes the page's purchases, through a middleware and TypeORM's hooks. Others pass untouched. */
export function attachProbe(app: INestApplication, secret: string): void {
  const watched = new AsyncLocalStorage<Purchase>();

  app.use((request: IncomingMessage, response: ServerResponse, next: () => void) => {
    if (request.headers[WATCH_HEADER] !== secret) return next();
    const purchase = { mustFreeze: FREEZE_HEADER in request.headers, isRecorded: false };
    report({ step: 'asked' });
    response.once('close', () => report({ step: 'answered', isRecorded: purchase.isRecorded }));
    watched.run(purchase, next);
  });

  app.get(DataSource).subscribers.push({
    beforeQuery({ query }) {
      const purchase = watched.getStore();
      if (!purchase) return;
      // A fenced holder freezes here: it has checked its lock for the last time, so only the fence can stop it.
      if (/^(BEGIN|START TRANSACTION)/.test(query)) freezeOnce(purchase);
      if (query.startsWith('ROLLBACK')) purchase.isRecorded = false;
    },
    async afterLoad(entity: unknown) {
      const purchase = watched.getStore();
      if (!purchase || !(entity instanceof Product)) return;
      report({ step: 'read', stock: entity.stock });
      await sleep(entity.stock > 0 ? SLOW_SALE_MS : SLOW_REFUSAL_MS);
      report({ step: 'paused' });
      // An unfenced holder has no transaction, and freezes between its read and its write.
      freezeOnce(purchase);
    },
    afterInsert() {
      const purchase = watched.getStore();
      if (purchase) purchase.isRecorded = true;
    },
  });
}

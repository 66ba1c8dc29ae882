import { setTimeout as sleep } from 'node:timers/promises';
import {
  type ArgumentsHost,
  Body,
  Catch,
  ConflictException,
  Controller,
  HttpCode,
  type MiddlewareConsumer,
  Module,
  Post,
  Sse,
  UseFilters,
  UseGuards,
} from '@nestjs/common';
import { APP_FILTER, BaseExceptionFilter } from '@nestjs/core';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Cron, ScheduleModule } from '@nestjs/schedule';
import {
  currentLock,
  Locked,
  LockService,
  LockTimeoutError,
  LockUsageError,
  toHttpException,
} from 'nestjs-distributed-lock';
import { redisBackend } from 'nestjs-distributed-lock/redis';
import { concat, NEVER, Observable, of } from 'rxjs';
import { describe, expect, it } from 'vitest';
import { freePort, LOOPBACK, until } from '../support/index.js';
import { moduleOf, serve, withLocks } from './apps.js';

function filterAnswering(status: number, ...types: (new (...args: never[]) => Error)[]) {
  @Catch(...types)
  class OwnFilter {
    catch(_error: unknown, host: ArgumentsHost) {
      host.switchToHttp().getResponse().status(status).send({});
    }
  }
  return OwnFilter;
}

@Controller()
class Shop {
  runs = 0;
  constructor(private readonly locks: LockService) {}

  @Post('sell') @Locked('secret:{0.sku}', { wait: 50 }) async sell(@Body() _order: unknown) {
    return { runs: ++this.runs };
  }
  @Post('patient') @Locked('secret:a') async patient() {}
  @Post('own') @Locked() async own() {
    throw new ConflictException('Sold out');
  }
  @Post('lost') @Locked('secret:lost') async lost() {
    await this.locks.forceRelease('secret:lost');
    await until(() => currentLock()!.signal.aborted);
  }
  @Post('misused') async misused() {
    throw new LockUsageError('secret');
  }
  @Post('filtered') @Locked('secret:a', { wait: 0 }) @UseFilters(filterAnswering(418)) async filtered() {}
  @Post('stream') @Locked('secret:a', { wait: 0 }) stream(): Observable<object> {
    return of({ key: currentLock()?.key });
  }
  @Sse('events') @Locked('events') events(): Observable<object> {
    return concat(of({ data: 'first' }), NEVER);
  }
}

async function expectAnswer(response: Response, statusCode: number, code: string, retryAfter: string | null) {
  const body = await response.text();
  expect([response.status, response.headers.get('retry-after')]).toEqual([statusCode, retryAfter]);
  expect(JSON.parse(body)).toMatchObject({ statusCode, code });
  expect(body).not.toMatch(/secret|127\.0\.0\.1|pid/);
}

describe.each([
  ['Express', ExpressAdapter],
  ['Fastify', FastifyAdapter],
])('on %s', (_, Adapter) => {
  const shop = (metadata = {}, options = {}, prepare?: Parameters<typeof serve>[1] & object) =>
    serve(withLocks({ controllers: [Shop], ...metadata }, options), { adapter: new Adapter(), ...prepare });

  it('answers a busy key with 409, from a promise or an Observable', async () => {
    await using app = await shop();
    expect(await (await app.post('/sell', { sku: 'a' })).json()).toEqual({ runs: 1 });
    expect(await (await app.post('/stream')).json()).toEqual({ key: 'secret:a' });
    await using _held = await app.locks.acquire('secret:a');
    await expectAnswer(await app.post('/sell', { sku: 'a' }), 409, 'LOCK_TIMEOUT', '1');
    await expectAnswer(await app.post('/stream'), 409, 'LOCK_TIMEOUT', '1');
    expect(app.logger.lines.filter(({ level }) => level !== 'log')).toEqual([]);
  });

  it('answers a field that is missing, null or an object with 400, and does not run the method', async () => {
    await using app = await shop();
    for (const order of [{}, { sku: null }, { sku: { $ne: 1 } }, { sku: ['a'] }, { sku: 'x'.repeat(600) }]) {
      await expectAnswer(await app.post('/sell', order), 400, 'LOCK_KEY', null);
    }
    expect(app.app.get(Shop).runs).toBe(0);
  });

  it('answers a lost lock with 500, and leaves other errors alone', async () => {
    await using app = await shop();
    await expectAnswer(await app.post('/lost'), 500, 'LOCK_LOST', null);
    const own = await app.post('/own');
    expect([own.status, own.headers.get('retry-after')]).toEqual([409, null]);
    expect(await own.json()).toEqual({ statusCode: 409, error: 'Conflict', message: 'Sold out' });
    expect(await (await app.post('/misused')).json()).toEqual({ statusCode: 500, message: 'Internal server error' });
  });

  it('answers an unreachable store with 503', async () => {
    await using app = await shop({}, { backend: redisBackend(`redis://${LOOPBACK}:${await freePort()}`) });
    await expectAnswer(await app.post('/sell', { sku: 'a' }), 503, 'LOCK_BACKEND', '1');
  });

  it('answers overload with 503', async () => {
    await using app = await shop({}, { maxWaiters: 1 });
    const held = await app.locks.acquire('secret:a');
    const waiting = app.post('/patient');
    await until(async () => (await app.locks.inspect('secret:a')).waiters.length === 1);
    await expectAnswer(await app.post('/patient'), 503, 'LOCK_OVERLOAD', '1');
    await held.release();
    expect((await waiting).status).toBe(201);
  });

  it('answers a timeout in middleware', async () => {
    @Module({})
    class Gatekeeper {
      constructor(private readonly locks: LockService) {}
      configure(consumer: MiddlewareConsumer) {
        consumer.apply(() => this.locks.acquire('secret:a', { wait: 0 })).forRoutes('own');
      }
    }
    await using app = await shop({ imports: [Gatekeeper] });
    await using _held = await app.locks.acquire('secret:a');
    await expectAnswer(await app.post('/own'), 409, 'LOCK_TIMEOUT', '1');
  });

  const appFilter = (useClass: new () => unknown) => ({ providers: [{ provide: APP_FILTER, useClass }] });

  it.each([
    ['a catch-all APP_FILTER', '/sell', appFilter(filterAnswering(418)), undefined],
    ['a typed APP_FILTER', '/sell', appFilter(filterAnswering(418, LockTimeoutError)), undefined],
    ["another module's APP_FILTER", '/sell', { imports: [moduleOf(appFilter(filterAnswering(418)))] }, undefined],
    ['useGlobalFilters', '/sell', {}, new (filterAnswering(418))()],
    ['@UseFilters', '/filtered', {}, undefined],
  ])('lets %s win', async (_, path, metadata, filter) => {
    await using app = await shop(metadata, {}, { prepare: (app) => filter && app.useGlobalFilters(filter) });
    await using _held = await app.locks.acquire('secret:a');
    expect((await app.post(path, { sku: 'a' })).status).toBe(418);
  });

  it('lets a catch-all filter keep the statuses with toHttpException', async () => {
    @Catch()
    class Everything extends BaseExceptionFilter {
      override catch(error: unknown, host: ArgumentsHost) {
        super.catch(toHttpException(error) ?? error, host);
      }
    }
    await using app = await shop(appFilter(Everything));
    await expectAnswer(await app.post('/sell'), 400, 'LOCK_KEY', null);
    expect(await (await app.post('/own')).json()).toMatchObject({ message: 'Sold out' });
  });

  it('holds the lock of an event stream until the client leaves', async () => {
    await using app = await shop();
    const leave = new AbortController();
    const response = await fetch(`${app.url}/events`, { signal: leave.signal });
    await response.body!.getReader().read();
    await until(async () => (await app.locks.inspect('events')).holders.length === 1);
    leave.abort();
    await until(async () => (await app.locks.inspect('events')).holders.length === 0);
  });
});

it('works in every position among a route, a deny-all guard and a cron decorator', async () => {
  const permutations = <T>(items: T[]): T[][] =>
    items.length === 0
      ? [[]]
      : items.flatMap((item, index) => permutations(items.toSpliced(index, 1)).map((rest) => [item, ...rest]));
  const fired = new Map<number, unknown>();
  const controllers = permutations([0, 1, 2, 3]).map((order, index) => {
    const decorators = [Locked(`job:${index}`), Post(), UseGuards({ canActivate: () => false }), Cron('* * * * * *')];
    const [A, B, C, D] = order.map((place) => decorators[place]) as [MethodDecorator, ...MethodDecorator[]];
    @Controller(`c${index}`)
    class Placed {
      @A @(B!) @(C!) @(D!) async run() {
        fired.set(index, currentLock()?.key);
      }
      @Locked() @HttpCode(202) @Post('open') async open() {
        await sleep(0);
      }
    }
    return Placed;
  });
  await using app = await serve(withLocks({ controllers, imports: [ScheduleModule.forRoot()] }));
  await until(() => fired.size === 24);
  for (const index of controllers.keys()) {
    expect([(await app.post(`/c${index}`)).status, fired.get(index)]).toEqual([403, `job:${index}`]);
  }
  expect((await app.post('/c0/open')).status).toBe(202);
});

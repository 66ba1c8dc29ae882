import { once } from 'node:events';
import { connect } from 'node:net';
import { describe, expect, it } from 'vitest';
import { type FaultProxy, lacks, LOOPBACK, startProxy, startRedis, until } from '../support/index.js';
import { command, fair, Pending, redisKey, splitClient, times } from './helpers.js';

const ENQUEUE = /\r\ne([0-9a-f]{20}\.\w+) /;
const AUDITS = /\r\na[0-9a-f]{20} /g;

/** The next request that enqueues a claim, and that claim's id. */
function nextEnqueue(proxy: FaultProxy): Promise<{ request: string; id: string }> {
  return new Promise((resolve) => {
    proxy.onRequest = (chunk) => {
      const id = ENQUEUE.exec(String(chunk))?.[1];
      if (id) resolve({ request: String(chunk), id });
    };
  });
}

/** Loses the reply to the next request, so that the client reconnects and sends it again. */
async function loseReply(proxy: FaultProxy): Promise<void> {
  const before = proxy.bytes.replies;
  proxy.dropReplies();
  await until(() => proxy.bytes.replies > before);
  await proxy.heal();
}

/** Delivers requests as an abandoned connection would, and waits until the server has run them. */
async function deliverLate({ port }: { port: number }, requests: string): Promise<void> {
  const socket = connect(port, LOOPBACK).resume();
  socket.write(`${requests}QUIT\r\n`);
  await once(socket, 'close');
}

describe.skipIf(lacks('redis-server')).concurrent('A late request', () => {
  it.each(['read', 'write'] as const)('leaves no claim that short %s calls would keep alive', async (mode) => {
    await using server = await startRedis();
    await using proxy = await startProxy(server.url);
    // No renewal falls into this test, as none may fall into calls that are short.
    await using app = await fair(proxy.url, { lease: '5m' });
    const sent = nextEnqueue(proxy);
    await app.canTake('k', { mode });
    await deliverLate(server, (await sent).request);
    expect((await app.inspect('k')).holders).toHaveLength(1);

    await (await app.acquire('k', { mode, wait: '20s' })).release();

    await app.untilNoClaims();
  });

  it('does not hide from a holder that its claim was gone in between', async () => {
    await using server = await startRedis();
    await using proxy = await startProxy(server.url);
    await using app = await fair(proxy.url, { lease: 8_000 });
    const sent = nextEnqueue(proxy);
    const [, lock] = await Promise.all([loseReply(proxy), app.acquire('k')]);

    await deliverLate(server, `DEL ${redisKey('k')}\r\n${(await sent).request}`);

    await until(() => lock.signal.aborted);
    expect(lock.signal.reason.message).toContain('Redis no longer has it');
  });
});

describe.skipIf(lacks('redis-server')).concurrent('A late push', () => {
  it.each([
    'is about a claim that was sent twice',
    'comes before the first answer on a new link',
    'is from an earlier life of the server',
  ])('lets nobody in if it %s', async (when) => {
    await using server = await startRedis();
    await using commands = await startProxy(server.url);
    await using news = await startProxy(server.url);
    await using a = await fair(server.url, { lease: '5m' });
    await using b = await fair(splitClient(commands, news), { lease: '5m' });
    const held = await a.acquire('k');
    const sent = nextEnqueue(commands);
    const waiter = new Pending(b.acquire('k'));
    if (when.includes('twice')) await loseReply(commands);
    const { id } = await sent;
    await b.untilConnected();
    if (when.includes('new link')) {
      await new Promise<void>((resolve) => {
        commands.onRequest = (chunk) => {
          if (!String(chunk).includes('\r\neval\r\n')) return;
          commands.onRequest = undefined;
          resolve(commands.silence());
        };
        commands.disconnect();
      });
    }

    const born = when.includes('earlier life') ? '1' : await command(server, 'HGET', 'nestjs-lock:{0}meta', 'born');
    const before = news.bytes.replies;
    await command(server, 'PUBLISH', `nestjs-lock:news:${id.slice(0, 20)}`, `${born} ${id} 7`);
    await until(() => news.bytes.replies > before);

    await waiter.assertStillWaiting();
    await commands.heal();
    await held.release();
    expect((await waiter.outcome()).token).toBeGreaterThan(held.token);
  });

  it('costs a few audits for many claims, and not one each', async () => {
    await using server = await startRedis();
    await using proxy = await startProxy(server.url);
    await using a = await fair(server.url, { lease: '5m' });
    await using b = await fair(proxy.url, { lease: '5m', batchWindow: 0 });
    const held = await a.acquire('k');
    const readers = new Pending(Promise.all(times(100, () => b.acquire('k', { mode: 'read' }))));
    await loseReply(proxy);
    await a.untilWaiters('k', 100);
    await b.untilConnected();
    let audits = 0;
    proxy.onRequest = (chunk) => (audits += String(chunk).match(AUDITS)?.length ?? 0);

    await held.release();

    await readers.outcome();
    expect(audits).toBeGreaterThan(0);
    expect(audits).toBeLessThan(10);
  });
});

import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { describe, expect, it, onTestFinished } from 'vitest';
import { ask, freePort, isListening, LOOPBACK, startProxy, until } from './index.js';

/** A client, connected through a proxy to a server that echoes. */
async function link() {
  const seen = { byServer: '', byClient: '' };
  const server = createServer((socket) => {
    socket.on('error', () => {}).on('data', (chunk) => (seen.byServer += String(chunk)));
    socket.pipe(socket);
  });
  const port = await freePort();
  await once(server.listen(port, LOOPBACK), 'listening');
  const proxy = await startProxy(port);
  const client = connect(proxy.port, LOOPBACK).on('error', () => {});
  client.on('data', (chunk) => (seen.byClient += String(chunk)));
  onTestFinished(async () => {
    await proxy.stop();
    await once(server.close(), 'close');
  });
  await until(() => proxy.connections === 1);
  return { proxy, client, seen, direct: () => ask(port, '.') };
}

describe('the fault proxy', () => {
  it('closes and refuses connections while cut', async () => {
    const { proxy, client } = await link();
    proxy.cut();
    await until(() => client.closed);
    expect(await isListening(proxy.port)).toBe(false);

    await proxy.heal();
    expect(await ask(proxy.port, 'again')).toBe('again');
  });

  it('passes nothing while silent, and everything afterwards', async () => {
    const { proxy, client, seen, direct } = await link();
    proxy.silence();
    client.end('late');
    await until(() => proxy.connections === 0);
    await direct();
    expect(seen.byServer).toBe('.');

    await proxy.heal();
    await until(() => client.closed);
    expect(seen.byClient).toBe('late');
  });

  it('loses the reply to a request that the server has acted on', async () => {
    const { proxy, client, seen } = await link();
    proxy.onRequest = () => proxy.dropReplies();
    client.write('write');
    await until(() => proxy.bytes.replies > 0);

    await proxy.heal();
    await until(() => client.closed);
    expect(seen).toEqual({ byServer: 'write', byClient: '' });
  });

  it('delays each direction', async () => {
    const { proxy } = await link();
    proxy.delay(100);
    const sentAtMonoMs = performance.now();
    await ask(proxy.port, 'slow');
    expect(performance.now() - sentAtMonoMs).toBeGreaterThanOrEqual(200);
  });

  it.each([
    ['postgres://me:secret@127.0.0.2:5/db?ssl=false', 'postgres://me:secret@HERE/db?ssl=false'],
    ['127.0.0.2:5,127.0.0.3:5/chroot', 'HERE/chroot'],
  ])('changes only the address in %s', async (target, expected) => {
    await using proxy = await startProxy(target);
    expect(proxy.url).toBe(expected.replace('HERE', `${LOOPBACK}:${proxy.port}`));
  });
});

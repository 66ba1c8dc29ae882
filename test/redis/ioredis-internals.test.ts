// What the back end uses of ioredis beyond its documented interface. A failure here means that a new version has changed it.
import { once } from 'node:events';
import * as ioredis6 from 'ioredis';
import * as ioredis5 from 'ioredis5';
import { describe, expect, it, vi } from 'vitest';
import { freePort, lacks, LOOPBACK, startRedis } from '../support/index.js';
import { elastiCacheServerless, startMock } from './mock-service.js';

describe.skipIf(lacks('redis-server')).concurrent.each([
  ['ioredis 5', ioredis5 as unknown as typeof ioredis6],
  ['ioredis 6', ioredis6],
])('%s', (_name, { Cluster, Command, Redis }) => {
  it('has its socket in `stream`, and ends it through `disconnect`', async () => {
    await using server = await startRedis();
    const client = new Redis(server.url);
    await client.ping();
    const { bytesRead, remotePort } = client.stream;
    await client.ping();
    expect([client.stream.bytesRead - bytesRead, remotePort]).toEqual(['+PONG\r\n'.length, server.port]);
    client.disconnect();
    await once(client.stream, 'close');
  });

  it('sends a `Command` with the `args` that it was given after it was made', async () => {
    await using server = await startRedis();
    const client = new Redis(server.url);
    const command = new Command('echo', [], { replyEncoding: 'utf8' });
    command.args = ['Zoë'];
    expect(await client.sendCommand(command)).toBe('Zoë');
    client.disconnect();
  });

  it('has the selected database in `condition`', async () => {
    await using server = await startRedis();
    const client = new Redis(server.url);
    await client.select(3);
    expect([client.condition?.select, client.options.db]).toEqual([3, 0]);
    client.disconnect();
  });

  it('asks sentinels through `connector.connectToSentinel`, and names no cause when none answers', async () => {
    const sentinels = [{ host: LOOPBACK, port: await freePort() }];
    const options = { lazyConnect: true, retryStrategy: null, sentinelRetryStrategy: () => null };
    const client = new Redis({ ...options, name: 'm', sentinels }).on('error', () => {});
    const connect = vi.spyOn((client as any).connector, 'connectToSentinel');
    await expect(client.connect()).rejects.toThrow(
      /^All sentinels are unreachable.*Last error: Connection is closed\.$/,
    );
    expect(connect.mock.results[0].value).toBeInstanceOf(Redis);
  });

  it("asks for a Cluster's `slots` through a duplicate of the first node, which has the startup node's login", async () => {
    await using server = await startRedis({ args: ['--requirepass', 'secret'] });
    await using mock = await startMock(server, elastiCacheServerless);
    const nodes = [mock.url.replace('//', '//:secret@')];
    const cluster = new Cluster(nodes, { lazyConnect: true, enableReadyCheck: false, slotsRefreshTimeout: 30_000 });
    const added = once(cluster, '+node');
    let duplicate;
    cluster.once('+node', (node) => (duplicate = vi.spyOn(node, 'duplicate')));
    await cluster.connect();
    cluster.disconnect();
    expect((await added)[0].options.password).toBe('secret');
    expect(duplicate).toHaveBeenCalled();
    expect(cluster.slots[16383]).toEqual([`${LOOPBACK}:${mock.port}`]);
  });
});

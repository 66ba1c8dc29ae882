import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as ioredis6 from 'ioredis';
import * as ioredis5 from 'ioredis5';
import { redisBackend, redisSimpleBackend } from 'nestjs-distributed-lock/redis';
import { describe, expect, it } from 'vitest';
import { freePort, lacks, LOOPBACK, startProxy, startRedis, tempDir, until } from '../support/index.js';
import { App, connected } from './helpers.js';

async function startTlsRedis() {
  const dir = tempDir('tls');
  const [key, cert] = [join(dir.path, 'key.pem'), join(dir.path, 'cert.pem')];
  const request = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:${LOOPBACK}`;
  execFileSync('openssl', [...request.split(' '), '-keyout', key, '-out', cert], { stdio: 'ignore' });
  const port = await freePort();
  const args = ['--tls-port', `${port}`, '--tls-cert-file', cert, '--tls-key-file', key, '--tls-auth-clients', 'no'];
  const server = await startRedis({ args });
  return {
    port,
    plainUrl: server.url,
    ca: readFileSync(cert),
    async [Symbol.asyncDispose]() {
      await server.stop();
      dir.remove();
    },
  };
}

describe.skipIf(lacks('redis-server', 'openssl')).concurrent('Redis over TLS', () => {
  it.each([redisBackend, redisSimpleBackend])(
    'works, and refuses a certificate that it cannot trust (%o)',
    async (make) => {
      await using server = await startTlsRedis();
      await using secure = await connected(make({ host: LOOPBACK, port: server.port, tls: { ca: server.ca } }));
      await using plain = await connected(make(server.plainUrl));
      await using doubtful = new App(make(`rediss://${LOOPBACK}:${server.port}`));

      const lock = await plain.acquire('k');
      const waiter = await secure.queue('k');
      await lock.release();

      expect((await waiter.outcome()).token).toBeGreaterThan(lock.token);
      await expect(doubtful.tryAcquire('other')).rejects.toThrow(/self.signed certificate/);
    },
  );

  // The fault is an uncaught exception, which fails the run.
  describe.each([
    ['ioredis 5', ioredis5],
    ['ioredis 6', ioredis6],
  ])('with %s', (_name, { Cluster, Redis }) => {
    it.each([
      ['a Cluster node', (address) => new Cluster([address], { lazyConnect: true, redisOptions: { tls: {} } })],
      ['a sentinel', (address) => new Redis({ lazyConnect: true, name: 'm', sentinels: [address], sentinelTLS: {} })],
    ])('outlives %s that answers a handshake late, with an untrusted certificate', async (_kind, source) => {
      await using server = await startTlsRedis();
      await using link = await startProxy(server.port);
      link.silence();
      await using app = new App(redisBackend(source({ host: LOOPBACK, port: link.port })), { lease: 10_000 });
      await until(() => app.warnings.length > 0);
      await link.heal();
      await until(() =>
        app.ping().then(
          () => false,
          (error) => /self.signed certificate/.test(error.message),
        ),
      );
      await expect(app.tryAcquire('k')).rejects.toMatchObject({ code: 'LOCK_BACKEND' });
    });
  });
});

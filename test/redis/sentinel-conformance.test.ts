import { describeStore } from '../conformance/describe-store.js';
import { startRedisSentinel } from '../support/servers/redis-sentinel.js';
import { runningSentinel } from './stores.js';

describeStore({
  name: 'Redis Sentinel',
  needs: ['redis-server'],
  start: async () => runningSentinel(await startRedisSentinel({ downAfterMs: 60_000 })),
});

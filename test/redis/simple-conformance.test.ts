import { describeStore } from '../conformance/describe-store.js';
import { runningRedis } from '../conformance/stores/redis.js';
import { sharedServer } from '../support/index.js';
import { DRIVER } from './stores.js';

describeStore({
  name: 'The simple Redis lock',
  needs: ['redis'],
  exclusiveOnly: true,
  async start() {
    const running = runningRedis(await sharedServer('redis'), DRIVER);
    return { ...running, spec: (namespace) => ({ ...running.spec(namespace), options: { simple: true } }) };
  },
});

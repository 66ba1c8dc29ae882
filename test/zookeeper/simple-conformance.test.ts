import { join } from 'node:path';
import { describeStore } from '../conformance/describe-store.js';
import { runningZooKeeper } from '../conformance/stores/zookeeper.js';
import { sharedServer } from '../support/index.js';

describeStore({
  name: 'ZooKeeper, simple',
  needs: ['zookeeper'],
  exclusiveOnly: true,
  start: async () => await runningZooKeeper(await sharedServer('zookeeper'), join(__dirname, 'simple-driver.ts')),
});

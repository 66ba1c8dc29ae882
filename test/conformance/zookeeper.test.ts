import { describeStore } from './describe-store.js';
import { describeFieldAndHeapCases } from './field-cases.js';
import { zookeeper } from './stores/zookeeper.js';

describeStore(zookeeper, describeFieldAndHeapCases);

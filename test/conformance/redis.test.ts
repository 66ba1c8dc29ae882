import { describeStore } from './describe-store.js';
import { describeFieldAndHeapCases } from './field-cases.js';
import { redis } from './stores/redis.js';

describeStore(redis, describeFieldAndHeapCases);

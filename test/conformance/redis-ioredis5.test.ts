import { describeStore } from './describe-store.js';
import { describeFieldAndHeapCases } from './field-cases.js';
import { redisWithIoredis5 } from './stores/redis.js';

describeStore(redisWithIoredis5, describeFieldAndHeapCases);

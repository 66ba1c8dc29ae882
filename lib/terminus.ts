export { LockHealthIndicator, type LockHealthOptions } from './terminus/lock.health.js';

export { redisBackend, type RedisBackendOptions } from './backends/redis/redis-backend.js';
export type { RedisSource } from './backends/redis/clients.js';
export { redisSimpleBackend, type RedisSimpleBackendOptions } from './backends/redis/simple-redis.js';

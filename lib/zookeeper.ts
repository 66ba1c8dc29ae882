export { zookeeperBackend } from './backends/zookeeper/backend.js';
export { ZooKeeperError } from './backends/zookeeper/error.js';
export type { ZooKeeperAclEntry, ZooKeeperBackendOptions } from './backends/zookeeper/settings.js';

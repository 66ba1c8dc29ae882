import { it } from '@jest/globals';
import { zookeeperBackend } from 'nestjs-distributed-lock/zookeeper';
import { expectNoOverselling } from './shop.js';

const { STORE_URL: servers = '', NAMESPACE: name } = process.env;

it('locks on ZooKeeper', () => expectNoOverselling(() => zookeeperBackend(servers, { root: `/${name}` })));

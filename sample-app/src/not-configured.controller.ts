import { All, Controller, NotImplementedException } from '@nestjs/common';

/** Stands in for the Redis routes when there is no Redis. They never fall back to running unlocked. */
@Controller()
export class NoRedisController {
  @All(['redisLock', 'redisLockUnfenced'])
  refuse(): never {
    throw new NotImplementedException('Redis is not configured. Set REDIS_URL.');
  }
}

/** Stands in for the ZooKeeper routes when there is no ZooKeeper. */
@Controller()
export class NoZooKeeperController {
  @All(['zkLock', 'zkLockUnfenced', 'instances'])
  refuse(): never {
    throw new NotImplementedException('ZooKeeper is not configured. Set ZOOKEEPER_SERVERS.');
  }
}

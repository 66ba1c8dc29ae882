import { cluster, redis, sentinel } from './redis.js';
import { mariadb, postgres, sqlite } from './sql.js';
import { ensemble, zookeeper } from './zookeeper.js';

/** By the name that `--backend` takes. */
export const TARGETS = { redis, sentinel, cluster, zookeeper, ensemble, postgres, mariadb, sqlite };

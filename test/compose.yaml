# Shared servers for the tests, where Debian's packages are not to be had. compose.env points the tests at them.
name: nestjs-distributed-lock-tests

services:
  redis:
    image: redis:7
    command: [redis-server, --save, '']
    ports: ['127.0.0.1:11379:6379']
    healthcheck: { test: [CMD, redis-cli, ping], interval: 1s, retries: 60 }

  zookeeper:
    image: zookeeper:3.8
    environment:
      # The tests use sessions of 2 s, and wait for empty containers to go.
      ZOO_TICK_TIME: 200
      ZOO_MAX_CLIENT_CNXNS: 0
      ZOO_4LW_COMMANDS_WHITELIST: '*'
      ZOO_CFG_EXTRA: maxSessionTimeout=60000 forceSync=no
      JVMFLAGS: -Dznode.container.checkIntervalMs=500 -Dznode.container.maxPerMinute=600000
    ports: ['127.0.0.1:11181:2181']
    healthcheck: { test: [CMD, zkServer.sh, status], interval: 2s, retries: 30 }

  postgres:
    image: postgres:15
    command: [postgres, -c, max_connections=500, -c, fsync=off]
    environment: { POSTGRES_PASSWORD: test }
    ports: ['127.0.0.1:11432:5432']
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1], interval: 1s, retries: 60 }

  mariadb:
    image: mariadb:10.11
    command: [--max-connections=500, --innodb-flush-log-at-trx-commit=2]
    environment: { MARIADB_ROOT_PASSWORD: test, MARIADB_DATABASE: main }
    ports: ['127.0.0.1:11306:3306']
    healthcheck: { test: [CMD, healthcheck.sh, --connect, --innodb_initialized], interval: 1s, retries: 60 }

import { Module } from '@nestjs/common';
import { provideZooKeeperNodes } from 'nestjs-distributed-lock/zookeeper';
import { RegistryController } from './registry.controller.js';
import { RegistryService } from './registry.service.js';

/** The registry shares the connection of the back end that is named `zookeeper`. */
@Module({
  controllers: [RegistryController],
  providers: [provideZooKeeperNodes('zookeeper'), RegistryService],
})
export class RegistryModule {}

import { Controller, Get } from '@nestjs/common';
import { RegistryService } from './registry.service.js';

/** Lists the live instances. */
@Controller()
export class RegistryController {
  constructor(private readonly registry: RegistryService) {}

  @Get('instances')
  list(): string[] {
    return this.registry.list();
  }
}

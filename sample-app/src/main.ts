import { NestFactory } from '@nestjs/core';
import { AppModule } from './app.module.js';
import { listen } from './listen.js';
import { readSettings } from './settings.js';

async function bootstrap(): Promise<void> {
  const settings = readSettings(process.env);
  await listen(await NestFactory.create(AppModule.forRoot(settings)), settings);
}

void bootstrap();

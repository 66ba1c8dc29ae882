// The entry point of an instance under `npm start`: the sample as it is, with the probe attached from outside.
import { NestFactory } from '@nestjs/core';
import { AppModule } from '../src/app.module.js';
import { listen } from '../src/listen.js';
import { readSettings } from '../src/settings.js';
import { attachProbe } from './probe.js';

async function bootstrap(): Promise<void> {
  const settings = readSettings(process.env);
  const app = await NestFactory.create(AppModule.forRoot(settings));
  if (process.env.WATCH_SECRET) attachProbe(app, process.env.WATCH_SECRET);
  await listen(app, settings);
}

void bootstrap();

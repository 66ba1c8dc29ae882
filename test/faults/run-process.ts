// The process that launch.ts starts.
import { once } from 'node:events';
import type { RunMessage } from './launch.js';
import { runFaults } from './run.js';

const send = (message: RunMessage) => new Promise((resolve) => process.send!(message, resolve));

// The servers and workers end with this process, and this process with its parent.
process.on('disconnect', () => process.exit());

void runFaults(JSON.parse(process.argv[2]!), {
  onReady: async () => void (await Promise.all([once(process, 'message'), send('ready')])),
  onStep: (step) => void send({ step }),
})
  .then((result) => send({ result }))
  .then(() => process.disconnect());

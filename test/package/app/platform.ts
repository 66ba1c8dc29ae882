// A project on Fastify has this line rewritten. Jest cannot run a dynamic import in a CommonJS project.
export { ExpressAdapter as Adapter } from '@nestjs/platform-express';

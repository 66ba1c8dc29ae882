import { connectDrizzle, connectDrizzlePostgresJs } from './drizzle.js';
import { connectKnex } from './knex.js';
import { connectKysely } from './kysely.js';
import type { Connect, Dialect } from './layer.js';
import { connectMikroOrm } from './mikro-orm.js';
import { connectPg } from './pg.js';
import { connectPrisma } from './prisma.js';
import { connectSequelize, connectSequelizeMariadb } from './sequelize.js';

export interface Variant {
  name: string;
  dialect: Dialect;
  connect: Connect;
  /** A user's adapter, whose statements the fence does not see. */
  custom?: boolean;
  /** It cannot fence a transaction that the application has opened. */
  ownOnly?: boolean;
  /** How many requests the fence adds to a plain transaction of the layer. */
  addedRequests: number;
}

const on = (dialect: Dialect, layer: string, connect: Connect, addedRequests: number, traits = {}): Variant => ({
  name: `${layer} on ${dialect}`,
  dialect,
  connect,
  addedRequests,
  ...traits,
});

export const VARIANTS = [
  on('postgres', 'pg', connectPg, 0),
  on('postgres', 'Prisma', connectPrisma, 1),
  on('mysql', 'Prisma', connectPrisma, 5),
  on('postgres', 'Drizzle', connectDrizzle, 1),
  on('postgres', 'Drizzle with Postgres.js', connectDrizzlePostgresJs, 1, { ownOnly: true }),
  on('mysql', 'Drizzle', connectDrizzle, 4),
  on('postgres', 'Kysely', connectKysely, 1),
  on('mysql', 'Kysely', connectKysely, 4),
  on('postgres', 'MikroORM', connectMikroOrm, 1),
  on('mysql', 'MikroORM', connectMikroOrm, 4),
  on('postgres', 'Sequelize', connectSequelize, 1),
  on('mysql', 'Sequelize', connectSequelize, 5),
  on('mysql', 'Sequelize with mariadb', connectSequelizeMariadb, 5),
  on('postgres', "the manual's Knex adapter", connectKnex, 2, { custom: true, ownOnly: true }),
  on('mysql', "the manual's Knex adapter", connectKnex, 6, { custom: true, ownOnly: true }),
];

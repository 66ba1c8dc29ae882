import { LockBackendError, toError } from '../common/errors.js';
import { type Dialect, MYSQL, POSTGRES, SQLITE } from '../sql-schema/dialects.js';
import { type Location, locateTable, selectSchemas } from '../sql-schema/locate.js';
import { createTables, oneAtATime, revokeApiRoles, tablesOf } from '../sql-schema/tables.js';
import type { FullAdapter } from './adapter.js';

const DIALECTS = { postgres: POSTGRES, mysql: MYSQL, sqlite: SQLITE };

/** The names that have been found, for each pool. */
const namesOfDatabase = new WeakMap<object, Map<string, string>>();

/** Thrown before any work has run. The transaction is rolled back, `prepare` runs, and it begins again. */
export class BeginAgain extends Error {
  constructor(readonly prepare: () => Promise<unknown>) {
    super('The fenced transaction could not begin.');
  }
}

/** The fence table of one prefix and schema: where it is, and its creation on first use. */
export class FenceTable<Tx> {
  readonly dialect: Dialect;
  /** The same for all that mean the same table. */
  readonly id: string;
  private readonly names: Map<string, string>;

  constructor(
    private readonly adapter: FullAdapter<Tx>,
    private readonly prefix: string,
    private readonly schema: string | undefined,
  ) {
    this.dialect = dialectOf(adapter);
    this.id = `${prefix} ${schema ?? ''}`;
    this.names = namesOfDatabase.get(adapter.database) ?? new Map<string, string>();
    namesOfDatabase.set(adapter.database, this.names);
  }

  /** A statement has found the table missing. */
  forget(): void {
    this.names.delete(this.id);
  }

  /** The name that was found last time. A transaction that can begin again trusts it, which saves a request. */
  get knownName(): string | undefined {
    return this.names.get(this.id);
  }

  /** The table's quoted name, once it exists. It asks, for a transaction that must not meet an error. */
  async nameIn(tx: Tx, canBeginAgain: boolean): Promise<string> {
    const known = this.knownName;
    if (known !== undefined && (await this.exists(tx, known))) return known;
    const { schema, exists, exposed } = await this.locate(tx);
    const qualified = this.nameOf(schema);
    // Where the bare name finds it, that is used. Each tenant's search path may lead to a table of its own.
    const bare = this.nameOf(this.schema);
    const name = exists && (bare === qualified || (await this.exists(tx, bare))) ? bare : qualified;
    const mends = exists ? (exposed ? [revokeApiRoles([qualified])] : []) : this.createStatements(schema);
    if (mends.length > 0 && canBeginAgain && this.dialect.name !== 'sqlite') {
      throw new BeginAgain(() => this.mend(mends).then(() => exists && this.names.set(this.id, name)));
    }
    if (mends.length > 0) await this.mend(mends, tx);
    this.names.set(this.id, name);
    return name;
  }

  private nameOf(schema: string | undefined): string {
    return tablesOf({ dialect: this.dialect, schema }, this.prefix).fences;
  }

  private createStatements(schema: string | undefined): string[] {
    return createTables(this.dialect, tablesOf({ dialect: this.dialect, schema }, this.prefix), ['fences']);
  }

  private async locate(tx: Tx): Promise<Location> {
    const { schema } = this;
    if (this.dialect.name !== 'postgres') {
      return { schema, exists: await this.exists(tx, this.nameOf(schema)), exposed: false };
    }
    const table = `${this.prefix}fences`;
    return locateTable(await this.adapter.query(tx, selectSchemas(table, schema)), table, schema);
  }

  private async exists(tx: Tx, name: string): Promise<boolean> {
    const { adapter, dialect } = this;
    // On PostgreSQL an error would abort the transaction.
    if (dialect.name === 'postgres') {
      const ask = `SELECT to_regclass(convert_from(${dialect.bytes(name)}, 'UTF8'))::text AS found`;
      return Boolean((await adapter.query(tx, ask))[0]?.found);
    }
    try {
      await adapter.query(tx, `SELECT 1 FROM ${name} WHERE 1 = 0`);
      return true;
    } catch (error) {
      if (dialect.isMissingTable(error)) return false;
      throw error;
    }
  }

  /** `tx` is the open transaction that needs the table, if there is one. */
  private async mend(mends: readonly string[], tx?: Tx): Promise<void> {
    const { adapter, dialect } = this;
    const statements = oneAtATime(dialect, mends);
    const runIn = async (open: Tx): Promise<void> => {
      for (const statement of statements) await adapter.query(open, statement);
    };
    try {
      if (tx !== undefined && adapter.runOutsidePool) await adapter.runOutsidePool(statements);
      // MySQL would commit the open transaction.
      else if (tx !== undefined && dialect.name !== 'mysql') await runIn(tx);
      else await adapter.transaction(runIn, 'READ COMMITTED');
    } catch (cause) {
      throw new LockBackendError(
        `The fence table is missing and could not be created (${toError(cause).message}). Add lockTablesMigration() ` +
          'or the text of lockTablesSql() to your migrations, or let this user create tables.',
        { cause },
      );
    }
  }
}

export function dialectOf({ dialect }: { readonly dialect: keyof typeof DIALECTS }): Dialect {
  return DIALECTS[dialect];
}

import { EventEmitter } from 'node:events';
import type { Row } from '../../../sql-schema/dialects.js';
import type { Interception, StatementGate } from './gate.js';
import { replaceMethod } from './layer.js';

type Method = (...args: unknown[]) => unknown;

/** A client of pg, a connection of mysql2 with callbacks, or one of mariadb. */
export interface DriverConnection extends Pick<EventEmitter, 'on' | 'listeners'> {
  query: Method;
  execute?: Method;
}

/** What pg takes in place of a statement, such as a cursor. */
interface Submittable {
  submit: unknown;
  handleError(error: unknown, connection: unknown): void;
}

const ignore = (): undefined => undefined;

/** A pg client that is out of its pool has no listener, so Node would end the process when the server hangs up. */
export function surviveHangUp(client: Partial<Pick<EventEmitter, 'on' | 'listeners'>> | undefined): void {
  if (client?.listeners?.('error').includes(ignore) === false) client.on?.('error', ignore);
}

export function sqlOf(statement: unknown): string {
  const { text, sql } = Object(statement) as Record<string, unknown>;
  return [statement, text, sql].find((each) => typeof each === 'string') ?? '';
}

/** The rows of the last statement in a driver's answer. MySQL's report of a write counts as one. */
export function rowsOf(answer: unknown): Row[] {
  const last: unknown = Array.isArray(answer) ? answer.at(-1) : answer;
  const rows = (last as { rows?: Row[] } | undefined)?.rows;
  if (rows) return rows;
  if (Array.isArray(answer)) return answer as Row[];
  return 'affectedRows' in Object(answer) ? [answer as Row] : [];
}

const takesOnlyCallbacks = (connection: DriverConnection): boolean => 'promise' in connection;

function withCallback(method: Method, args: unknown[]): Promise<unknown[]> {
  return new Promise((resolve, reject) => {
    method(...args, (error: Error | null, ...results: unknown[]) => (error ? reject(error) : resolve(results)));
  });
}

/** A connection's `query` or `execute` behind the gate, in each of the forms that the drivers take. */
export function behindGate<Tx>(gate: StatementGate<Tx>, connection: DriverConnection, method: Method): Method {
  return (...args) => {
    const [statement, callback] = [args[0] as Partial<Submittable> | undefined, args.at(-1) as Method];
    if (typeof statement?.submit === 'function') {
      const refuse = (error: unknown): void => statement.handleError?.(error, Reflect.get(connection, 'connection'));
      gate.hasStreamed = true;
      gate.run(async () => void method(...args)).catch(refuse);
      return statement;
    }
    if (typeof callback === 'function') {
      gate
        .statement(sqlOf(statement), () => withCallback(method, args.slice(0, -1)))
        .then(
          (results) => queueMicrotask(() => callback(null, ...results)),
          (error: unknown) => queueMicrotask(() => callback(error)),
        );
      // Sequelize configures the command that mysql2 returns.
      return new EventEmitter();
    }
    if (!takesOnlyCallbacks(connection)) return gate.statement(sqlOf(statement), async () => await method(...args));
    // A stream of mysql2, which must be returned at once.
    gate.assertOpen();
    gate.hasStreamed = true;
    return method(...args);
  };
}

/** Puts the gate in front of a driver's connection until the transaction ends. */
export function interceptConnection<Tx>(gate: StatementGate<Tx>, connection: DriverConnection): Interception {
  const query = connection.query.bind(connection);
  surviveHangUp(connection);
  const undos = (['query', 'execute'] as const).map((name) => {
    const method = connection[name]?.bind(connection);
    return method && replaceMethod(connection, name, behindGate(gate, connection, method));
  });
  return {
    sees: 'all',
    query: async (sql) =>
      rowsOf(takesOnlyCallbacks(connection) ? (await withCallback(query, [sql]))[0] : await query(sql)),
    remove: () => undos.forEach((undo) => undo?.()),
  };
}

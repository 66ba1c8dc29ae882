import { currentScope, type Enclosure, openLinks, runIn } from '../../../core/context/scope.js';

/** `QueryRunner.query`, without its overloads. */
export type Query = (sql: string, ...rest: unknown[]) => Promise<unknown>;

const NOT_CODE = /'(?:[^']|'')*'|"[^"]*"|`[^`]*`|--[^\n]*|\/\*[^]*?\*\//g;
const READ = /^[\s(]*(select|with|show|explain|values)\b/i;
const WRITE_OR_LOCK = /\b(insert|update|delete|merge|into|for\s+(key\s+)?share|in\s+share\s+mode)\b/i;

/** Tracing tools put a comment before each statement, and before a COMMIT too. */
export function withoutLeadingComments(sql: string): string {
  return sql.replace(/^(?:\s+|--[^\n]*|\/\*[^]*?\*\/)+/, '');
}

/** Whether a statement neither writes nor locks rows, as far as its text shows. */
export function isPlainRead(sql: string): boolean {
  const code = sql.replace(NOT_CODE, ' ');
  return READ.test(code) && !WRITE_OR_LOCK.test(code);
}

/**
 * Runs a transaction's statements one at a time. In the driver's own queue, a statement would still run after the one
 * before it had ended the transaction, and would then commit by itself.
 */
export class StatementQueue {
  /** Each gives a waiting statement its turn. Undefined while no statement has one. */
  private waiting: (() => void)[] | undefined;
  private running: (Enclosure & { open: boolean }) | undefined;

  /** Whether the caller is part of the running statement, as a TypeORM subscriber is. In `add` it would wait for itself. */
  get callerHasTurn(): boolean {
    return this.running !== undefined && openLinks(currentScope()).some(({ enclosure }) => enclosure === this.running);
  }

  async add<T>(work: () => Promise<T>): Promise<T> {
    const { waiting } = this;
    if (waiting) await new Promise<void>((resolve) => waiting.push(resolve));
    else this.waiting = [];
    const statement = { kind: 'statement' as const, open: true };
    this.running = statement;
    try {
      return await runIn({ enclosure: statement, outer: currentScope(), awaitedBy: undefined }, work);
    } finally {
      statement.open = false;
      this.running = undefined;
      const next = this.waiting?.shift();
      if (next) next();
      else this.waiting = undefined;
    }
  }
}

import { inherit } from '../../../core/context/inherit.js';
import { sharedState } from '../../../core/context/shared-state.js';
import { tooLate } from '../../fence.js';
import { gateOf, type StatementGate } from '../shared/gate.js';
import { inSavepoint } from '../shared/layer-savepoint.js';
import { needsHook, routeStatement } from '../shared/root-client.js';
import { isPlainRead } from '../shared/statements.js';
import { type Client, clientInside, type Handle, handleOf, type Request, type Savepoints, SCOPE } from './client.js';

type Atomically = (tx: Client, work: (handle: Handle) => Promise<unknown>) => Promise<unknown>;

const NESTED_WRITE = /^(create|connect|disconnect|set|update|upsert|delete)/;

/** How many savepoints each fenced transaction has open. Prisma ends one by the same call as the transaction. */
const depths = sharedState('prisma depths', () => new WeakMap<object, number>());

/** The transactions that have been fenced, also after their end. */
const fenced = sharedState('prisma transactions', () => new WeakSet<Savepoints>());

/** Lets the hooks know of the transaction that `gate` is in front of. */
export function follow(gate: StatementGate<Client>, tx: Client): void {
  const savepoints = tx[SCOPE]?.scopeState;
  if (savepoints) fenced.add(savepoints);
  depths.set(gate, (savepoints?.stack.length ?? 1) - 1);
}

const isFenced = ({ [SCOPE]: scope }: Client): boolean => scope !== undefined && fenced.has(scope.scopeState);

/** A statement that reads or writes as the request does. */
function sqlLike({ action, args }: Request): string {
  if (action === 'queryRaw' && typeof args?.query === 'string') return args.query;
  return /^(find|count|aggregate|groupBy)/.test(action) ? 'SELECT' : 'UPDATE';
}

/** Whether a request may write through a relation, and so take several statements. */
function hasNestedWrites({ action, args }: Request): boolean {
  if (!['create', 'update', 'upsert'].includes(action)) return false;
  const fields = [args?.data, args?.create, args?.update].flatMap((data) =>
    Object.values<unknown>({ ...Object(data) } as Record<string, unknown>),
  );
  const isPlainObject = (field: unknown): field is object =>
    typeof field === 'object' && field !== null && !ArrayBuffer.isView(field);
  return fields.filter(isPlainObject).some((field) => Object.keys(field).some((name) => NESTED_WRITE.test(name)));
}

/** Follows both forms of `$transaction`, and gives the function that runs work in a savepoint. */
function hookTransactions(client: Client): Atomically {
  const { _transactionWithCallback: withCallback, _transactionWithArray: withArray, _request: request } = client;
  const atomically: Atomically = (tx, work) =>
    inSavepoint(
      gateOf(tx[SCOPE]?.txId),
      async (callback) => await withCallback.call(await clientInside(client, tx), { callback }),
      async (inner: Client) => await work((await handleOf(inner)) as Handle),
    );
  client._transactionWithCallback = function (call) {
    const gate = gateOf(this[SCOPE]?.txId);
    if (!gate) return withCallback.call(this, call);
    return inSavepoint(gate, (callback) => withCallback.call(this, { ...call, callback }), call.callback);
  };
  // Prisma runs an array on another connection, even that of a `tx`. Extensions for row-level security send one for each query.
  client._transactionWithArray = function (call) {
    const inOrder = async (handle: Handle): Promise<unknown[]> => {
      const results = [];
      for (const operation of call.promises) results.push(await operation.requestTransaction(handle));
      return results;
    };
    const outside = (): Promise<unknown> => withArray.call(this, call);
    // Prisma has an error for this.
    if (!call.promises.every((each) => typeof each?.requestTransaction === 'function')) return outside();
    if (isFenced(this)) return atomically(this, inOrder);
    const isRead = (): boolean => call.promises.every(({ spec }) => spec && isPlainRead(sqlLike(spec)));
    return routeStatement(
      client._engine,
      isRead,
      (gate: StatementGate<Client>) => atomically(gate.tx, inOrder),
      outside,
    );
  };
  // An extension may move a query of `tx` to the root client. It must stay in the transaction, or be refused.
  client._request = function (params) {
    const send = (): Promise<unknown> => request.call(this, params);
    if (!isFenced(this)) return send();
    return gateOf(this[SCOPE]?.txId) ? inherit(send)() : Promise.reject(tooLate());
  };
  return atomically;
}

export function hookClient({ _engine: engine, _requestHandler: handler, _originalClient: client }: Client): void {
  if (!needsHook(engine)) return;
  const atomically = hookTransactions(client);
  const send = handler.request.bind(handler);
  handler.request = (request) => {
    const outside = (): Promise<unknown> => send(request);
    if (request.transaction) return gateOf(request.transaction.id)?.runWork(sqlLike(request), outside) ?? outside();
    const inside = async (gate: StatementGate<Client>): Promise<unknown> => {
      const run = (transaction?: Handle): Promise<unknown> =>
        gate.runWork(sqlLike(request), () => send({ ...request, transaction }));
      // Outside, Prisma would give these statements a transaction of their own, so that a failure leaves none of them.
      return await (hasNestedWrites(request) ? atomically(gate.tx, run) : run(await handleOf(gate.tx)));
    };
    return routeStatement(engine, () => isPlainRead(sqlLike(request)), inside, outside);
  };
  const control = engine.transaction.bind(engine);
  engine.transaction = async (action, headers, subject) => {
    const act = (): Promise<unknown> => control(action, headers, subject);
    const gate = gateOf(subject.id ?? subject.newTxId);
    if (gate?.state !== 'open') return await act();
    const depth = depths.get(gate) ?? 0;
    if (action === 'start')
      return await gate.runWork('SAVEPOINT', act).then((info) => (depths.set(gate, depth + 1), info));
    if (depth > 0) return await gate.run(() => (depths.set(gate, depth - 1), act()), action === 'rollback');
    await (action === 'commit' ? gate.commit() : gate.rollBack());
    return await act().finally(() => gate.afterLayerCommit());
  };
}

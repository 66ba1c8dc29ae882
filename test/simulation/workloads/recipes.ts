import type { Lock } from '../../../lib/core/types/lock.js';
import type { Reservation } from '../../../lib/recipes/reservation.js';
import { targetOf } from '../../../lib/recipes/shared/target.js';
import { EXTENDED_MS, LATCH_COUNT, PARTIES, RATE, RESERVED_MS } from '../history.js';
import type { Worker } from '../worker.js';
import { EPOCH_MS } from '../world.js';
import { burst, lead, someStay, someWait, use, type Workloads } from './steps.js';

/** Rises every two leases, so that processes meet on one key and then move on. */
const roundOf = ({ world, stage }: Worker) => Math.floor(world.now / (2 * stage.setup.leaseMs));

const expiryOf = ({ expiresAt }: Reservation) => String(expiresAt.getTime() - EPOCH_MS);

/** What the owner of a ticket does with it after a while. */
async function manage(worker: Worker, seat: Reservation): Promise<void> {
  const about = { token: Number(seat.token) };
  const extend = () => seat.extend(EXTENDED_MS).then(() => expiryOf(seat));
  await worker.sleep(someStay(worker));
  if (worker.random() < 0.3) await use(worker, 'reservation extend', 'seat', extend, about);
  if (worker.random() < 0.5) await use(worker, 'reservation release', 'seat', () => seat.release(), about);
}

export const RECIPE_WORKLOADS: Workloads = {
  once(worker) {
    const key = `job${roundOf(worker)}`;
    return use(worker, 'once', key, (call) => {
      const work = async (lock: Lock) => {
        worker.world.record({ type: 'worked', call });
        await lead(worker, lock);
        return call;
      };
      return worker.locks.once(key, work, { wait: someWait(worker) });
    });
  },

  'rate-limit': (worker) =>
    burst(worker, () => {
      const cost = worker.world.random.pick([1, 1, 1, 2, RATE.limit]);
      const run = (call: string) =>
        worker.locks.withRateLimit('api', { ...RATE, cost, wait: someWait(worker) }, () => {
          const value = worker.driver.writtenAtMs.get(targetOf('rate-limit', 'api', RATE.per).name)! - EPOCH_MS;
          worker.world.record({ type: 'worked', call, value });
        });
      return use(worker, 'rate-limit', 'api', run, { cost });
    }),

  async reservation(worker) {
    const { world, locks, stage } = worker;
    // Any process may get the ticket of the latest reservation, or of the one before it.
    const known = worker.random() < 0.5 ? stage.tickets.at(world.random.pick([-1, -1, -1, -2])) : undefined;
    let seat: Reservation | undefined;
    const run = async (call: string) => {
      const options = { wait: someWait(worker) };
      seat = await (known ? locks.resume(known.ticket, options) : locks.reserve('seat', RESERVED_MS, options));
      if (!seat) return;
      world.record({ type: 'worked', call, value: Number(seat.token) });
      if (!known) stage.tickets.push({ ticket: seat.ticket, token: seat.token });
      return expiryOf(seat);
    };
    await use(worker, known ? 'reservation resume' : 'reservation', 'seat', run, {
      token: known && Number(known.token),
    });
    if (seat) await manage(worker, seat);
  },

  async latch(worker) {
    const key = `latch${roundOf(worker)}`;
    const latch = worker.locks.latch(key, LATCH_COUNT, { wait: someWait(worker) });
    await use(worker, 'latch count', key, async () => String(await latch.countDown(worker.name)));
    await use(worker, 'latch wait', key, () => latch.wait());
  },

  barrier(worker) {
    const key = `barrier${roundOf(worker)}`;
    return use(worker, 'barrier', key, () => worker.locks.barrier(key, PARTIES, { wait: someWait(worker) }));
  },
};

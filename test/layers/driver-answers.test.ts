import { expect, it } from 'vitest';
import { rowsOf } from '../../lib/fencing/adapters/shared/driver-connection.js';

const rows = [{ hex: '61', token: '64' }];

it.each([
  ['pg', { rows }, rows],
  ['pg, for several statements', [{ rows: [] }, { rows }], rows],
  ['PGlite, which also counts them', { rows, affectedRows: 1 }, rows],
  ['mysql2, for a read', rows, rows],
  ['mysql2, for a write', { affectedRows: 2 }, [{ affectedRows: 2 }]],
  ['an adapter that gives nothing', undefined, []],
])('finds the rows in the answer of %s', (_, answer, expected) => {
  expect(rowsOf(answer)).toEqual(expected);
});

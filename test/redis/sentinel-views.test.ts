import { expect, it } from 'vitest';
import { isBeingReplaced, type View } from '../../lib/backends/redis/sentinel-views.js';

const [OURS, OTHER] = ['a'.repeat(40), 'b'.repeat(40)];
const server = {
  identity: OURS.slice(0, 16) + '0'.repeat(16),
  named: true,
  hasReplica: false,
  evictsExpiringKeys: true,
};

const content = {
  runid: OURS,
  flags: 'master',
  'last-ping-sent': '0',
  'config-epoch': '1',
  'num-slaves': '1',
  'num-other-sentinels': '2',
  quorum: '2',
};
const down = { ...content, flags: 's_down,master' };
const unanswered = { ...content, 'last-ping-sent': '3000' };
const promoted = { ...down, 'failover-state': 'reconf_slaves', 'config-epoch': '2' };

it.each<[string, View[], boolean]>([
  ['no sentinel says what it thinks', [], false],
  ['all are content', [content, content, content], false],
  ['one misses it', [down, content, content], false],
  ['a quorum misses it', [down, unanswered, content], true],
  ['one misses it and one is not heard', [unanswered, content], true],
  ['one leads a fail-over', [content, content, { ...content, 'failover-state': 'wait_promotion' }], true],
  ['one has promoted its successor', [content, content, promoted], true],
  ['one has promoted it', [down, down, { ...promoted, runid: OTHER }], false],
  ['a quorum watches an earlier primary', [down, down, { ...content, 'config-epoch': '2' }], false],
  ['all miss it, and know no replica', Array(3).fill({ ...down, 'num-slaves': '0' }), false],
])('whether a primary is being replaced if %s', (_, views, expected) => {
  expect(isBeingReplaced(views, server, 2500)).toBe(expected);
});

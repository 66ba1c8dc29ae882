/** It is the first write, so a server that is full or takes no writes leaves the operation to the general code. */
const DRAW_TOKEN = String.raw`
if redis.pcall('HSET', meta, 'token', micros) ~= 0 then break end
hasToken = true
`;

/** Tokens rise within a key, so the free keys of one call share one. */
const TAKE_FREE_KEY = String.raw`
if not hasToken then ${DRAW_TOKEN} end
call('HSET', key, '=' .. id, request .. ' ' .. micros .. ' ' .. nowText .. ' ' .. process .. label)
call('PEXPIRE', key, leaseText)
results[first] = micros
`;

/** Goes on only if `ring`, which starts with the fields `#` and `~`, has one exclusive holder and no dead owner. */
const READ_HEADER = String.raw`
local mode, head, dueText, lastText = match(ring[1] or '', '^1 ([xw]) (%S+) (%d+) (%d+)$')
local now, due = tonumber(nowText), tonumber(dueText or 0)
if ring[2] or now >= due then break end
`;

const JOIN_QUEUE = String.raw`
local owner = sub(id, 1, 20)
local ownerField = '@' .. owner
local ring = redis.pcall('HMGET', key, '#', '~', ownerField, '<-', id)
${READ_HEADER}
if kind == 't' or not ring[3] or ring[5] then break end
local before, count, sum, granted = match(ring[3], '(%d+) (%d+) (%d+) (%d+)')
local lease, tail = tonumber(leaseText), ring[4]
local expiry = math.max(now + lease, tonumber(before))
local expiryText, isLast = string.format('%.0f', expiry), expiry > tonumber(lastText)
if expiry < due then dueText = expiryText end
if isLast then lastText = expiryText end
count = string.format('%d', count + 1)
local written = redis.pcall('HSET', key,
  id, request .. ' 0 ' .. nowText .. ' ' .. process .. label,
  '>' .. tail, id, '<' .. id, tail, '>' .. id, '-', '<-', id,
  ownerField, string.format('%s %s %.0f %s', expiryText, count, sum + tonumber(sub(id, 22), 36), granted),
  '#', '1 ' .. mode .. ' ' .. (head == '-' and id or head) .. ' ' .. dueText .. ' ' .. lastText)
if written ~= 3 then break end
if isLast then call('PEXPIREAT', key, expiryText) end
local ownPrevious = sub(tail, 1, 20) == owner and ' ' .. tail or ''
results[first] = string.format('q%d %s%s', math.min(due - now, lease), count, ownPrevious)
`;

/** Only as the first grant of a call, since an earlier one may have been for the same key. */
const HAND_OVER = String.raw`
local id = sub(operation, 2)
local ownerField, previousField = '@' .. sub(id, 1, 20), '<' .. id
local ring = redis.pcall('HMGET', key, '#', '~', ownerField, previousField)
${READ_HEADER}
if hasToken or ring[4] ~= '-' or head == '-' then break end
local heir = sub(head, 1, 20)
local heirField = '@' .. heir
local waiter = call('HMGET', key, head, '>' .. head, heirField)
local heirMode, who = match(waiter[1], '^([xw])1 0 %d+ (.*)')
if not heirMode then break end
${DRAW_TOKEN}
if type(redis.pcall('PUBLISH', channels .. heir, born .. ' ' .. head .. ' ' .. micros)) == 'table' then break end
local expiry, count, sum = match(ring[3], '(%d+) (%d+) (%d+)')
local ownLease = count == '1' and expiry .. ' 0 0 0'
  or string.format('%s %d %.0f 0', expiry, count - 1, sum - tonumber(sub(id, 22), 36))
call('HDEL', key, id, previousField, '>' .. id)
call('HSET', key,
  head, heirMode .. '1 ' .. micros .. ' ' .. nowText .. ' ' .. who,
  '>-', head, '<' .. head, '-',
  ownerField, ownLease,
  heirField, sub(heirField == ownerField and ownLease or waiter[3], 1, -2) .. '1',
  '#', '1 ' .. heirMode .. ' ' .. waiter[2] .. ' ' .. dueText .. ' ' .. lastText)
results[first] = 1
`;

/**
 * The Lua for the three most common operations: taking a free key, queuing behind an exclusive holder, and handing a
 * lock to an exclusive waiter. It stores exactly what the general code would, and defines no function, as that costs
 * more than its commands. Each `break` leaves this operation and the later ones to the general code. A claim's id is its
 * owner's 20 digits, a dot and a counter; `ring-lua.ts` lists the fields.
 *
 * It does not list the caller's lease or compare servers, so it runs only in the mode `s`, which says that the general
 * code has just done both.
 */
export const SHORTCUTS_LUA = String.raw`
local born, longest, leaseText, process, channels = match(ARGV[1], '^s (%d+) (%d+) (%d+) [^[]*([^\n]*)\n(.*)')
local stored = born and call('HMGET', meta, 'born', 'longest', 'quiet', 'token')
if born and stored[1] == born and stored[2] == longest and not stored[3] then
  local time = call('TIME')
  local micros = time[1] .. (#time[2] == 6 and time[2] or sub('00000' .. time[2], -6))
  local nowText, hasToken = sub(micros, 1, -4), false
  local isClockAhead = stored[4] and tonumber(stored[4]) < tonumber(micros)
  while isClockAhead and ARGV[first] do
    local key, operation = KEYS[first], ARGV[first]
    local id, request, kind, label = match(operation, '^e(%S+) (%S+) (.)(.*)')
    if id and call('EXISTS', key) == 0 then ${TAKE_FREE_KEY}
    elseif id then ${JOIN_QUEUE}
    elseif sub(operation, 1, 1) == 'd' then ${HAND_OVER}
    else break end
    first = first + 1
  end
  if not ARGV[first] then return first == 3 and results[2] or results end
end
`;

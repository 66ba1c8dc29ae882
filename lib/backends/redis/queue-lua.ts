import { RING_LUA } from './ring-lua.js';

/**
 * The Lua for the operations on a queue. It is the body of a function that `script.ts` calls only when a key is contended,
 * so that a free lock does not pay for making these closures.
 */
export const QUEUE_LUA = String.raw`
${RING_LUA}
-- Looks for that many claims from both ends, since old holders are at the front and late enqueues at the back.
local function search(count, isWanted)
  local found, front, back = {}, RING, RING
  while #found < count do
    front = following(front)
    if front == back then break end
    if isWanted(front) then found[#found + 1] = front end
    back = get('<' .. back)
    if front == back then break end
    if isWanted(back) then found[#found + 1] = back end
  end
  return found
end

local function describeUpTo(stop, limit)
  local descriptions, id = {}, following(RING)
  while id ~= stop and #descriptions < limit do
    descriptions[#descriptions + 1] = get(id)
    id = following(id)
  end
  return descriptions
end

-- In how many milliseconds the queue may move by itself.
local function nextLook()
  local ms = math.min(quiet > 0 and quiet or math.huge, due, now + lease) - now
  -- One waiter that comes back for the next step of a sweep is enough.
  if get('~') and not hasSwept then ms = math.max(ms, 5 * SWEEP_PAUSE_MS) end
  return format('%d', waitsOnlyForQuiet() and -ms or ms)
end

local function renew(owner)
  -- A sweep reads every owner's lease. It is worth that only if the waiters would otherwise come back before their time.
  if due - now < lease / 4 and not (hasSwept or get('~')) then sweep() end
  if leaseOf(owner).count > 0 then extend(owner, now + lease) end
  admit()
end

local operations = {}

function operations.e(id, request, tryOnly, label)
  admit()
  if get(id) then
    extend(ownerOf(id), now + lease)
  elseif tryOnly == 't' and not ((head == RING or waitsOnlyForQuiet()) and hasRoomFor(request)) then
    return 'b'
  else
    append(id, request .. ' 0 ' .. nowText .. ' ' .. process .. label, now + lease)
    admit(id)
  end
  local token, count = tokenOf(id), leaseOf(ownerOf(id)).count
  if token ~= '0' then return format('%s %d', token, count) end
  local previous = get('<' .. id)
  return format('q%s %d', nextLook(), count) .. (ownerOf(previous) == ownerOf(id) and ' ' .. previous or '')
end

function operations.d(id)
  local found = get(id)
  if found then remove(id) end
  admit()
  -- No process trusts a push from the life 0, so this has the first waiter ask how things stand.
  if found and waitsOnlyForQuiet() then news[#news + 1] = { channels .. ownerOf(head), '0 ' .. head .. ' 0' } end
  return found and 1 or 0
end

function operations.r(id)
  renew(ownerOf(id))
  local own = leaseOf(ownerOf(id))
  return format('%s %d %.0f %d', nextLook(), own.count, own.sum, own.granted)
end

function operations.a(owner, counters)
  renew(owner)
  local ids, isKnown, reply = {}, {}, { nextLook() }
  local count = leaseOf(owner).count
  for counter in string.gmatch(counters, '%.%w+') do ids[#ids + 1] = owner .. counter end
  fetch(ids)
  for _, id in ipairs(ids) do
    if get(id) then isKnown[id], reply[#reply + 1] = true, id .. ' ' .. tokenOf(id) end
  end
  local leftovers = search(count - (#reply - 1), function(id) return ownerOf(id) == owner and not isKnown[id] end)
  for _, id in ipairs(leftovers) do reply[#reply + 1] = id .. ' ' .. tokenOf(id) end
  return reply
end

function operations.h(_, limit)
  admit()
  return describeUpTo(head, tonumber(limit) or math.huge)
end

function operations.i()
  admit()
  fetchAll()
  return describeUpTo(RING, math.huge)
end

function operations.t()
  storedLast = 0
  admit()
  return 1
end

function operations.x()
  local evicted = describeUpTo(head, math.huge)
  while following(RING) ~= head do
    tell(following(RING), 'x')
    remove(following(RING))
  end
  admit()
  return evicted
end

return function(name, code, id, ...)
  -- Before the key is read, or one that holds other data by now would stay in the index and end each sweep early.
  if code == 't' then call('ZREM', index, name) end
  open(name, id)
  local result = operations[code](id, ...)
  commit()
  return result
end
`;

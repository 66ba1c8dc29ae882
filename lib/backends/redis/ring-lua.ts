/**
 * The Lua that reads, changes and writes the hash of a queue of any length.
 *
 * The hash's fields (docs/redis.md has the format in full):
 *   `#`          holder count, holders' mode, first waiter, when to look for dead owners next, latest expiry
 *   `@`          the owners' ids, run together
 *   `@<owner>`   its expiry, and a digest of its claims: their count, the sum of their counters, how many are granted
 *   `~`          where the removal of dead owners' claims goes on, while it is unfinished
 *   `<id>`       a claim's description
 *   `><id>`, `<<id>`   the next and the previous claim in a ring through `-`; holders come first
 */
export const RING_LUA = String.raw`
local RING, OWNER_LENGTH, MOST_ARGUMENTS = '-', 20, 1000
local SWEEP_STEPS, SWEEP_PAUSE_MS = 4000, 50
local key, cache, changed, leases, news, held, heldMode, head, due, last, storedLast, hasSwept

local function get(field)
  if cache[field] == nil then cache[field] = call('HGET', key, field) end
  return cache[field]
end

local function fetch(fields)
  for first = 1, #fields, MOST_ARGUMENTS do
    local values = call('HMGET', key, unpack(fields, first, math.min(#fields, first + MOST_ARGUMENTS - 1)))
    for i, value in ipairs(values) do
      local field = fields[first + i - 1]
      if cache[field] == nil then cache[field] = value end
    end
  end
end

local function fetchAll()
  local all = call('HGETALL', key)
  for i = 1, #all, 2 do
    if cache[all[i]] == nil then cache[all[i]] = all[i + 1] end
  end
  return all
end

local function put(field, value)
  cache[field], changed[field] = value, true
end

local function following(id) return get('>' .. id) or RING end
local function ownerOf(id) return sub(id, 1, OWNER_LENGTH) end
local function tokenOf(id) return match(get(id), '^%S+ (%d+)') end

-- An owner's field is parsed once, and written by commit if it has changed.
local function leaseOf(owner)
  if not leases[owner] then
    local expiry, count, sum, granted = match(get('@' .. owner) or '0 0 0 0', '(%d+) (%d+) (%d+) (%d+)')
    leases[owner] = { expiry = expiry + 0, count = count + 0, sum = sum + 0, granted = granted + 0, isChanged = false }
  end
  return leases[owner]
end

local function extend(owner, expiry)
  local own = leaseOf(owner)
  if own.expiry == 0 then put('@', (get('@') or '') .. owner) end
  if expiry > own.expiry then own.expiry, own.isChanged = expiry, true end
  due, last = math.min(due, own.expiry), math.max(last, own.expiry)
end

local function tally(id, claims, grants)
  local own = leaseOf(ownerOf(id))
  if claims ~= 0 then own.sum = own.sum + claims * tonumber(sub(id, OWNER_LENGTH + 2), 36) end
  own.count, own.granted, own.isChanged = own.count + claims, own.granted + grants, true
end

local function append(id, description, expiry)
  local tail = get('<' .. RING) or RING
  put(id, description)
  put('>' .. tail, id)
  put('<' .. id, tail)
  put('>' .. id, RING)
  put('<' .. RING, id)
  if head == RING then head = id end
  extend(ownerOf(id), expiry)
  tally(id, 1, 0)
end

local function remove(id)
  local before, after, holding = get('<' .. id), get('>' .. id), tokenOf(id) ~= '0'
  put('>' .. before, after)
  put('<' .. after, before)
  put(id, false)
  put('<' .. id, false)
  put('>' .. id, false)
  if head == id then head = after end
  if holding then held = held - 1 end
  tally(id, -1, holding and -1 or 0)
end

local function markHeadHolding()
  held, heldMode = held + 1, sub(get(head), 1, 1)
  tally(head, 0, 1)
  head = following(head)
end

local function tell(id, what)
  news[#news + 1] = { channels .. ownerOf(id), born .. ' ' .. id .. ' ' .. what }
end

-- The same rule as store/admission.ts.
local function hasRoomFor(request)
  if held == 0 then return true end
  local wanted = sub(request, 1, 1)
  if wanted == 's' then return held < tonumber(sub(request, 2)) end
  return wanted == 'r' and heldMode == 'r'
end

local function waitsOnlyForQuiet()
  return quiet > 0 and head ~= RING and hasRoomFor(match(get(head), '^%S+'))
end

-- The caller of the script reads the grant of its own new claim in the reply.
local function admit(callersClaim)
  while head ~= RING and quiet == 0 do
    local request, who = match(get(head), '^(%S+) 0 %d+ (.*)$')
    if not hasRoomFor(request) then return end
    local granted = nextToken()
    put(head, request .. ' ' .. granted .. ' ' .. nowText .. ' ' .. who)
    if head ~= callersClaim then tell(head, granted) end
    markHeadHolding()
  end
end

-- Removes the claims of dead owners. A long queue takes several steps, with pauses in which the server serves others.
local function sweep()
  local owners, fields, kept, isDead, deadClaims = get('@') or '', {}, {}, {}, 0
  for at = 1, #owners, OWNER_LENGTH do fields[#fields + 1] = '@' .. sub(owners, at, at + OWNER_LENGTH - 1) end
  fetch(fields)
  due, hasSwept = math.huge, true
  for _, field in ipairs(fields) do
    local own = leaseOf(sub(field, 2))
    if own.expiry <= now then
      isDead[sub(field, 2)], deadClaims = true, deadClaims + own.count
    elseif own.count > 0 then
      due = math.min(due, own.expiry)
    end
  end
  local id, steps = get('~') and get(get('~')) and get('~') or RING, 0
  while deadClaims > 0 and steps < SWEEP_STEPS do
    local after = following(id)
    if isDead[ownerOf(id)] then
      remove(id)
      deadClaims = deadClaims - 1
    end
    id, steps = after, steps + 1
  end
  if deadClaims > 0 then due = now + SWEEP_PAUSE_MS end
  if deadClaims > 0 or get('~') then put('~', deadClaims > 0 and id) end
  for _, field in ipairs(fields) do
    local owner = sub(field, 2)
    if leaseOf(owner).count > 0 then
      kept[#kept + 1] = owner
    else
      leases[owner] = nil
      put(field, false)
    end
  end
  if #kept < #fields then put('@', table.concat(kept)) end
end

local function open(name, id)
  key, cache, changed, leases, news, hasSwept = name, {}, {}, {}, {}, false
  fetch({ '#', '~', '@' .. ownerOf(id), '<' .. RING, '>' .. RING, id, '<' .. id, '>' .. id })
  -- A queue without a Redis expiry can outlive all of its owners.
  if cache['#'] and tonumber(match(cache['#'], ' (%d+)$')) <= now then
    call('DEL', key)
    cache = {}
  end
  if cache['#'] then
    held, heldMode, head, due, last = match(cache['#'], '(%d+) (%S) (%S+) (%d+) (%d+)')
    held, due, last = tonumber(held), tonumber(due), tonumber(last)
    storedLast = last
  else
    held, heldMode, head, due, last, storedLast = 0, '-', RING, math.huge, 0, 0
    local sole = fetchAll()
    if sole[1] then
      if #sole > 2 or not match(sole[1], '^=%x+%.%w+$') then error({ err = 'WRONGTYPE' }) end
      put(sole[1], false)
      append(sub(sole[1], 2), sole[2], now + call('PTTL', key) + 1)
      markHeadHolding()
    end
  end
  if now >= due then sweep() end
end

local function inPieces(command, arguments)
  for first = 1, #arguments, MOST_ARGUMENTS do
    call(command, key, unpack(arguments, first, math.min(#arguments, first + MOST_ARGUMENTS - 1)))
  end
end

-- Nothing is written before this, so an operation that fails changes nothing.
local function commit()
  for _, message in ipairs(news) do call('PUBLISH', message[1], message[2]) end
  if following(RING) == RING then
    if index then redis.pcall('ZREM', index, key) end
    return call('DEL', key)
  end
  for owner, own in pairs(leases) do
    if own.isChanged then put('@' .. owner, format('%.0f %d %.0f %d', own.expiry, own.count, own.sum, own.granted)) end
  end
  local header = format('%d %s %s %.0f %.0f', held, heldMode, head, due, last)
  if header ~= cache['#'] then put('#', header) end
  local sets, deletes = {}, {}
  for field in pairs(changed) do
    if cache[field] then
      sets[#sets + 1] = field
      sets[#sets + 1] = cache[field]
    else
      deletes[#deletes + 1] = field
    end
  end
  inPieces('HSET', sets)
  inPieces('HDEL', deletes)
  if last == storedLast then return end
  local expiry = format('%.0f', last)
  -- A user who may not run these two gets a Redis expiry all the same.
  local indexed = not keysExpire and type(redis.pcall('ZADD', index, expiry, key)) == 'number'
  if not (indexed and type(redis.pcall('PERSIST', key)) == 'number') then call('PEXPIREAT', key, expiry) end
end
`;

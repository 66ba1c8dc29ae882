/** For how many leases after a call that listed its lease a process may take shortcuts, which do not list it. */
export const SHORTCUT_LEASES = 0.25;

/**
 * The Lua that keeps `longest` in the meta hash: the longest lease that may be in force, which is how long to stay quiet
 * after the server may have lost claims. Each process lists its own lease there, so that a long one stops counting when
 * the last process that has it closes.
 */
export const LEASES_LUA = String.raw`
local isClosing, neededUntil = mode == 'c', now + lease * ${1 + SHORTCUT_LEASES}
if isClosing then
  call('HDEL', meta, ownLease)
elseif neededUntil > tonumber(stored[7] or 0) then
  call('HSET', meta, ownLease, format('%.0f', now + 2 * lease))
end

if isClosing and leaseText == stored[5]
  or not isClosing and (lease > tonumber(longest) or neededUntil > tonumber(stored[6] or 0)) then
  local fields, owners, most, horizon = call('HGETALL', meta), {}, 0, 0
  for i = 1, #fields, 2 do
    local owner, text = match(fields[i], '^@(%x+):(%d+)$')
    if owner and tonumber(fields[i + 1]) <= now then
      call('HDEL', meta, fields[i])
    elseif owner then
      local ms, countsUntil = tonumber(text), tonumber(fields[i + 1])
      if fields[i] ~= ownLease then owners[#owners + 1] = owner end
      if ms > most or ms == most and countsUntil > horizon then most, horizon, longest = ms, countsUntil, text end
    end
  end
  if most == 0 then
    call('HDEL', meta, 'longest', 'horizon')
  else
    call('HSET', meta, 'longest', longest, 'horizon', format('%.0f', math.max(horizon, now + 2 * math.min(lease, most))))
  end
  -- The others remember it for the case that the server forgets.
  if born and longest ~= stored[5] then
    for _, owner in ipairs(owners) do redis.pcall('PUBLISH', channels .. owner, born .. ' longest') end
  end
end
if isClosing then return results end
`;

import { createHash } from 'node:crypto';
import { QUEUE_LUA } from './queue-lua.js';

/**
 * Runs the operations of one tick. KEYS are the meta hash and then one queue per operation. ARGV are `Shard`'s header,
 * the process's description, the start of the channel names, and then the operations as `protocol.ts` writes them.
 * The reply is what is new about the server, and then one result per operation.
 */
const SOURCE = String.raw`
local call, format, match, sub = redis.call, string.format, string.match, string.sub
local meta, process, channels = KEYS[1], ARGV[2], ARGV[3]
if not meta then return 0 end
local knownBorn, knownLongest, leaseText, server = match(ARGV[1], '(%d+) (%d+) (%d+) (%S+)')
local lease = tonumber(leaseText)

-- Redis lets a script that has begun to write go on when memory is full, so a full server still renews and frees.
call('HDEL', meta, '-')

local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)
local nowText = format('%.0f', now)

local stored = call('HMGET', meta, 'token', 'born', 'server', 'quiet', 'longest', 'horizon')
local token, born, quiet = tonumber(stored[1] or 0), stored[2], tonumber(stored[4] or 0)
local longest, lastToken = stored[5] or leaseText, nil

-- The longest lease that may be in force, which is how long to stay quiet after the server may have lost some.
if lease > tonumber(longest) or now + lease > tonumber(stored[6] or 0) then
  longest = leaseText
  call('HSET', meta, 'longest', longest, 'horizon', format('%.0f', now + 2 * lease))
end

local function stayQuietUntil(ms)
  if ms <= now or ms <= quiet then return end
  quiet = ms
  call('HSET', meta, 'quiet', format('%.0f', ms))
end

-- '?' is a client that cannot tell which server this is, and '!' one that also suspects a fail-over.
local named = #server > 1
local promoted = server == '!' or (named and stored[3] and stored[3] ~= server)
if promoted or not born then
  born = format('%.0f', micros)
  call('HSET', meta, 'born', born)
end
if named and stored[3] ~= server then call('HSET', meta, 'server', server) end
if promoted then stayQuietUntil(now + math.max(tonumber(stored[5] or 0), lease)) end
if knownBorn ~= '0' and knownBorn ~= born then
  stayQuietUntil(math.floor(born / 1000) + math.max(tonumber(knownLongest), lease))
end
if quiet > 0 and now >= quiet then
  quiet = 0
  call('HDEL', meta, 'quiet')
end

-- The clock keeps tokens rising if the data is lost, and the counter does if the clock goes back.
local function nextToken()
  token = math.max(token + 1, micros)
  lastToken = format('%.0f', token)
  return lastToken
end

local queue
local function loadQueue()
${QUEUE_LUA}
end

-- A claim that has its key to itself is one field, and the key's expiry is its lease.
local function run(key, operation)
  local code, id, request, tryOnly, label = match(operation, '^(.)(%S+) ?(%S*) ?(.?)(.*)$')
  if code == 'e' then
    if quiet == 0 and call('EXISTS', key) == 0 then
      call('HSET', key, '=' .. id, request .. ' ' .. nextToken() .. ' ' .. nowText .. ' ' .. process .. label)
      call('PEXPIRE', key, leaseText)
      return lastToken
    end
  elseif code == 'd' then
    if call('HDEL', key, '=' .. id) == 1 then return 1 end
  elseif code == 'r' and request == 'sole' and call('HEXISTS', key, '=' .. id) == 1 then
    return call('PEXPIRE', key, leaseText)
  end
  queue = queue or loadQueue()
  return queue(key, code, id, request, tryOnly, label)
end

local results = { (born ~= knownBorn or longest ~= knownLongest) and born .. ' ' .. longest or 0 }
for i = 2, #KEYS do
  -- One key that holds somebody else's data must not stop the renewal of the others.
  local ok, result = pcall(run, KEYS[i], ARGV[i + 2])
  if not ok then
    result = '!' .. tostring(type(result) == 'table' and result.err or result)
    -- A key cannot be made again while its slot moves. That is no fault of the key, so the whole call is to be repeated.
    if match(result, 'non local key') then results.err = 'TRYAGAIN the slot is moving' end
  end
  results[i] = result
end
if lastToken then call('HSET', meta, 'token', lastToken) end
return results
`;

/** The script, and the name under which a server that has run it remembers it. */
export const SCRIPT = { source: SOURCE, sha: createHash('sha1').update(SOURCE).digest('hex') };

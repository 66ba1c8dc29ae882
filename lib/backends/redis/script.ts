import { createHash } from 'node:crypto';
import { LEASES_LUA } from './leases-lua.js';
import { QUEUE_LUA } from './queue-lua.js';
import { RECORDS_LUA } from './records-lua.js';
import { SHORTCUTS_LUA } from './shortcuts-lua.js';

/**
 * Runs the operations of one tick. KEYS are the meta hash, one key per operation, and the expiry index if it is in use.
 * ARGV are `ShardHistory`'s header and then the operations as `protocol.ts` writes them. The reply is what is new about
 * the server (0 for nothing, -1 if it did not look), and then one result per operation. If it did not look and there is
 * one operation, the reply is just its result.
 */
const SOURCE = String.raw`
local KEYS, ARGV, call, sub = KEYS, ARGV, redis.call, string.sub
local meta, results, first = KEYS[1], { -1 }, 2
if not ARGV[1] then return 0 end

-- Freeing a lock that nobody waits for needs neither the time nor the meta hash.
while ARGV[first] and sub(ARGV[first], 1, 1) == 'd' and redis.pcall('HDEL', KEYS[first], '=' .. sub(ARGV[first], 2)) == 1 do
  results[first], first = 1, first + 1
end
if first > 2 and not ARGV[first] then return first == 3 and 1 or results end

local match = string.match
do ${SHORTCUTS_LUA} end

local format = string.format
local mode, knownBorn, knownLongest, leaseText, server, ownLease, process, channels =
  match(ARGV[1], '^(.) (%d+) (%d+) (%d+) (%S+) (%S+) ([^\n]*)\n(.*)')
local lease, index = tonumber(leaseText), KEYS[#ARGV + 1]

-- Where a full server would evict them, queues get no Redis expiry.
local keysExpire = mode == 'e' or mode == 's'

-- Redis lets a script that has begun to write go on when memory is full, so a full server still renews and frees.
call('HDEL', meta, '-')

-- A user who may not publish could take a lock, and never hand it on. That must fail at boot, and fail a ping.
local CANNOT_PUBLISH = 'NOPERM this Redis user may not publish. Allow +publish, and the channels that start with the prefix'
if knownBorn == '0' and type(redis.pcall('PUBLISH', channels, '')) == 'table' then return { err = CANNOT_PUBLISH } end

-- Numbers become text by joining digits where they can, as formatting a double costs more than a command.
local time = call('TIME')
local microsText = time[1] .. sub('00000' .. time[2], -6)
local nowText = sub(microsText, 1, -4)
local micros, now = tonumber(microsText), tonumber(nowText)

local stored = call('HMGET', meta, 'token', 'born', 'server', 'quiet', 'longest', 'horizon', ownLease)
local token, born, quiet = tonumber(stored[1] or 0), stored[2], tonumber(stored[4] or 0)
local longest, lastToken = stored[5] or leaseText, nil

${LEASES_LUA}
local function stayQuietUntil(ms)
  if ms <= now or ms <= quiet then return end
  quiet = ms
  call('HSET', meta, 'quiet', format('%.0f', ms))
end

-- '?' is a client that cannot tell which server this is, and '!' one that also suspects a fail-over.
local named = #server > 1
-- The second half of a name turns to zeros when the server frees its replication backlog, which loses nothing.
local renamed = named and stored[3] ~= server and server ~= sub(stored[3] or '', 1, 17) .. '0000000000000000'
local promoted = server == '!' or (renamed and stored[3])
if promoted or not born then
  born = microsText
  call('HSET', meta, 'born', born)
end
if renamed then call('HSET', meta, 'server', server) end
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
  lastToken = token == micros and microsText or format('%.0f', token)
  return lastToken
end

local queue, records, soleClaim
local function loadQueue()
${QUEUE_LUA}
end
local function loadRecords()
${RECORDS_LUA}
end

-- A claim that has its key to itself is one field, and the key's expiry is its lease.
local function run(key, operation)
  local code, id, request, tryOnly, label = match(operation, '^(.)([^ ]+) ?([^ ]*) ?(.?)(.*)')
  if code == 'e' then
    if quiet == 0 and keysExpire and call('EXISTS', key) == 0 then
      -- Tokens rise within a key, so grants of different free keys can share one.
      soleClaim = soleClaim or ' ' .. nextToken() .. ' ' .. nowText .. ' ' .. process
      call('HSET', key, '=' .. id, request .. soleClaim .. label)
      call('PEXPIRE', key, leaseText)
      return lastToken
    end
  elseif code == 'd' then
    if call('HDEL', key, '=' .. id) == 1 then return 1 end
  elseif code == 'r' and request == 'sole' and keysExpire and call('HEXISTS', key, '=' .. id) == 1 then
    return call('PEXPIRE', key, leaseText)
  elseif code == 'p' then
    if quiet > 0 then return quiet - now end
    if type(redis.pcall('PUBLISH', channels, '')) == 'table' then return '!' .. CANNOT_PUBLISH end
    run(key, 'e' .. id .. ' x1 t')
    run(key, 'd' .. id)
    return 0
  elseif match(code, '%u') then
    records, soleClaim = records or loadRecords(), nil
    return records(key, code, id, request, tryOnly, label)
  end
  -- What follows may take tokens, or evict a holder that has the shared one.
  queue, soleClaim = queue or loadQueue(), nil
  return queue(key, code, id, request, tryOnly, label)
end

results[1] = (born ~= knownBorn or longest ~= knownLongest) and born .. ' ' .. longest or 0
for i = first, #ARGV do
  -- One key that holds somebody else's data must not stop the renewal of the others.
  local ok, result = pcall(run, KEYS[i], ARGV[i])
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

/** A script, and the name under which a server that has run it remembers it. */
export interface Script {
  readonly source: string;
  readonly sha: string;
}

const sha1 = (text: string): string => createHash('sha1').update(text).digest('hex');

/**
 * A server has one script cache, and a missing script is the sign of a restart where INFO is forbidden. So each name
 * space has a script of its own, or a neighbour that reconnects first would use up the sign.
 */
export function scriptFor(database: number, prefix: string): Script {
  const source = `${SOURCE}-- ${sha1(`${database} ${prefix}`)}`;
  return { source, sha: sha1(source) };
}

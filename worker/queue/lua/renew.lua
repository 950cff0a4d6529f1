-- Renew this node's lease, and hand back the jobs of nodes whose lease has ended.
-- ARGV: node, lease ms, its report, its trial or '', 1 to look for ended leases, and then the
-- queue and the key of each of its lists.
-- Returns 1 if Redis had no report of it, how many jobs were handed back, the tags that it holds,
-- and each list's length.

local node, trial, returned, lengths = ARGV[1], ARGV[4], 0, {}
extend(node, ARGV[2])
redis.call('SETNX', OWN .. 'format', 1)
local is_new = redis.call('HSET', NODES, node, ARGV[3])
if trial == '' then redis.call('DEL', TRIAL .. node) else redis.call('SET', TRIAL .. node, trial) end
for i = 6, #ARGV, 2 do
  redis.call('SADD', OWN .. 'queues', ARGV[i])
  local length = redis.pcall('LLEN', ARGV[i + 1])
  lengths[#lengths + 1] = failed(length) and 0 or length
end

local ended = ARGV[5] == '1' and redis.call('ZRANGEBYSCORE', LEASES, 0, whole(now()))
for _, dead in ipairs(ended or {}) do
  local uptime, suspect = string.match(redis.call('GET', TRIAL .. dead) or '', '^(%d+) (.*)$')
  local counted = {}
  retire(dead, function(tag, message)
    local hash = redis.sha1hex(message)
    local history = redis.call('HGET', HISTORY, hash) or '0 0 0'
    local deaths, strikes, life = string.match(history, '^(%d+) (%d+) (%d+)$')
    deaths, strikes = tonumber(deaths) + (counted[hash] and 0 or 1), tonumber(strikes)
    if tag == suspect then strikes, life = strikes + 1, uptime end
    redis.call('HSET', HISTORY, hash, string.format('%d %d %s', deaths, strikes, life))
    counted[hash], returned = true, returned + 1
  end)
end
if returned > 0 then redis.call('EXPIRE', HISTORY, 7 * 86400) end -- for purged queues
return {is_new, returned, redis.call('HKEYS', HELD .. node), lengths}

-- Move some scheduled messages that are due to the back of their lists. ARGV: node, the time in ms.
-- Returns when the next one is due, if there is one.

local time, count, bytes = ARGV[2], 500, 4 * 1048576

-- Returns false if the list refuses them.
local function promote(list)
  local entries = redis.call('ZRANGEBYSCORE', SCHEDULE_OF .. list, '-inf', time, 'LIMIT', 0, count)
  for _, entry in ipairs(entries) do
    local message = redis.call('HGET', SCHEDULED, entry)
    if message and failed(redis.pcall('LPUSH', list, message)) then return false end
    local sortable, id = string.match(entry, '^(%S+) (.*)$')
    if redis.call('HGET', SCHEDULED_IDS, id) == sortable .. ' ' .. list then
      redis.call('HDEL', SCHEDULED_IDS, id)
    end
    redis.call('ZREM', SCHEDULE_OF .. list, entry)
    redis.call('HDEL', SCHEDULED, entry)
    count, bytes = count - 1, bytes - #(message or '')
    if bytes <= 0 then break end
  end
  return true
end

for _, list in ipairs(redis.call('ZRANGEBYSCORE', SCHEDULE, '-inf', time, 'LIMIT', 0, 100)) do
  local next_due = whole(tonumber(time) + 2000)
  if promote(list) then next_due = redis.call('ZRANGE', SCHEDULE_OF .. list, 0, 0, 'WITHSCORES')[2] end
  if next_due then redis.call('ZADD', SCHEDULE, next_due, list) else redis.call('ZREM', SCHEDULE, list) end
  if count <= 0 or bytes <= 0 then break end
end
return redis.call('ZRANGE', SCHEDULE, 0, 0, 'WITHSCORES')[2]

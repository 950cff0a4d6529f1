-- Store results, send what follows them, and end leases. ARGV: node, the results' time to live, then
-- for each job its tag, id, result and dead letter's JSON, any of which may be empty, and a number of
-- messages to send, with a list and the bytes for each.
-- Returns the position and the error of each job that Redis refused, which stays leased.

local node, held, ttl = ARGV[1], HELD .. ARGV[1], ARGV[2]
local troubled = redis.call('EXISTS', HISTORY) == 1

-- A scheduled job must not outlive its revocation, so it is made due.
local function wake(id)
  local sortable, list = string.match(redis.call('HGET', SCHEDULED_IDS, id) or '', '^(%S+) (.*)$')
  if list then
    redis.call('ZADD', SCHEDULE_OF .. list, 'XX', 0, sortable .. ' ' .. id)
    redis.call('ZADD', SCHEDULE, 0, list)
  end
end

local function settle(i, sends)
  local tag, id, result, why = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]
  local key = RESULT .. id
  if result ~= '' and status(redis.call('MGET', key)[1]) ~= 'SUCCESS' then
    redis.call('SET', key, result, 'EX', ttl)
    redis.pcall('PUBLISH', key, result) -- an ACL without channels must not stop the ack
    if tag == '' and status(result) == 'REVOKED' then wake(id) end
  elseif result ~= '' and sends > 0 then
    -- The messages carry another answer than the stored one. The next delivery sends that.
    return hand_back(node, {tag})
  end
  for at = i + 5, i + 4 + 2 * sends, 2 do push('LPUSH', ARGV[at], ARGV[at + 1]) end
  if tag == '' then return end
  local message = (troubled or why ~= '') and redis.call('HGET', held, tag)
  if message and troubled then redis.call('HDEL', HISTORY, redis.sha1hex(message)) end
  if message and why ~= '' then
    local letter = string.sub(redis.sha1hex(held .. tag), 1, 16)
    redis.call('HSET', DEAD, letter, message)
    redis.call('HSET', DEAD_WHY, letter, why)
  end
  if redis.call('HGET', RUNNING, id) == node .. ' ' .. tag then redis.call('HDEL', RUNNING, id) end
  redis.call('HDEL', held, tag)
end

local refused, i, position = {}, 3, 0
while i <= #ARGV do
  local sends = tonumber(ARGV[i + 4])
  local ok, why = pcall(settle, i, sends)
  if not ok then refused[#refused + 1] = {position, failed(why) and why.err or tostring(why)} end
  i, position = i + 5 + 2 * sends, position + 1
end
return refused

-- Store results, send what follows them, and end leases. ARGV: node, the results' time to live, as
-- JSON each job's tag, id, dead letter's note, and lists with a message to send to each, and then
-- each job's result. Any but the id may be empty.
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

local function settle(job, result)
  local tag, id, why, sends = job[1], job[2], job[3], job[4]
  local key = RESULT .. id
  if result ~= '' and status(redis.call('MGET', key)[1]) ~= 'SUCCESS' then
    redis.call('SET', key, result, 'EX', ttl)
    redis.pcall('PUBLISH', key, result) -- an ACL without channels must not stop the ack
    if tag == '' and status(result) == 'REVOKED' then wake(id) end
  elseif result ~= '' and #sends > 0 then
    -- The messages carry another answer than the stored one. The next delivery sends that.
    return hand_back(node, {tag})
  end
  for _, send in ipairs(sends) do push('LPUSH', send[1], send[2]) end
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

local refused = {}
for i, job in ipairs(cjson.decode(ARGV[3])) do
  local ok, why = pcall(settle, job, ARGV[3 + i])
  if not ok then refused[#refused + 1] = {i - 1, failed(why) and why.err or tostring(why)} end
end
return refused

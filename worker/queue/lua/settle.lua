-- Store results and end leases. ARGV: node, the results' time to live, then for each job its
-- tag, id, result and dead letter's JSON. Any of the four may be empty.

local held, ttl = HELD .. ARGV[1], ARGV[2]
local troubled = redis.call('EXISTS', HISTORY) == 1

for i = 3, #ARGV, 4 do
  local tag, id, result, why = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]
  local key = RESULT .. id
  if result ~= '' and status(redis.call('MGET', key)[1]) ~= 'SUCCESS' then
    redis.call('SET', key, result, 'EX', ttl)
    redis.pcall('PUBLISH', key, result) -- an ACL without channels must not stop the ack
  end
  if tag ~= '' then
    local message = (troubled or why ~= '') and redis.call('HGET', held, tag)
    if message and troubled then redis.call('HDEL', HISTORY, redis.sha1hex(message)) end
    if message and why ~= '' then
      local letter = string.sub(redis.sha1hex(held .. tag), 1, 16)
      redis.call('HSET', DEAD, letter, message)
      redis.call('HSET', DEAD_WHY, letter, why)
    end
    redis.call('HDEL', held, tag)
    redis.call('HDEL', RUNNING, id)
  end
end

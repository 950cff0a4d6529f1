-- Store results, send what follows them, and end leases. ARGV: node, the results' time to live, as
-- JSON each job's tag, id, dead letter's note, lists with a message to send to each, and part of a
-- chord, and then each job's result. Any but the id may be empty.
-- Returns the position of each job that stays leased, with Redis's error or FOR_CELERY.

local node, held, ttl = ARGV[1], HELD .. ARGV[1], ARGV[2]
local troubled = redis.call('EXISTS', HISTORY) == 1

-- A chord's keys are Celery's: its results (.j), the parts that gave them (.d), its size (.s), what
-- was added to that (.t), and the right to send its body (.c). Parts that only have to be counted
-- are counted here. The one that completes the chord is Celery's, and so is anything unusual.
local function is_only_counted(part)
  local key, member, _, _, ordered = (unpack or table.unpack)(part)
  local found = call_results('MGET', key .. '.c', key .. '.s', key .. '.t')
  if found[1] or call_results('SISMEMBER', key .. '.d', member) == 1 then return false end
  local count = call_results(ordered and 'ZCARD' or 'LLEN', key .. '.j')
  return not found[2] or count + 1 < tonumber(found[2]) + tonumber(found[3] or 0)
end

local prolonged = {}

local function count(part)
  local key, member, score, value, ordered, seconds = (unpack or table.unpack)(part)
  if ordered then
    call_results('ZADD', key .. '.j', score, value)
  else
    call_results('RPUSH', key .. '.j', value)
  end
  call_results('SADD', key .. '.d', member)
  if not prolonged[key] then
    prolonged[key] = true
    for _, suffix in ipairs({'', '.j', '.d', '.s', '.t'}) do
      call_results('EXPIRE', key .. suffix, seconds)
    end
  end
end

local function settle(job, result)
  local tag, id, why, sends, part = job[1], job[2], job[3], job[4], job[5][1] and job[5]
  local stands = result ~= '' and status(id) == 'SUCCESS'
  if stands and (part or #sends > 0) then
    -- What follows carries another answer than the stored one. The next delivery sends that.
    return hand_back(node, {tag})
  end
  if part and select(2, pcall(is_only_counted, part)) ~= true then return 'FOR_CELERY' end
  if result ~= '' and not stands then
    store(id, result, ttl)
    if tag == '' and status(id) == 'REVOKED' then wake(id) end
  end
  if part and not pcall(count, part) then return 'FOR_CELERY' end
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
  if why or not ok then refused[#refused + 1] = {i - 1, failed(why) and why.err or tostring(why)} end
end
return refused

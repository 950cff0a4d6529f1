-- Decide which claimed jobs start now. ARGV: node, when a waiting copy is looked at again, and as
-- JSON each job's tag, its id, and when it is due or ''.
-- Returns a position and a verdict for each that does not start: SUCCESS or REVOKED if that is
-- stored under its id, or SCHEDULED if it is not due, or another copy of it is being computed.

local node, held, verdicts = ARGV[1], HELD .. ARGV[1], {}

local function is_busy(id, mine)
  if redis.call('HSETNX', RUNNING, id, mine) == 1 then return false end
  local theirs = redis.call('HGET', RUNNING, id)
  local holder, tag = string.match(theirs, '^(%S+) (.*)$')
  if theirs ~= mine and redis.call('HEXISTS', HELD .. holder, tag) == 1 then return true end
  redis.call('HSET', RUNNING, id, mine)
  return false
end

local function judge(tag, id, due)
  local stored = redis.call('MGET', RESULT .. id)[1]
  local ended = status(stored)
  -- A revocation is of the id. An expiry is of one message, and says nothing of its copies.
  if ended == 'SUCCESS' or (ended == 'REVOKED' and not string.find(stored, '"expired"', 1, true)) then
    return ended
  end
  if due == '' and not is_busy(id, node .. ' ' .. tag) then return nil end
  local message = redis.call('HGET', held, tag)
  if message then
    schedule(list_of(tag), id, message, due == '' and ARGV[2] or due, node .. string.match(tag, '^%S+'))
    redis.call('HDEL', held, tag)
  end
  return 'SCHEDULED'
end

for i, job in ipairs(cjson.decode(ARGV[3])) do
  local verdict = judge(job[1], job[2], job[3])
  if verdict then verdicts[#verdicts + 1] = {i - 1, verdict} end
end
return verdicts

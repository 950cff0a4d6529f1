-- Decide which claimed jobs start now. ARGV: node, when a waiting copy is looked at again, the
-- results' time to live, and as JSON each job's tag, its id, when it is due or '', and the state to
-- store if it starts or ''.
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

local function judge(tag, id, due, started)
  local state, stored = status(id)
  if state == 'SUCCESS' or is_revocation(state, stored) then return state end
  if due == '' and not is_busy(id, node .. ' ' .. tag) then
    if started ~= '' then store(id, started, ARGV[3]) end
    return nil
  end
  local message = redis.call('HGET', held, tag)
  if message then
    schedule(list_of(tag), id, message, due == '' and ARGV[2] or due, node .. string.match(tag, '^%S+'))
    redis.call('HDEL', held, tag)
  end
  return 'SCHEDULED'
end

for i, job in ipairs(cjson.decode(ARGV[4])) do
  local verdict = judge(job[1], job[2], job[3], job[4])
  if verdict then verdicts[#verdicts + 1] = {i - 1, verdict} end
end
return verdicts

-- Decide which claimed jobs to compute. ARGV: node, then a job id and a tag for each.
-- Returns a position and a verdict for each that is not to be computed now: SUCCESS or REVOKED if
-- that is stored under its id, BUSY if another copy is being computed.

local node, refused = ARGV[1], {}

local function is_busy(id, mine)
  if redis.call('HSETNX', RUNNING, id, mine) == 1 then return false end
  local theirs = redis.call('HGET', RUNNING, id)
  local holder, tag = string.match(theirs, '^(%S+) (.*)$')
  if theirs ~= mine and redis.call('HEXISTS', HELD .. holder, tag) == 1 then return true end
  redis.call('HSET', RUNNING, id, mine)
  return false
end

for i = 2, #ARGV, 2 do
  local verdict = status(redis.call('MGET', RESULT .. ARGV[i])[1])
  if verdict ~= 'SUCCESS' and verdict ~= 'REVOKED' then
    verdict = is_busy(ARGV[i], node .. ' ' .. ARGV[i + 1]) and 'BUSY'
  end
  if verdict then refused[#refused + 1] = {math.floor(i / 2) - 1, verdict} end
end
return refused

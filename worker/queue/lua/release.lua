-- Hand jobs back, with no mark against them. ARGV: node, then a tag and a job id or '' for each.
-- With none, the node leaves.

local node, tags = ARGV[1], {}
for i = 2, #ARGV, 2 do
  local tag, id = ARGV[i], ARGV[i + 1]
  if redis.call('HGET', RUNNING, id) == node .. ' ' .. tag then redis.call('HDEL', RUNNING, id) end
  tags[#tags + 1] = tag
end
if #tags == 0 then retire(node) else hand_back(node, tags) end

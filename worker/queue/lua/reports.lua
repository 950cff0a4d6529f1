-- ARGV: node, a number of ms.
-- Returns the other nodes' reports, and the last reports of those that left within that time.

local present, nodes = {}, redis.call('HGETALL', NODES)
for i = 1, #nodes, 2 do
  if nodes[i] ~= ARGV[1] then present[#present + 1] = nodes[i + 1] end
end
return {present, redis.call('ZRANGEBYSCORE', DEPARTED, whole(now() - tonumber(ARGV[2])), '+inf')}

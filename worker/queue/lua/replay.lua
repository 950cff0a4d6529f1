-- Queue a dead letter again, and forget its FAILURE. ARGV: letter, list, job id or ''.

local message = redis.call('HGET', DEAD, ARGV[1])
if not message then return 0 end
redis.call('LPUSH', ARGV[2], message)
if status(ARGV[3]) == 'FAILURE' then call_results('DEL', RESULT .. ARGV[3]) end
redis.call('HDEL', DEAD, ARGV[1])
redis.call('HDEL', DEAD_WHY, ARGV[1])
return 1

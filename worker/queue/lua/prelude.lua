-- Stands before every script. The key layout, format 1:
--
--   bucketline:format          string  1
--   bucketline:leases          zset    node -> when its lease ends, in ms of Redis's clock
--   bucketline:nodes           hash    node -> its report, as JSON
--   bucketline:queues          set     every queue that a node has listened on
--   bucketline:held:<node>     hash    tag -> message; a tag is "<sortable number> <list>"
--   bucketline:trial:<node>    string  "<node's uptime in s> <tag>" while a suspect runs alone
--   bucketline:running         hash    job id -> "<node> <tag>" of the copy being computed
--   bucketline:history         hash    SHA-1 of a message -> "<deaths> <strikes> <uptime in s>"
--   bucketline:dead            hash    letter -> message
--   bucketline:dead:why        hash    letter -> its list, job id and error, as JSON
--   celery-task-meta-<job id>  string  Celery's result

local LEASES, NODES, RUNNING = 'bucketline:leases', 'bucketline:nodes', 'bucketline:running'
local HELD, TRIAL, HISTORY = 'bucketline:held:', 'bucketline:trial:', 'bucketline:history'
local DEAD, DEAD_WHY, RESULT = 'bucketline:dead', 'bucketline:dead:why', 'celery-task-meta-'

-- A full Redis refuses a script's first write, unless it frees memory, and none after that.
-- Nodes must go on working then, or a queue that filled Redis would never drain.
redis.call('DEL', 'bucketline:unused')

local function now()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
end

local function extend(node, lease)
  redis.call('ZADD', LEASES, string.format('%.0f', now() + tonumber(lease)), node)
end

-- Put held messages back at the front of their lists, the oldest foremost.
local function hand_back(node, tags, each)
  table.sort(tags)
  for i = #tags, 1, -1 do
    local message = redis.call('HGET', HELD .. node, tags[i])
    if message then
      if each then each(tags[i], message) end
      redis.call('RPUSH', string.match(tags[i], '^%S+ (.*)$'), message)
      redis.call('HDEL', HELD .. node, tags[i])
    end
  end
end

local function retire(node, each)
  hand_back(node, redis.call('HKEYS', HELD .. node), each)
  redis.call('ZREM', LEASES, node)
  redis.call('HDEL', NODES, node)
  redis.call('DEL', TRIAL .. node)
end

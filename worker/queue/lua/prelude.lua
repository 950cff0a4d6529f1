-- Stands before every script, after `bucketline/scripts.py`'s shared part. The key layout, format 1,
-- with any prefixes left out:
--
--   bucketline:format             string  1
--   bucketline:leases             zset    node -> when its lease ends, in ms of Redis's clock
--   bucketline:nodes              hash    node -> its report, as JSON
--   bucketline:departed           zset    a node's last report -> when it left, in ms
--   bucketline:queues             set     every queue that a node has listened on
--   bucketline:held:<node>        hash    tag -> message; a tag is "<sortable number> <list>"
--   bucketline:trial:<node>       string  "<node's uptime in s> <tag>" while a suspect runs alone
--   bucketline:running            hash    job id -> "<node> <tag>" of the copy being computed
--   bucketline:history            hash    SHA-1 of a message -> "<deaths> <strikes> <uptime in s>"
--   bucketline:cursors:<list>     hash    name -> "<messages passed> <the last of them>"
--   bucketline:schedule           zset    list -> when its next scheduled job is due, in ms
--   bucketline:schedule:of:<list> zset    entry -> when it is due; an entry is "<sortable> <job id>"
--   bucketline:schedule:messages  hash    entry -> message
--   bucketline:schedule:ids       hash    job id -> "<its entry's sortable part> <list>"
--   bucketline:dead               hash    letter -> message
--   bucketline:dead:why           hash    letter -> its list, job id and error, as JSON
--   celery-task-meta-<job id>     string  Celery's result

local LEASES, NODES, DEPARTED = OWN .. 'leases', OWN .. 'nodes', OWN .. 'departed'
local HELD, TRIAL, HISTORY = OWN .. 'held:', OWN .. 'trial:', OWN .. 'history'
local RUNNING, CURSORS = OWN .. 'running', OWN .. 'cursors:'
local SCHEDULE, SCHEDULE_OF = OWN .. 'schedule', OWN .. 'schedule:of:'
local SCHEDULED, SCHEDULED_IDS = OWN .. 'schedule:messages', OWN .. 'schedule:ids'
local DEAD, DEAD_WHY = OWN .. 'dead', OWN .. 'dead:why'

-- A revocation is of the id. An expiry is of one message, and says nothing of its copies.
local function is_revocation(state, stored)
  return state == 'REVOKED' and string.match(stored, '"exc_message": ?%["(%a*)') ~= 'expired'
end

local function now()
  local time = redis.call('TIME')
  return tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
end

local function whole(number)
  return string.format('%.0f', number)
end

local function extend(node, lease)
  redis.call('ZADD', LEASES, whole(now() + tonumber(lease)), node)
end

local function list_of(tag)
  return string.match(tag, '^%S+ (.*)$')
end

-- The task that a message's header names, or nil where only reading the message can tell.
local function task_of(message)
  local _, at = string.find(message, '"task"', 1, true)
  if not at or string.find(message, '"task"', at, true) then return nil end
  return string.match(message, '^%s*:%s*"([^"\\]*)"', at + 1)
end

-- Keep a message until `due`, when it joins its list. `unique` has no spaces, and orders ties.
local function schedule(list, id, message, due, unique)
  local sortable = whole(now()) .. '.' .. unique
  local entry = sortable .. ' ' .. id
  redis.call('HSET', SCHEDULED, entry, message)
  redis.call('ZADD', SCHEDULE_OF .. list, due, entry)
  redis.call('HSET', SCHEDULED_IDS, id, sortable .. ' ' .. list)
  local next_due = redis.call('ZSCORE', SCHEDULE, list)
  if not next_due or tonumber(due) < tonumber(next_due) then
    redis.call('ZADD', SCHEDULE, due, list)
  end
end

-- A list that refuses a message, as a key of another type does, gets it from the schedule later.
local function push(command, list, message)
  if failed(redis.pcall(command, list, message)) then
    schedule(list, '', message, 0, redis.sha1hex(message))
  end
end

-- Put held messages back at the front of their lists, the oldest foremost.
local function hand_back(node, tags, each)
  table.sort(tags)
  for i = #tags, 1, -1 do
    local message, list = redis.call('HGET', HELD .. node, tags[i]), list_of(tags[i])
    if message then
      if each then each(tags[i], message) end
      push('RPUSH', list, message)
      redis.call('HDEL', HELD .. node, tags[i])
      redis.call('DEL', CURSORS .. list) -- they have not seen it
    end
  end
end

local function retire(node, each)
  hand_back(node, redis.call('HKEYS', HELD .. node), each)
  local report = redis.call('HGET', NODES, node)
  if report then
    redis.call('ZADD', DEPARTED, whole(now()), report)
    redis.call('ZREMRANGEBYRANK', DEPARTED, 0, -501)
    redis.call('EXPIRE', DEPARTED, 86400)
  end
  redis.call('ZREM', LEASES, node)
  redis.call('HDEL', NODES, node)
  redis.call('DEL', TRIAL .. node)
end

"""The client's Lua, and what it shares with the nodes'. Each script follows `Layout.lua`."""

SHARED = """
local function failed(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

-- An error from `redis.pcall` as a script's reply. Redis 6 puts words before its code, and clients
-- would then not know it for a replica's.
local function as_reply(failure)
  return {err = string.match(failure.err, '^@user_script: ?%d+: %-(.*)') or failure.err}
end

-- `redis.call` in the results' database. The script is back in the broker's even if it fails.
local call_results = not RESULT_DB and redis.call or function(...)
  redis.call('SELECT', RESULT_DB)
  local reply = redis.pcall(...)
  redis.call('SELECT', DB)
  if failed(reply) then error(reply) end
  return reply
end

-- The state stored under a job's id, if any, and all that is stored.
local function status(id)
  local stored = call_results('MGET', RESULT .. id)[1]
  if not stored then return nil end
  local first = string.match(stored, '^{"status": ?"(%u+)"')
  if first then return first, stored end
  local ok, decoded = pcall(cjson.decode, stored)
  return ok and type(decoded) == 'table' and decoded.status or nil, stored
end

local function store(id, state, ttl)
  call_results('SET', RESULT .. id, state, 'EX', ttl)
  redis.pcall('PUBLISH', RESULT .. id, state) -- an ACL without channels must not stop the rest
end

-- A scheduled job must not outlive its revocation, so it is made due.
local function wake(id)
  local entry = redis.call('HGET', OWN .. 'schedule:ids', id)
  local sortable, list = string.match(entry or '', '^(%S+) (.*)$')
  if list then
    redis.call('ZADD', OWN .. 'schedule:of:' .. list, 'XX', 0, sortable .. ' ' .. id)
    redis.call('ZADD', OWN .. 'schedule', 0, list)
  end
end
"""

# KEYS: a list. ARGV: an id and a message for each job. One with a stored SUCCESS is not queued
# again. Any other end is forgotten, and retried.
PUSH_UNLESS_DONE = """
for i = 1, #ARGV, 2 do
  local state = status(ARGV[i])
  if state ~= 'SUCCESS' then
    local pushed = redis.pcall('LPUSH', KEYS[1], ARGV[i + 1])
    if failed(pushed) then return as_reply(pushed) end
    if state ~= 'STARTED' then call_results('DEL', RESULT .. ARGV[i]) end
  end
end
"""

# Stands before a script's work, to fail on a replica with the error that clients know. Redis also
# refuses only a script's first write when it is full, and never this one.
FIRST_WRITE = """
local first_write = redis.pcall('DEL', OWN .. 'unused')
if failed(first_write) then return as_reply(first_write) end
"""

# ARGV: a job's id, its REVOKED state, and how long that is kept. Returns 1 if it is now revoked.
CANCEL = f"""{FIRST_WRITE}
local state = status(ARGV[1])
if state == 'SUCCESS' or state == 'FAILURE' then return 0 end
store(ARGV[1], ARGV[2], ARGV[3])
wake(ARGV[1])
return 1
"""

# ARGV: job ids. A revocation stays, or a job that is still queued would run after all.
FORGET = f"""{FIRST_WRITE}
for _, id in ipairs(ARGV) do
  if status(id) ~= 'REVOKED' then call_results('DEL', RESULT .. id) end
end
"""

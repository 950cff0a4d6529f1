-- Walk a list (KEYS[1]) from a cursor towards its newest message, and lease what the rules ask for.
--
-- ARGV: node, lease ms, claim number, most bytes, the size limit of one message, the cursor's name,
-- then pairs of a key and its rule. The keys are "task <name>", "other" for all other tasks,
-- "unnamed", and any that a message's fingerprint points to. A rule is one of:
--
--   leave     the message stays in its place, and the cursor passes it
--   <number>  take this many such messages, and stop at the next
--   show      follow the rule that its fingerprint points to; if there is none, send the node a
--             copy to read, and from there on only look for more to show
--
-- Returns the list's length, 1 if the walk came to its end, the bytes of the list's cursors, the tag,
-- bytes, size and history of each message taken, and the fingerprint, bytes and size of each shown.

local list, node, number, name = KEYS[1], ARGV[1], ARGV[3], ARGV[6]
local most_bytes, limit, cursors = tonumber(ARGV[4]), tonumber(ARGV[5]), CURSORS .. KEYS[1]
local ENDS, TOMBSTONE = 65536, 'bucketline:taken'
-- These keep one call to about 20 ms at most. Finding an index costs a step for each message between
-- it and the nearer end of the list.
local MOST_TAKEN, MOST_SHOWN, MOST_READ, MOST_READ_BYTES = 512, 256, 1024, 8 * 1048576
local MOST_STEPS = 800000

local length = redis.call('LLEN', list)
if length == 0 then
  redis.call('DEL', cursors)
  return {0, 1, 0, {}, {}}
end

local rules = {}
for i = 7, #ARGV, 2 do rules[ARGV[i]] = tonumber(ARGV[i + 1]) or ARGV[i + 1] end

-- Others push to the list and pop from it, so a cursor is the last message passed, and not an index.
local marks, counts, mark_bytes = {}, {}, 0
local stored = redis.call('HGETALL', cursors)
for i = 1, #stored, 2 do
  local space = string.find(stored[i + 1], ' ', 1, true)
  counts[stored[i]] = tonumber(string.sub(stored[i + 1], 1, space - 1))
  marks[stored[i]] = string.sub(stored[i + 1], space + 1)
  mark_bytes = mark_bytes + #stored[i + 1]
end

local function find_cursor(mark, count)
  if redis.call('LINDEX', list, -count) == mark then return count end
  local from_front = count < length / 2
  local index = redis.call(
    'LPOS', list, mark, 'RANK', from_front and -1 or 1, 'MAXLEN', math.min(count, MOST_STEPS))
  -- If it moved back, something that it has not seen was put in front of it.
  return index and length - index <= count and length - index or 0
end

local passed = marks[name] and find_cursor(marks[name], counts[name]) or 0
local mark = passed > 0 and marks[name] or nil

local function save_cursor(which)
  if not mark then
    redis.call('HDEL', cursors, which)
  else
    redis.call('HSET', cursors, which, whole(passed) .. ' ' .. mark)
    -- In time everything is looked at again, in case the cursor was wrong about something.
    if redis.call('TTL', cursors) < 0 then
      redis.call('EXPIRE', cursors, whole(10 + length / 200))
    end
  end
  marks[which] = mark
end

local function ends_of(message)
  if #message <= 2 * ENDS then return message end
  return string.sub(message, 1, ENDS) .. string.sub(message, -ENDS)
end

local function to_send(message) -- the ends of an oversized message are enough to find its id
  return #message > limit and ends_of(message) or message
end

local troubled = redis.call('EXISTS', HISTORY) == 1
local taken, shown, serial, foremost, tombstones = {}, {}, 0, 0, 0
local offset, read, read_bytes, sent_bytes, steps = passed, 0, 0, 0, 0

local function spend_steps()
  steps = steps + math.min(offset, length - offset)
end

local function take(message)
  local tag
  repeat -- a claim whose reply was lost may have been sent again
    serial = serial + 1
    tag = string.format('%s.%05d %s', number, serial, list)
  until redis.call('HSETNX', HELD .. node, tag, message) == 1
  if passed == 0 then
    foremost = foremost + 1
  else
    redis.call('LSET', list, -offset - 1, TOMBSTONE)
    tombstones = tombstones + 1
    spend_steps()
  end
  for other, its_mark in pairs(marks) do
    if its_mark == message and other ~= name then save_cursor(other) end
  end
  local n = #taken
  taken[n + 1], taken[n + 2], taken[n + 3] = tag, to_send(message), #message
  taken[n + 4] = troubled and redis.call('HGET', HISTORY, redis.sha1hex(message)) or ''
  sent_bytes = sent_bytes + #message
end

-- Returns whether the walk goes on.
local function visit(message)
  local task = task_of(message)
  local key = task and (rules['task ' .. task] and 'task ' .. task or 'other') or 'unnamed'
  if rules[key] == 'show' then
    local fingerprint = redis.sha1hex(ends_of(message))
    key = #shown == 0 and rules['#' .. fingerprint]
    if not key then
      local n = #shown
      shown[n + 1], shown[n + 2], shown[n + 3] = fingerprint, to_send(message), #message
      sent_bytes = sent_bytes + #message
    end
  end
  if #shown == 0 then
    if rules[key] == 0 then return false end
    if rules[key] == 'leave' then
      passed, mark = passed + 1, message
    else
      rules[key] = rules[key] - 1
      take(message)
    end
  end
  offset, read, read_bytes = offset + 1, read + 1, read_bytes + #message
  return #taken < 4 * MOST_TAKEN and #shown < 3 * MOST_SHOWN and sent_bytes < most_bytes
    and read < MOST_READ and read_bytes < MOST_READ_BYTES and steps < MOST_STEPS
end

local going = true
while going and offset < length do
  local chunk = math.min(read + 1, read_bytes > 16384 * read and 2 or 32)
  local messages = redis.call('LRANGE', list, -offset - chunk, -offset - 1)
  spend_steps()
  for i = #messages, 1, -1 do
    going = visit(messages[i])
    if not going then break end
  end
end

if tombstones > 0 then
  redis.call('LREM', list, offset < length / 2 and -tombstones or tombstones, TOMBSTONE)
end
if foremost > 0 then redis.call('LTRIM', list, 0, -foremost - 1) end
if #taken > 0 then extend(node, ARGV[2]) end
if mark ~= marks[name] then save_cursor(name) end
return {length - #taken / 4, offset == length and #shown == 0 and 1 or 0, mark_bytes, taken, shown}

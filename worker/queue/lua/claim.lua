-- Move messages from a queue's lists (KEYS) into this node's lease.
-- ARGV: node, lease ms, claim number, most messages, most bytes, the size limit of one message.
-- With more ARGV, sift: one mark for each list, then the task names to look for.
-- Returns the new marks, and for each message its tag, bytes, size and history.

local node, number = ARGV[1], ARGV[3]
local count, bytes, limit = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local ENDS, SIFT_MESSAGES, SIFT_BYTES = 65536, 2000, 32 * 1048576
local troubled = redis.call('EXISTS', HISTORY) == 1
local claimed, marks, serial = {}, {}, 0

local function take(list, message)
  local tag
  repeat -- a claim whose reply was lost may have been sent again
    serial = serial + 1
    tag = string.format('%s.%05d %s', number, serial, list)
  until redis.call('HSETNX', HELD .. node, tag, message) == 1
  local size, n = #message, #claimed
  local history = troubled and redis.call('HGET', HISTORY, redis.sha1hex(message)) or ''
  if size > limit and size > 2 * ENDS then -- its ends are enough to find its id
    message = string.sub(message, 1, ENDS) .. string.sub(message, -ENDS)
  end
  claimed[n + 1], claimed[n + 2], claimed[n + 3], claimed[n + 4] = tag, message, size, history
  count, bytes = count - 1, bytes - size
end

local function pop(list)
  while count > 0 and bytes > 0 do
    local message = redis.call('RPOP', list)
    if not message then return end
    take(list, message)
  end
end

local function is_wanted(message)
  for i = 7 + #KEYS, #ARGV do
    if string.find(message, ARGV[i], 1, true) then return true end
  end
end

-- Look through what has arrived since `mark` for the wanted tasks. Returns the next mark.
local function sift(list, mark)
  local mark_size, mark_hash = string.match(mark, '^(%d+) (%x+)$')
  local found, newest, index, read, ended = {}, mark, 0, 0, false
  while not ended and index < SIFT_MESSAGES and read < SIFT_BYTES do
    local messages = redis.call('LRANGE', list, index, index + math.min(index, 15))
    ended = #messages == 0
    for _, message in ipairs(messages) do
      if #message == tonumber(mark_size) and redis.sha1hex(message) == mark_hash then
        ended = true
        break
      end
      if index == 0 then newest = #message .. ' ' .. redis.sha1hex(message) end
      if is_wanted(message) then found[#found + 1] = {index, message} end
      index, read = index + 1, read + #message
    end
  end
  local taken = 0
  while taken < #found and count > 0 and bytes > 0 do
    local oldest = found[#found - taken]
    take(list, oldest[2])
    redis.call('LSET', list, oldest[1], 'bucketline:taken')
    taken = taken + 1
  end
  if taken > 0 then redis.call('LREM', list, taken, 'bucketline:taken') end
  return #found == 0 and newest or mark
end

extend(node, ARGV[2])
for i, list in ipairs(KEYS) do
  if #ARGV > 6 then marks[i] = sift(list, ARGV[6 + i]) else pop(list) end
end
return {marks, claimed}

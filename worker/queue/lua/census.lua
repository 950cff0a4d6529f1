-- Name the tasks of some messages of a list (KEYS[1]). ARGV: how many to skip, from the front.
-- Returns a name for each, which is '' where the header shows none.

local skip, names, bytes = tonumber(ARGV[1]), {}, 0
while #names < 1000 and bytes < 8 * 1048576 do
  local chunk = bytes >= 16384 * #names and 2 or 64
  local messages = redis.call('LRANGE', KEYS[1], -skip - #names - chunk, -skip - #names - 1)
  if #messages == 0 then break end
  for _, message in ipairs(messages) do
    names[#names + 1], bytes = string.sub(task_of(message) or '', 1, 200), bytes + #message
  end
end
return names

-- ARGV: node, then job ids. Returns those under which a revocation is stored.

local found = {}
for i = 2, #ARGV do
  if is_revocation(status(ARGV[i])) then found[#found + 1] = ARGV[i] end
end
return found

-- Hand jobs back, with no mark against them. ARGV: node, then tags; with none, the node leaves.

local tags = {}
for i = 2, #ARGV do tags[i - 1] = ARGV[i] end
if #tags == 0 then retire(ARGV[1]) else hand_back(ARGV[1], tags) end

-- Closes the call log KEYS[2], so that no later call of its connection runs, and returns its first
-- three fields, which are 0 for a connection with no logged call. The log then lasts ARGV[1]
-- milliseconds. KEYS[1] only routes this call through a proxy. decide/layout.lua has the log's
-- layout.

local log = redis.call('MGET', KEYS[2])[1] or struct.pack('<dddd', 0, 0, 0, 0)
redis.call('SET', KEYS[2], log:sub(1, 32) .. 'closed', 'PX', ARGV[1])
local last_number, mask, last_denial_number = struct.unpack('<ddd', log)
return { last_number, mask, last_denial_number }

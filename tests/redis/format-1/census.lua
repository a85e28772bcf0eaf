-- Says that node ARGV[1] is alive, and counts the nodes that have said so in the last ARGV[2] milliseconds.
-- It writes, and uses every command that a decision does, so it also shows whether decisions would work.

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- This is the first write, which is the only one that a server out of memory refuses.
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
redis.call('MGET', KEYS[1])
redis.call('SET', KEYS[1], '', 'NX')
local answer = redis.pcall('SETRANGE', KEYS[1], 0, '')
if not answer.err:find('WRONGTYPE') then return answer end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[2])
return redis.call('ZCARD', KEYS[1])

-- Registers nodes in lists, and counts the nodes of each. A node is counted until a second after
-- its score, which is in milliseconds of Unix time.
--
-- KEYS     the lists
-- ARGV[1]  how far after the present the scores are
-- ARGV[2]  how long the lists last
-- ARGV[3]  the index of the first of KEYS to register in. The nodes leave those before it
-- ARGV[4…] the nodes
--
-- Returns twice each list's count, plus 1 if any registration is new. For one list, that is not in
-- an array.

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local reply, added_count = {}, 0
-- These are the first writes, and a server that is out of memory refuses only a first one.
for index = tonumber(ARGV[3]), #KEYS do
  for node = 4, #ARGV do
    added_count = added_count + redis.call('ZADD', KEYS[index], now + ARGV[1], ARGV[node])
  end
end
for index, key in ipairs(KEYS) do
  for node = 4, index < tonumber(ARGV[3]) and #ARGV or 0 do
    redis.call('ZADD', key, 'XX', 0, ARGV[node])
  end
  redis.call('PEXPIRE', key, ARGV[2])
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now - 1000)
  reply[index] = 2 * redis.call('ZCARD', key) + math.min(added_count, 1)
end
return #KEYS == 1 and reply[1] or reply

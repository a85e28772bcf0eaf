-- With a value in ARGV[1], writes it to every key, with the commands that a decision uses. With
-- none, deletes every key. Returns the number of keys written or deleted.

local count = 0
redis.call('MGET', unpack(KEYS))
for _, key in ipairs(KEYS) do
  if ARGV[1] then
    redis.call('SET', key, ARGV[1], 'PX', '5000')
    redis.call('SETRANGE', key, '0', ARGV[1])
    count = count + 1
  else
    count = count + redis.call('PEXPIRE', key, '0')
  end
end
return count

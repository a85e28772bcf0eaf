-- Decides a batch of requests. The files of this directory are concatenated into one script, in the
-- order that ../source.rs gives. This file has the constants, the stored layout and the state that
-- the others share.
--
-- KEYS     a key for each run of requests, in their order. A key appears only once, unless the
--          first request is an EVALUATE. If the run's rule list has a permit set, that set's key
--          follows. The call log is last, if the call has a number
-- ARGV[1]  the CALL, and then the REQUESTs; those for one key are consecutive
-- ARGV[2]  empty, or the time of a test's manual clock
-- ARGV[3…] rule lists, undo tokens and queue entries
--
-- A key's value is a sequence of RECORDs: its ACCESS_STATE, LOCKOUT, PAUSE and WAITERS, one for each
-- counter, and its MARKS. A key with one plan and no rare state has only the counters, in the
-- plan's order.
--
-- Redis rejects a script's first write or none, so after an error nothing has changed. Times are
-- whole microseconds of Unix time, which a double holds exactly.

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local pack, read, format, call, pcall = struct.pack, struct.unpack, string.format, redis.call, pcall

local LEAKY, FIXED, SLIDING = 1, 2, 3
local CHECK, PEEK, WAIT, REFUND, RESET, CHARGE, CANCEL, START = 0, 1, 2, 3, 4, 5, 6, 7
local UNDO, EVALUATE, CLAIM, TAKE, ENTER, RENEW, RELEASE, GET_USAGE, ACQUIRE =
  8, 9, 10, 11, 12, 13, 14, 15, 16
local SYNC, SETTLE_SYNCED, EXTEND_PAUSE = 17, 18, 19
local ADMITTED, DENIED, IMPOSSIBLE, RETRY = 0, 1, 2, 3
local NEVER = math.huge
-- Whether any key has a permit set, and the call's number on its connection, or 0.
local CALL = '<Bd'
-- A connection's call log: the number of its last call that wrote anything, a mask, the number of
-- the last such call that also denied a request, and when the log expires. Bit n of the mask is set
-- if the call n before the last wrote, for n below 52. A longer log has been closed by
-- ../fence.lua. A node that has lost a reply reads the log to learn whether the call ran.
local LOG, LOG_LIFETIME = '<dddd', 72e8
-- The operation, its rule list if it is the first for a key, an amount, and one more argument.
local REQUEST = '<BHdd'
-- The rule, when the key expires, when it was written, the time of the state, and a meter's `used`,
-- `partial` and `extra_bytes`.
local RECORD = '<Bc0dddddHc0'
-- One earlier slice of a sliding window: its tick and its count.
local SLICE = '<dd'
-- A key's queue: its ID; its waiter count, their total cost, and its start time plus the offset of
-- each waiter's scheduled time from that; its start time; the number of its last reservation, and
-- that of the last final one, with the value after that one (the queue's *floor*). These are the
-- `extra_bytes` of a record that has no rule and nothing in use, which any writer may omit.
local WAITERS, NO_RULE = '<ddddddd', '\5\4\0\1\0\0'
-- The queue's ID, the reservation's number, cost and scheduled time, and the value before the
-- reservation. The value after it follows.
local QUEUE_ENTRY = '<ddddI4c0'

-- Each of the next four layouts is the `extra_bytes` of an extension record. Such a record looks
-- like a bucket in use until its time, so a script that does not know it keeps it.
--
-- When the lock-out ends, and lower and upper bounds of the leases' end times. Each lease's ID and
-- end time follow.
local ACCESS_STATE, ACCESS_STATE_RULE = '<ddd', '\255\1\1\0\0'
-- When the lock-out ends, when it began, and the shortfall that cancellations must return to end it
-- early. If the plan had several rate rules, the identifier of the first counter that lacked tokens
-- follows.
local LOCKOUT, LOCKOUT_RULE = '<ddd', '\254\1\1\0\0'
-- When the key's pause ends, and when it was last asked for. A pause is a lock-out under every plan.
local PAUSE, PAUSE_RULE = '<dd', '\254\2\1\0\0'
-- The counters' rare state. See modules/counter_storage.lua.
local MARKS_RULE = '\253\1\1\0\0'

-- Redis's time in microseconds, or a test's. A test's keys expire `extra_ttl_millis` milliseconds
-- late.
local clock, extra_ttl_millis = tonumber(ARGV[2]), 3600000
if not clock then
  local time = call('TIME')
  clock, extra_ttl_millis = time[1] * 1e6 + time[2], 0
end

-- Each zone's offsets from UTC, after the times at which they begin.
local zones

-- The current key. `meters` are the caller's `rate_count` rate rules, with the key's state under
-- them. `now` is the clock, or the key's last write if the clock has stepped back, and `queue_end`
-- is the latest time of any of the meters. `value` is out of date while `is_dirty` is set.
local meters, rate_count, waiters, access_state, lockout, value, key_expires_at, now, queue_end, is_dirty
-- The key's PAUSE as a table, if it has one that has not ended.
local pause
-- The stored counters, unless they are exactly the `meters`. `needs_conversion` is set if storing
-- the meters would convert one of them, and `last_stamp` is the greatest of their void stamps.
local counters, needs_conversion, last_stamp
-- The value and the expiry that Redis has.
local stored_value, stored_expires_at
-- The current key's permit set, if it has one. See modules/permits.lua.
local permit_set
-- Whether this call has changed any key, or must be logged as if it had.
local has_written

-- Every top-level function, and every variable that one uses, costs every script call some time. So
-- what a check does not need is in the files of modules/. `load_module(name)` runs one on its first
-- use, and keeps the result in `modules`.
local modules, load_module = {}, nil

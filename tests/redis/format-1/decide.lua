-- Decides a batch of requests. It is the twin of src/algorithm, and the same tests hold both.
--
-- KEYS     each key once, in the order of the requests
-- ARGV[1]  the REQUESTs; those for one key stand together
-- ARGV[2]  empty, or a test's time
-- ARGV[3…] lists of rules, and the receipts of cancellations
--
-- A key's value is a RECORD for each rule. Redis refuses a script's first write or none, so after an error
-- nothing has changed. Times are whole microseconds of Unix time, which a double holds exactly.

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local pack, read, format, call, pcall = struct.pack, struct.unpack, string.format, redis.call, pcall

local LEAKY, FIXED, SLIDING = 1, 2, 3
local CHECK, PEEK, WAIT, REFUND, RESET, CHARGE = 0, 1, 2, 3, 4, 5
local ADMITTED, DENIED, HOPELESS, AGAIN = 0, 1, 2, 3
local NEVER = math.huge
-- The operation, its list of rules if it is the first for a key, an amount, and one more argument.
local REQUEST = '<BHdd'
-- The rule, when the key expires, when it was written, the time that it is as of, and used, part and past.
local RECORD = '<Bc0dddddHc0'
local SLICE = '<dd'

local clock, slack = tonumber(ARGV[2]), 3600000
if not clock then
  local time = call('TIME')
  clock, slack = time[1] * 1e6 + time[2], 0
end

-- A meter is a rule and one key's state under it. A bucket gains `a` tokens in `b` microseconds, and a
-- window `a` ticks. `used` is the whole tokens in use. For a bucket, `part` is the progress to the next
-- token, out of `b`. For a sliding window it is the count of the current slice, and `past` has the SLICEs
-- before that. A booking takes its meters to its turn, so `time` can be in the future.
local function meter(id)
  local kind, a, b, size, option = cmsgpack.unpack(id)
  return {
    id = id, kind = kind, a = a, b = b, size = size, option = option,
    offset = kind == FIXED and (option - 1440) * 6e7 or 0,
    since = 0, time = 0, used = 0, part = 0, past = '',
  }
end

local function tick(m, time)
  time = time + m.offset
  local rest = time % m.b
  return (time - rest) / m.b * m.a + floor(rest * m.a / m.b)
end

local function advance(m, to)
  local from, used = m.time, m.used
  if to <= from then return end
  m.time = to
  if used == 0 then return end
  if m.kind <= LEAKY then
    local progress = m.part + (to - from) * m.a
    local gained = floor(progress / m.b)
    if gained >= used then
      m.used, m.part = 0, 0
    else
      m.used, m.part = used - gained, max(0, progress - gained * m.b)
    end
    return
  end
  from, to = tick(m, from), tick(m, to)
  if to == from then return end
  if m.kind == FIXED then
    m.used = max(0, used - (to - from) * m.size)
    return
  end
  local past, at = m.part > 0 and m.past .. pack(SLICE, from, m.part) or m.past, 1
  while at < #past do
    local slice, count, after = read(SLICE, past, at)
    if slice + m.option >= to then break end
    used, at = used - count, after
  end
  m.used, m.part, m.past = used, 0, past:sub(at)
end

-- When no more than `level` will be in use, which is less than is now.
local function time_of(m, level)
  local excess, last = m.used - level
  if m.kind <= LEAKY then
    return m.a == 0 and NEVER or m.time + ceil((excess * m.b - m.part) / m.a)
  elseif m.kind == FIXED then
    if m.size == 0 then return NEVER end
    last = tick(m, m.time) + ceil(excess / m.size)
  else
    local slice, count
    if level < m.part then
      slice = tick(m, m.time)
    else
      for at = 1, #m.past, 16 do
        slice, count = read(SLICE, m.past, at)
        excess = excess - count
        if excess <= 0 then break end
      end
    end
    last = slice + m.option + 1
  end
  local rest = last % m.a
  return max(m.time + 1, (last - rest) / m.a * m.b + ceil(rest * m.b / m.a) - m.offset)
end

local function spend(m, amount)
  m.used = m.used + amount
  if m.kind == SLIDING then m.part = m.part + amount end
end

local function refund(m, amount)
  if m.kind ~= SLIDING then
    m.used = max(0, m.used - amount)
    if m.used == 0 then m.part = 0 end
    return
  end
  -- Only the last slice that was used gives back. An empty one in the past keeps that place.
  local slice, count = 0, 0
  if m.past ~= '' then slice, count = read(SLICE, m.past, #m.past - 15) end
  if m.part > 0 then
    spend(m, -min(amount, m.part))
    if m.part == 0 and count > 0 then m.past = m.past .. pack(SLICE, tick(m, m.time), 0) end
  else
    amount = min(amount, count)
    m.used, m.past = m.used - amount, m.past:sub(1, -17) .. pack(SLICE, slice, count - amount)
  end
  if m.used == 0 then m.past = '' end
end

local function period(m)
  return m.kind <= LEAKY and m.b * m.option or m.b * (m.kind == FIXED and 1 or m.option) / m.a
end

-- Carries `old` over to another rule. What is in use is capped to the new size, and debt is kept.
local function adopt(m, old)
  local used = min(old.used, old.size, m.size) + max(0, old.used - old.size)
  if m.kind == LEAKY then
    -- Those who were delayed keep their turns.
    used = max(used, min(old.used, ceil((old.used * old.b - old.part) / old.a * m.a / m.b)))
  end
  m.time, m.used, m.part, m.past = old.time, used, 0, ''
  if m.kind <= LEAKY then
    if used == old.used then m.part = floor(old.part * m.b / old.b) end
  elseif m.kind == SLIDING then
    local is_aligned = m.a == old.a and m.b == old.b and m.option == old.option
    m.part = is_aligned and min(used, old.part) or used
    -- Under a lower limit, the newest slices are the ones that are kept.
    local left = used - m.part
    for at = #old.past - 15, 1, -16 do
      if left == 0 then break end
      local slice, count = read(SLICE, old.past, at)
      m.past, left = pack(SLICE, slice, min(count, left)) .. m.past, max(0, left - count)
    end
  end
end

-- The key in hand. `now` is the clock, or the key's last write if the clock has stepped back, and `line` is
-- the last turn that is booked. `value` is behind the meters while they are `dirty`.
local meters, count, others, value, expires, now, line, dirty, contested
-- What Redis has for it.
local stored, stored_expires

-- If a node with a lower rule has set `own` aside, takes back the record that it has kept since.
local function reunite(own, records)
  for j, later in ipairs(records) do
    if later.kind == own.kind and later.written > own.written then
      table.remove(records, j)
      advance(later, now)
      if later.used > own.size then return later end
      advance(own, now)
      spend(own, max(0, min(later.used, own.size - own.used)))
      break
    end
  end
  return own
end

-- Reads a value that was written under other rules. In a rolling change, nodes with the old rules and the
-- new take turns, and what a lower rule caps must not be forgiven to those with the higher. So records that
-- match no rule here are kept, and so is one that is capped. If that was written since this node's change,
-- it is `contested`, and the capped one is not stored at all.
local function load_changed()
  local records, latest, at = {}, {}, 1
  now, line = clock, clock
  while at <= #value do
    local id, _, written, time, used, part, past
    id, _, written, time, used, part, past, at = read(RECORD, value, at)
    local old = meter(id)
    old.written, old.time, old.used, old.part, old.past = written, time, used, part, past
    records[#records + 1], now = old, max(now, written)
    latest[old.kind] = max(latest[old.kind] or 0, written)
  end
  local found = {}
  for closeness = 3, 1, -1 do
    for i, m in ipairs(meters) do
      for j, old in ipairs(records) do
        local is_match = old.id == m.id
          or closeness < 3 and old.kind == m.kind and old.written == latest[m.kind]
            and (closeness < 2 or period(old) == period(m))
        if is_match and not found[i] then
          found[i] = table.remove(records, j)
          break
        end
      end
    end
  end
  local capped = {}
  for i, m in ipairs(meters) do
    local old = found[i]
    if old and old.id == m.id then old = reunite(old, records) end
    if not old then
      m.time, m.used, m.part, m.past = now, 0, 0, ''
    elseif old.id == m.id then
      m.time, m.used, m.part, m.past = old.time, old.used, old.part, old.past
    else
      local is_settled = old.written <= m.since
      advance(old, is_settled and m.since or now)
      adopt(m, old)
      if m.used < old.used then
        contested, capped[#capped + 1] = contested or not is_settled, old
        old.written = min(old.written, now - 1)
      end
      -- The expiry is still the old rule's.
      dirty = dirty or is_settled
    end
    line = max(line, now, m.time)
  end
  for _, m in ipairs(meters) do advance(m, line) end
  for _, old in ipairs(capped) do records[#records + 1] = old end
  others, expires, dirty = records, 0, dirty and not contested
end

local function load()
  local bytes, at, id, written, time = value, 1, nil, clock, clock
  others, expires, dirty, contested = nil, 0, false, false
  for i = 1, count do
    local m = meters[i]
    if bytes == '' then
      m.time, m.used, m.part, m.past = clock, 0, 0, ''
    else
      id, expires, written, time, m.used, m.part, m.past, at = read(RECORD, bytes, at)
      if id ~= m.id or (at > #bytes) ~= (i == count) then return load_changed() end
      m.time = time
      advance(m, clock)
    end
  end
  -- One list's records are written together, so they have the same times.
  now, line = written > clock and written or clock, time > clock and time or clock
end

local function encode()
  local all, rested = meters, line
  if others then
    all = { unpack(meters) }
    for _, m in ipairs(others) do
      if m.used > 0 and time_of(m, 0) > now then all[#all + 1] = m end
    end
  end
  for i = 1, #all do
    local m = all[i]
    local time = m.used > 0 and time_of(m, 0) or 0
    if time > rested then rested = time end
  end
  -- A write that leaves the expiry alone costs Redis a third as much, so a key in use gets time to spare.
  if rested > expires or expires == NEVER then
    expires = rested + (expires > clock and rested - clock or 0) + 1e6
  end
  for i = 1, #all do
    local m = all[i]
    local id, past = m.id, m.past
    local record = pack(RECORD, #id, id, expires, m.written or now, m.time, m.used, m.part, #past, past)
    value = i > 1 and value .. record or record
  end
  dirty = false
end

local function store(key)
  if dirty then encode() end
  if value == stored then return end
  if expires == stored_expires and #value == #stored then
    call('SETRANGE', key, '0', value)
  elseif expires == NEVER then
    call('SET', key, value)
  else
    local life = (expires - clock) / 1000
    call('SET', key, value, 'PX', format('%d', (life < 0 and 0 or life > 1e15 and 1e15 or life) + 1 + slack))
  end
end

-- Gives the verdict, the rule at fault and the wait, and for a delay that can be cancelled, a receipt.
local function decide(operation, cost, max_wait)
  local turn, go, by = line, line, 1
  for i = 1, count do
    local m = meters[i]
    if m.used + cost > m.size then
      local time = cost > m.size and NEVER or time_of(m, m.size - cost)
      if time > turn then turn, by = time, i end
    end
    if m.kind == LEAKY and m.used > 0 then go = max(go, time_of(m, 0)) end
  end

  local before
  if turn > now or go > now then
    if turn == NEVER then return HOPELESS, by, 0 end
    if turn > go then go = turn end
    if operation == WAIT and go - now > max_wait then return DENIED, by, go - max_wait - clock end
    if turn > now and operation ~= WAIT then return DENIED, by, turn - clock end
    if turn > now and contested then return AGAIN, by, turn - clock end
    if max_wait > 0 and cost > 0 then
      if dirty then encode() end
      before, line = value, turn
      for i = 1, count do advance(meters[i], turn) end
    end
  end
  if operation ~= PEEK and cost > 0 then
    for i = 1, count do spend(meters[i], cost) end
    dirty = true
  end
  if not before then return ADMITTED, by, go - now end
  encode()
  return ADMITTED, by, go - now, pack('<I4c0c0', #before, before, value)
end

local function correct(operation, amount, argument)
  if operation == REFUND then
    for _, m in ipairs(meters) do
      if m.used > 0 and not contested then
        refund(m, amount)
        dirty = true
      end
    end
  elseif operation == RESET then
    value = ''
    load()
  else
    -- A cancellation puts the old value back, if nothing has been written since.
    if dirty then encode() end
    local before, after = read('<I4c0', ARGV[argument])
    if value == ARGV[argument]:sub(after) then
      value = before
      load()
      dirty = dirty or others ~= nil
    end
  end
end

local lists = {}

local function list(index)
  local rules, made, at = ARGV[index], {}, 9
  local since = clock - read('<d', rules)
  while at <= #rules do
    local id
    id, at = read('<Bc0', rules, at)
    made[#made + 1] = meter(id)
    made[#made].since = since
  end
  lists[index] = made
  return made
end

local keys, requests = KEYS, ARGV[1]
local values, key = call('MGET', unpack(keys)), 0
-- A reply is a code, the wait and each rule's balance. The receipts come after all of those.
local numbers, length, receipts = {}, 0, {}
for at = 1, #requests, 19 do
  local operation, rules, amount, argument = read(REQUEST, requests, at)
  if rules > 0 then
    if key > 0 then store(keys[key]) end
    key = key + 1
    meters, stored = lists[rules] or list(rules), values[key] or ''
    count, value = #meters, stored
    if not pcall(load) then
      -- Something else was stored under this name.
      value, stored = '', ''
      load()
    end
    stored_expires = expires
  end

  local verdict, by, wait, receipt
  if operation <= WAIT then
    verdict, by, wait, receipt = decide(operation, amount, argument)
  elseif operation == CHARGE then
    -- The argument is the rule's number, negative if the charge is to leave no debt.
    local m = meters[math.abs(argument)]
    spend(m, argument > 0 and amount or max(0, min(amount, m.size - m.used)))
    dirty = true
  else
    verdict, by, wait = ADMITTED, 1, 0
    correct(operation, amount, argument)
  end

  if verdict then
    local code = verdict + (line > now and 4 or 0) + by * 8
    if receipt then code, receipts[#receipts + 1] = code + #receipt * 256, receipt end
    numbers[length + 1], numbers[length + 2] = code, wait
    length = length + 2
    for i = 1, count do
      local m = meters[i]
      length = length + 1
      numbers[length] = m.size - m.used
    end
  end
end
store(keys[key])
return pack('<I4' .. ('d'):rep(length), length, unpack(numbers)) .. table.concat(receipts)

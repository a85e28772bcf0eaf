-- Decides a batch of requests. It is the twin of src/algorithm, and the same tests hold both.
--
-- KEYS     a key for each run of requests, in their order. It comes only once, unless the first request is a JUDGE
-- ARGV[1]  the REQUESTs; those for one key stand together
-- ARGV[2]  empty, or a test's time
-- ARGV[3…] lists of rules, and the receipts of what is given back
--
-- A key's value is a RECORD for each rule that counts tokens, after those for its GATES and its WAITERS if it has any.
-- Redis refuses a script's first write or none, so after an error nothing has changed. Times are whole microseconds of Unix time, which a double holds exactly.

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local pack, read, format, call, pcall = struct.pack, struct.unpack, string.format, redis.call, pcall

local LEAKY, FIXED, SLIDING = 1, 2, 3
local CHECK, PEEK, WAIT, REFUND, RESET, CHARGE, CANCEL, GO = 0, 1, 2, 3, 4, 5, 6, 7
-- 8 undoes an admission.
local JUDGE, CLAIM, TAKE, ENTER, RENEW = 9, 10, 11, 12, 13
-- 14 ends a lease.
local LOOK = 15
local ADMITTED, DENIED, HOPELESS, AGAIN = 0, 1, 2, 3
local NEVER = math.huge
-- The operation, its list of rules if it is the first for a key, an amount, and one more argument.
local REQUEST = '<BHdd'
-- The rule, when the key expires, when it was written, the time that it is as of, and used, part and past.
local RECORD = '<Bc0dddddHc0'
local SLICE = '<dd'
-- The line's name; its waiters, their costs, and its start plus how far each one's turn is after that; its start; the
-- number of its last booking, and that of the last that stands, with the value after it. They are the past of a
-- record that has no rule and nothing in use, which any writer may leave out.
local WAITERS, NO_RULE = '<ddddddd', '\5\4\0\1\0\0'
-- The line's name, the booking's number, cost and turn, and the value before it. The value after it follows.
local RECEIPT = '<ddddI4c0'
-- When the lock-out ends, and times that no lease ends before and after. Each lease's number and end follow. They are the
-- past of records that look like a bucket in use, which a writer that does not know them keeps.
local GATES, GATES_RULE = '<ddd', '\255\1\1\0\0'
-- For each algorithm, the most records of higher rules that a key keeps.
local MAX_ASIDE = 4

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
  local kind, a, b, size, option, zone, months = cmsgpack.unpack(id)
  return {
    id = id, kind = kind, a = a, b = b, size = size, option = option, zone = zone, months = months,
    offset = kind == FIXED and (option - 1440) * 6e7 or 0,
    since = 0, time = 0, used = 0, part = 0, past = '',
  }
end

-- Each zone's offsets from UTC, after the times at which they begin.
local zones

-- For a window by a calendar: its number at a `time`, or else when that `window` starts.
local function calendar(m, time, window)
  local days, months = m.b / 864e8, m.months
  local lead = months == 0 and days % 7 == 0 and 3 or 0
  local offsets = zones and zones[m.zone] or pack('<dd', 0, m.offset - lead * 864e8)
  local function start(number)
    local day = number * days - lead
    if months > 0 then
      -- Counted from a March, a year ends with its leap day.
      local month = number * months + 1970 * 12 - 2
      local year = floor(month / 12)
      day = year * 365 + floor(year / 4) - floor(year / 100) + floor(year / 400) + floor((month % 12 * 153 + 2) / 5) - 719468
    end
    local offset
    for at = 1, #offsets, 16 do
      local from, later = read('<dd', offsets, at)
      -- A midnight that is skipped, or comes twice, goes by the earlier offset.
      if offset and day * 864e8 < from + max(offset, later) then break end
      offset = later
    end
    return day * 864e8 - offset
  end
  if window then return start(window) end
  window = floor(time / (months > 0 and months * 2629746e6 or m.b))
  while start(window) > time do window = window - 1 end
  while start(window + 1) <= time do window = window + 1 end
  return window
end

local function tick(m, time)
  if m.zone then return calendar(m, time) end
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
    if m.zone then return calendar(m, nil, last) end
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

-- What is in use, less a bucket's progress to its next token.
local function exactly(m)
  return m.kind <= LEAKY and m.used - m.part / m.b or m.used
end

-- Makes at least `level` be in use, up to `most` or else the size.
local function fill(m, level, most)
  level = min(level, most or m.size)
  if level <= exactly(m) then return end
  spend(m, ceil(level) - m.used)
  if m.kind <= LEAKY then m.part = floor((m.used - level) * m.b) end
end

-- The key in hand. `now` is the clock, or the key's last write if the clock has stepped back, and `line` is
-- the last turn that is booked. `value` is behind the meters while they are `dirty`.
-- What is spent counts under the `followers` too, which are some of the `others`.
local meters, count, others, followers, waiters, gates, value, expires, now, line, dirty, contested
-- What Redis has for it.
local stored, stored_expires

-- Reads a value that was written under other rules. In a rolling change, nodes with the old rules and the
-- new take turns, and what a lower rule caps must not be forgiven to those with the higher. So records that
-- match no rule here are kept, and so is one that is capped. If that was written since this node's change,
-- it is `contested`, and the capped one is not stored at all.
local function load_changed()
  -- Every function outside costs every script call some time, so those that only this needs are in here.

  local function period(m)
    return m.kind <= LEAKY and m.b * m.option or m.b * (m.kind == FIXED and 1 or m.option) / m.a
  end

  local function rate(m)
    return m.kind <= LEAKY and m.a / m.b or m.size / period(m)
  end

  -- Carries `old` over to another rule. What is in use is capped to the new size, and debt is kept.
  local function adopt(m, old)
    m.time, m.used, m.part, m.past = old.time, old.used, old.part, old.past
    if m.kind == SLIDING then
      -- Slices that line up need no cap: the oldest leave first, so only the newest make a key wait.
      if m.a ~= old.a or m.b ~= old.b or m.option ~= old.option then
        m.used, m.part, m.past = min(old.used, m.size), min(old.used, m.size), ''
      end
      return
    end
    m.used = min(old.used, old.size, m.size) + max(0, old.used - old.size)
    if m.kind == LEAKY then
      -- Those who were delayed keep their turns.
      m.used = max(m.used, min(old.used, ceil((old.used * old.b - old.part) / old.a * m.a / m.b)))
    end
    m.part = m.used == old.used and floor(old.part * m.b / old.b) or 0
  end

  -- Brings a record that was set aside up to the time of a `later` one. If the writer of that did not count
  -- under it too, all that is in use there is added.
  local function catch_up(aside, later)
    local has_followed = aside.time >= later.written
    advance(aside, later.time)
    fill(aside, exactly(later) + (has_followed and 0 or exactly(aside)))
  end

  -- Joins two records of an algorithm in one that is as strict as either.
  local function merge(a, b)
    if rate(a) > rate(b) then a, b = b, a end
    a.size, b.is_gone = max(a.size, b.size), true
    a.id = cmsgpack.pack(a.kind, a.a, a.b, a.size, a.option) .. (a.zone and cmsgpack.pack(a.zone, a.months) or '')
    advance(a, b.time)
    fill(a, exactly(b))
  end

  -- If a node with another rule has set `own` aside, takes back the record that it has kept since.
  local function reunite(own, records)
    for j, later in ipairs(records) do
      if later.kind == own.kind and later.written > own.written then
        table.remove(records, j)
        advance(later, now)
        if later.used > own.size then
          records[#records + 1] = own
          return later
        end
        catch_up(own, later)
        break
      end
    end
    return own
  end

  -- Under a higher rule than `old`, what that had capped takes up the new room.
  local function uncap(m, old, records)
    for _, aside in ipairs(records) do
      if aside.kind == m.kind and aside.written < old.written and aside.size > old.size and m.size > old.size then
        catch_up(aside, old)
        fill(m, exactly(aside), exactly(old) + m.size - old.size)
        aside.is_gone = aside.size <= m.size
      end
    end
  end

  -- Keeps the records of the rules above `m`'s up to date, for as long as they are stricter than it.
  local function follow(m, source)
    local higher = {}
    for _, aside in ipairs(others) do
      if aside.kind == m.kind and aside.size > m.size and aside.used > 0 and not aside.is_gone then
        higher[#higher + 1] = aside
        if not aside.follows then
          if source and aside ~= source then catch_up(aside, source) end
          advance(aside, line)
          aside.is_gone = aside.used == 0 or exactly(aside) <= exactly(m) and time_of(aside, 0) <= time_of(m, 0)
          aside.follows, followers[#followers + 1] = true, aside
        end
      end
    end
    if #higher > MAX_ASIDE then
      table.sort(higher, function(a, b) return a.size < b.size end)
      if not (higher[1].is_gone or higher[2].is_gone) then merge(higher[1], higher[2]) end
    end
  end

  local records, latest, at = {}, {}, 1
  now, line = clock, clock
  while at <= #value do
    local id, expiry, written, time, used, part, past, after = read(RECORD, value, at)
    if id == GATES_RULE then
      gates, value = (gates or '') .. past, value:sub(1, at - 1) .. value:sub(after)
    else
      local old = meter(id)
      old.written, old.time, old.used, old.part, old.past = written, time, used, part, past
      records[#records + 1], now, expires, at = old, max(now, written), expiry, after
      latest[old.kind] = max(latest[old.kind] or 0, written)
    end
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
    found[i] = old
    if not old then
      m.time, m.used, m.part, m.past = now, 0, 0, ''
    elseif old.id == m.id then
      m.time, m.used, m.part, m.past = old.time, old.used, old.part, old.past
    else
      local is_settled = old.written <= m.since
      advance(old, is_settled and m.since or now)
      adopt(m, old)
      uncap(m, old, records)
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
  others, followers, dirty = records, {}, dirty and not contested
  for i, m in ipairs(meters) do follow(m, found[i]) end
end

local function load()
  while value:byte(2) == 255 do
    local _, _, _, _, _, _, past, after = read(RECORD, value)
    gates, value = (gates or '') .. past, value:sub(after)
  end
  local bytes, at, id, written, time = value, 1, nil, clock, clock
  others, followers, expires, dirty, contested = nil, nil, 0, false, false
  if count == 0 and bytes ~= '' then return load_changed() end
  for i = 1, count do
    local m = meters[i]
    if bytes == '' then
      m.time, m.used, m.part, m.past = clock, 0, 0, ''
    else
      id, expires, written, time, m.used, m.part, m.past, at = read(RECORD, bytes, at)
      if id ~= m.id or (at > #bytes) ~= (i == count) then
        if bytes:sub(1, #NO_RULE) ~= NO_RULE then return load_changed() end
        -- A line whose last turn is over has nothing to give back.
        if time + 1e6 > clock then
          local w, rest = { time = time }, nil
          w.name, w.left, w.costs, w.turns, w.start, w.last, w.standing, rest = read(WAITERS, m.past)
          waiters, w.floor = w, m.past:sub(rest)
        end
        value = bytes:sub(at)
        return load()
      end
      m.time = time
      advance(m, clock)
    end
  end
  -- One list's records are written together, so they have the same times.
  now, line = written > clock and written or clock, time > clock and time or clock
end

local function encode()
  local all, idle = meters, line
  if others then
    all = { unpack(meters) }
    for _, m in ipairs(others) do
      if m.used > 0 and not m.is_gone and time_of(m, 0) > now then all[#all + 1] = m end
    end
  end
  for i = 1, #all do
    local m = all[i]
    local time = m.used > 0 and time_of(m, 0) or 0
    if time > idle then idle = time end
  end
  -- A write that leaves the expiry alone costs Redis a third as much, so a key in use gets time to spare.
  if idle > expires or expires == NEVER then
    expires = idle + (expires > clock and idle - clock or 0) + 1e6
  end
  value = ''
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
  if waiters then
    local w = waiters
    local past = pack(WAITERS, w.name, w.left, w.costs, w.turns, w.start, w.last, w.standing) .. w.floor
    value = NO_RULE .. pack('<dddddHc0', expires, 0, w.time, 0, 0, #past, past) .. value
  end
  if gates then
    local locked, _, last = read(GATES, gates)
    local records = {}
    last = max(locked, #gates > 24 and last or 0)
    for at = 1, last > clock and #gates or 0, 65535 do
      local past = gates:sub(at, at + 65534)
      records[#records + 1] = pack(RECORD, #GATES_RULE, GATES_RULE, expires, 0, last, 1, 0, #past, past)
    end
    value, expires, stored_expires = table.concat(records) .. value, max(expires, last), nil
  end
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

-- After a change that is no booking. Whatever waiters leave, the line goes back no further than this.
local function stand()
  if not waiters then return end
  encode()
  waiters.last = waiters.last + 1
  waiters.standing, waiters.floor = waiters.last, value
end

-- Gives the verdict, the rule at fault and the wait, and for a delay that can be cancelled, a receipt.
local function decide(operation, cost, max_wait, name)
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
    if followers then
      for _, aside in ipairs(followers) do
        advance(aside, line)
        fill(aside, exactly(aside) + cost)
      end
    end
    dirty = true
    if waiters and go <= now then waiters = nil end
    if waiters and not before then stand() end
  end
  if not before then return ADMITTED, by, go - now end
  encode()
  local w = waiters or { name = name, left = 0, costs = 0, turns = now, start = now, last = 0, standing = 0, floor = before }
  waiters, w.left, w.last, w.time = w, w.left + 1, w.last + 1, go
  w.costs, w.turns = w.costs + cost, w.turns + go - w.start
  return ADMITTED, by, go - now, pack(RECEIPT, w.name, w.last, cost, go, #before, before) .. value
end

-- The same for a list with an in-flight rule or a lock-out. With a `lease`, an admission is in flight. It also renews and
-- ends leases.
local function decide_with_gates(operation, cost, max_wait, name, may_lock, lease)
  local BY_CALLS_IN_FLIGHT, BY_THE_LOCKOUT, RETRY = 17, 18, 1e4
  local hold, lockout, locked, first, last, leases = meters.hold, meters.lockout, 0, NEVER, 0, ''
  if gates then
    leases, locked, first, last = gates:sub(25), read(GATES, gates)
  end
  if first <= clock then
    local kept = {}
    first = NEVER
    for at = 1, #leases, 16 do
      local ends = read('<d', leases, at + 8)
      if ends > clock then kept[#kept + 1], first = leases:sub(at, at + 15), min(first, ends) end
    end
    leases = table.concat(kept)
  end

  local verdict, by, wait, receipt, shut, until_open = ADMITTED, 1, 0
  if operation >= RENEW then
    local at = 0
    repeat at = leases:find(pack('<d', lease), at + 1, true) until not at or at % 16 == 1
    if at then leases = leases:sub(1, at - 1) .. leases:sub(at + 16) end
  elseif lockout > 0 and locked > clock then
    shut, until_open = BY_THE_LOCKOUT, locked - clock
  elseif hold > 0 and #leases >= 16 * meters.most then
    shut, until_open = BY_CALLS_IN_FLIGHT, meters.most > 0 and RETRY or NEVER
  end
  if shut then
    verdict, by, wait = decide(PEEK, cost, 0)
    wait = verdict == HOPELESS and NEVER or verdict == DENIED and wait or 0
    if until_open > wait or shut == BY_THE_LOCKOUT then by = shut end
    verdict, wait = DENIED, max(wait, until_open)
    if wait == NEVER then
      verdict, wait = HOPELESS, 0
    elseif operation == WAIT and wait > max_wait then
      wait = wait - max_wait
    elseif operation == WAIT then
      verdict = AGAIN
    end
  elseif operation < RENEW then
    verdict, by, wait, receipt = decide(operation, cost, max_wait, name)
  end

  if (verdict == DENIED or verdict == HOPELESS) and may_lock and lockout > 0 and locked <= clock then
    locked, wait = clock + lockout, max(wait, lockout)
  elseif verdict == ADMITTED and lease and operation <= RENEW then
    leases, first, last = leases .. pack('<dd', lease, clock + hold), min(first, clock + hold), max(last, clock + hold)
  end
  if gates or locked > 0 or leases ~= '' then gates = pack(GATES, locked, first, last) .. leases end
  return verdict, by, wait, receipt
end

-- Waiters whose turns are all long past have lost their nodes or their messages. They count as going now.
local function give_up_on_waiters()
  local w = waiters
  if w.turns + 1e6 > clock then return end
  value, waiters = w.floor, nil
  load()
  for _, m in ipairs(meters) do spend(m, w.costs) end
  dirty = true
end

local function correct(operation, amount, argument)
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

  -- Gives back `cost` of an admission at `time` that left `used` in use, as far as it has not come back by itself. A
  -- bucket has been refilling the `whole` of the admission, or with 0, all that was in use.
  local function take_back(m, cost, time, used, whole)
    if m.kind <= LEAKY then
      local left = (whole > 0 and whole or max(cost, used - 1)) - max(0, m.time - time) * m.a / m.b
      -- Those who have queued behind it keep their turns.
      if left <= 0 or m.kind == LEAKY and m.used > used then return end
      local level = max(0, m.used - m.part / m.b - min(cost, left))
      m.used, m.part = ceil(level), floor((ceil(level) - level) * m.b)
    elseif tick(m, time) == tick(m, m.time) then
      spend(m, -min(cost, m.kind == FIXED and m.used or m.part))
    elseif m.kind == SLIDING then
      for at = 1, #m.past, 16 do
        local slice, count, after = read(SLICE, m.past, at)
        if slice == tick(m, time) then
          m.used = m.used - min(cost, count)
          m.past = m.past:sub(1, at - 1) .. pack(SLICE, slice, max(0, count - cost)) .. m.past:sub(after)
        end
      end
    end
    if m.used == 0 then m.past = '' end
  end

  -- A waiter has cancelled, or has gone in its turn. The last in line gives its turn back at once. Once nobody
  -- waits, the key goes back to what it was after the last booking that stands.
  local function leave(is_cancelled, receipt)
    local name, number, cost, turn, before, after = read(RECEIPT, receipt)
    local w, earlier = waiters, nil
    if not w or w.name ~= name then return end
    w.left, w.costs, w.turns = w.left - 1, w.costs - cost, w.turns - (turn - w.start)
    if not is_cancelled and number > w.standing then w.standing, w.floor = number, receipt:sub(after) end
    if w.left == 0 then
      waiters, earlier = nil, w.last > w.standing and w.floor
    elseif is_cancelled and number == w.last then
      w.last, earlier = number - 1, before
    end
    if earlier then
      value = earlier
      load()
      dirty = dirty or others ~= nil
    end
  end

  if operation == REFUND then
    for _, m in ipairs(meters) do
      if m.used > 0 and not contested then
        refund(m, amount)
        dirty = true
      end
    end
    if dirty then stand() end
  elseif operation == RESET then
    value, waiters, gates = '', nil, gates and pack('<d', 0) .. gates:sub(9)
    load()
  elseif operation <= GO then
    leave(operation == CANCEL, ARGV[argument])
  elseif not contested then
    -- This receipt is the admission's time, its cost, and the balances after it if they are known.
    local receipt = ARGV[argument]
    local time, whole = read('<dd', receipt)
    for i, m in ipairs(meters) do
      take_back(m, amount, time, #receipt > 16 and m.size - read('<d', receipt, 9 + 8 * i) or amount, whole)
    end
    dirty = true
    stand()
  end
end

local lists = {}

local function list(index)
  local rules, made = ARGV[index], {}
  -- The second is a random number, from which lines get their names.
  local age, at
  age, made.random, made.most, made.hold, made.lockout, at = read('<ddddd', rules)
  made.decide = made.hold + made.lockout > 0 and decide_with_gates or decide
  while at <= #rules do
    local id
    id, at = read('<Bc0', rules, at)
    local m = meter(id)
    made[#made + 1], m.since = m, clock - age
    if m.zone then
      zones = zones or {}
      zones[m.zone], at = read('<Hc0', rules, at)
    end
  end
  lists[index] = made
  return made
end

local keys, requests = KEYS, ARGV[1]
local values, key = call('MGET', unpack(keys)), 0
-- After the time, a reply is a code, the wait and each rule's balance. The receipts come after all of those.
local numbers, length, receipts = {}, 0, {}
-- Once there are claims: the values that have been written, and whether one of the group in hand would be refused.
local written, is_doomed
for at = 1, #requests, 19 do
  local operation, rules, amount, argument = read(REQUEST, requests, at)
  if rules > 0 then
    if key > 0 then store(keys[key]) end
    if written then written[keys[key]] = value end
    key = key + 1
    meters, stored = lists[rules] or list(rules), written and written[keys[key]] or values[key] or ''
    count, value, waiters, gates = #meters, stored, nil, nil
    if not pcall(load) then
      -- Something else was stored under this name.
      value, stored, waiters, gates = '', '', nil, nil
      load()
    end
    stored_expires = expires
    if waiters then give_up_on_waiters() end
  end

  local verdict, by, wait, receipt
  if operation <= WAIT then
    verdict, by, wait, receipt = meters.decide(operation, amount, argument, meters.random + at, operation ~= PEEK)
  elseif operation == LOOK then
    local locked, calls = gates and read(GATES, gates) or 0, 0
    for ends = 33, gates and #gates or 0, 16 do
      if read('<d', gates, ends) > clock then calls = calls + 1 end
    end
    verdict, by, wait, receipt = ADMITTED, 1, 0, pack('<dd', max(0, locked - clock), calls)
    for _, m in ipairs(meters) do
      local whole = m.used > 0 and time_of(m, 0) or line
      receipt = receipt .. pack('<dd', line > now and m.size or m.used, whole > now and whole - clock or 0)
    end
    -- Whoever looks may have other rules than the key's callers, so the key is not carried over to those.
    dirty = dirty and rules == 0
  elseif operation >= ENTER then
    verdict, by, wait, receipt =
      decide_with_gates(operation == ENTER and CHECK or operation, amount, 1, meters.random + at, true, argument)
  elseif operation == CHARGE then
    -- The argument is one rule's number, negative if the charge is to leave no debt. With 0, it is under every rule,
    -- and has a reply.
    for i, m in ipairs(meters) do
      if argument == 0 or i == math.abs(argument) then
        spend(m, argument >= 0 and amount or max(0, min(amount, m.size - m.used)))
        for _, aside in ipairs(followers or {}) do
          if aside.kind == m.kind then fill(aside, exactly(aside) + amount) end
        end
      end
    end
    if argument == 0 then verdict, by, wait = ADMITTED, 1, 0 end
    dirty = true
    stand()
  elseif operation == JUDGE then
    written, is_doomed = written or {}, argument == 0 and is_doomed or meters.decide(PEEK, amount, 0) ~= ADMITTED
  elseif operation == CLAIM then
    verdict, by, wait, receipt =
      meters.decide(is_doomed and PEEK or CHECK, amount, is_doomed and 0 or argument, meters.random + at, true)
    if is_doomed and verdict == ADMITTED then verdict, wait = AGAIN, 0 end
  elseif operation == TAKE then
    for _, m in ipairs(meters) do amount = min(amount, max(1, line > now and 0 or m.size - m.used)) end
    verdict, by, wait = meters.decide(CHECK, amount, 0, nil, true)
    receipt = pack('<d', verdict == ADMITTED and amount or 0)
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
if key > 0 then store(keys[key]) end
return pack('<dI4' .. ('d'):rep(length), clock, length, unpack(numbers)) .. table.concat(receipts)

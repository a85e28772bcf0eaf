-- Parses and serializes a value that has other plans' counters or rare state.
--
-- A counter is identified by its kind and its rank, and is stored as one record under the rule that
-- last charged it. An excess is a record under each of its rules, with an earlier write time, whose
-- level is the sum of the two. That is how earlier releases store usage that a lower rule has
-- capped, so they count it too.
--
-- A counter's `marks` have these fields, all optional:
--   void_stamp, void_until  reservations with a lower stamp return nothing to it, until that time
--   consumed_at             when a counter of another period started from it
--   derived_at              when it started from a counter of another period

local conversion = load_module('conversion')
local module = {}
-- The counter's rule, its excess's largest rule, its rank, the excess's rate and expiry, and the
-- four marks. ABSENT replaces a nil.
local MARK, ABSENT = '<Bc0Bc0Bddddddd', -1
-- After a day, `derived_at` is dropped, so that a key that is never idle returns to the fast path.
local DERIVED_LIFETIME = 864e8

function module.find_counter(list, counter_kind, rank)
  for _, counter in ipairs(list) do
    if counter.rank == rank and counter.counter_kind == counter_kind then return counter end
  end
end

local function decode_optional(number)
  if number ~= ABSENT then return number end
end

local function parse_marks(bytes)
  local entries, offset = {}, 1
  while offset <= #bytes do
    local id, excess_id, rank, rate_steps, rate_micros, expires_at, void_stamp, void_until, consumed_at, derived_at, next_offset =
      read(MARK, bytes, offset)
    entries[#entries + 1] = {
      id = id,
      excess_id = excess_id,
      rank = rank,
      excess_rate = { rate_steps = rate_steps, rate_micros = rate_micros },
      excess_expires_at = expires_at,
      marks = {
        void_stamp = decode_optional(void_stamp),
        void_until = decode_optional(void_until),
        consumed_at = decode_optional(consumed_at),
        derived_at = decode_optional(derived_at),
      },
    }
    offset = next_offset
  end
  return entries
end

-- Adds the usage in `record` that `counter` does not have to the excess of `counter`.
local function attach_excess(counter, record)
  local amount
  if record.time >= counter.time then
    amount = conversion.get_level(record) - conversion.get_level(counter)
  else
    -- The first release does not charge this record for calls under the lower rule.
    advance_meter_to(record, counter.time)
    amount = min(conversion.get_level(record), record.size - conversion.get_level(counter))
  end
  if amount <= 0 then return end
  local sources = { counter.excess }
  sources[#sources + 1] = conversion.create_excess_source(record)
  conversion.set_excess(counter, max(amount, conversion.get_excess(counter)), sources)
end

-- Removes and returns the last of `records` that has rule `id` and was written before `time`,
-- preferring later writes.
local function take_record(records, id, time)
  local best_index
  for index, record in ipairs(records) do
    local is_match = record.id == id and record.written_at < time
    if is_match and (not best_index or record.written_at >= records[best_index].written_at) then
      best_index = index
    end
  end
  return best_index and table.remove(records, best_index)
end

-- The most recently written come first, and those written together are in rank order: by rate, and
-- then by size.
local function is_ordered_before(first, second)
  if first.written_at ~= second.written_at then return first.written_at > second.written_at end
  local first_rate, second_rate =
    first.rate_steps / first.rate_micros, second.rate_steps / second.rate_micros
  if first_rate ~= second_rate then return first_rate < second_rate end
  if first.size ~= second.size then return first.size < second.size end
  return first.offset_in_value < second.offset_in_value
end

-- Returns the counter in `list` of which `record` is the excess, if there is one.
local function find_capped_counter(list, record)
  local found
  for _, counter in ipairs(list) do
    local is_match = counter.counter_kind == record.counter_kind
      and counter.written_at > record.written_at
      and counter.size < record.size
    if is_match and (not found or counter.rank < found.rank) then found = counter end
  end
  return found
end

-- Returns the counter in `list` that has replaced `record`, if an earlier release has left that
-- behind under a lower rule. A second rule of the same plan would have a higher rate.
local function find_superseding_counter(list, record)
  for _, counter in ipairs(list) do
    if
      counter.counter_kind == record.counter_kind
      and counter.written_at > record.written_at
      and counter.rate_steps * record.rate_micros >= record.rate_steps * counter.rate_micros
    then
      return counter
    end
  end
end

-- Raises the level of `counter` to that of the superseded `record`, whose usage the first release
-- does not carry over.
local function absorb_record(counter, record)
  advance_meter_to(record, counter.time)
  if conversion.get_level(record) > conversion.get_level(counter) then
    conversion.set_level(counter, conversion.get_level(record))
  end
end

-- Returns the counters for `records` and the `entries` of the MARKS.
local function assemble_counters(records, entries)
  local list = {}
  -- Entries and their records are stored in rank order.
  for index = #entries, 1, -1 do
    local entry = entries[index]
    local counter = entry.rank > 0 and take_record(records, entry.id, NEVER)
    if counter then
      counter.rank, list[#list + 1] = entry.rank, counter
      local excess_record = take_record(records, entry.excess_id, counter.written_at)
      if excess_record then attach_excess(counter, excess_record) end
    end
  end
  table.sort(records, is_ordered_before)
  for _, record in ipairs(records) do
    local capped, superseding =
      find_capped_counter(list, record), find_superseding_counter(list, record)
    if capped then
      attach_excess(capped, record)
    elseif superseding then
      absorb_record(superseding, record)
    else
      local rank = 0
      while module.find_counter(list, record.counter_kind, rank) do
        rank = rank + 1
      end
      record.rank, list[#list + 1] = rank, record
    end
  end
  for _, entry in ipairs(entries) do
    local blank = conversion.create_counter(entry.id)
    local counter = module.find_counter(list, blank.counter_kind, entry.rank)
    if not counter then
      -- Earlier releases omit empty records.
      counter, blank.rank, list[#list + 1] = blank, entry.rank, blank
    end
    counter.marks = entry.marks
    local excess = counter.excess
    if excess and excess.rules[1].id == entry.excess_id then
      excess.rate, excess.expires_at = entry.excess_rate, entry.excess_expires_at
    end
  end
  return list
end

-- Returns the counters in `bytes`, each as of its stored time. The list also has the key's
-- `key_expires_at`, its last `written_at` time, and the `extensions` that a later release has
-- written, which are kept unchanged.
function module.parse_counters(bytes)
  local records, mark_bytes, extensions, last_expiry, last_written, offset = {}, '', '', 0, 0, 1
  while offset <= #bytes do
    local id, expiry, written_at, time, used, partial, extra_bytes, next_offset =
      read(RECORD, bytes, offset)
    if id == MARKS_RULE then
      mark_bytes = mark_bytes .. extra_bytes
    elseif id:byte() <= SLIDING then
      local record = conversion.create_counter(id)
      record.written_at, record.time, record.used, record.partial, record.extra_bytes =
        written_at, time, used, partial, extra_bytes
      record.offset_in_value, record.marks, records[#records + 1] = offset, {}, record
      last_expiry, last_written = max(last_expiry, expiry), max(last_written, written_at)
    elseif used > 0 and time > clock and id:byte() < LOCKOUT_RULE:byte() then
      extensions = extensions .. bytes:sub(offset, next_offset - 1)
    end
    offset = next_offset
  end
  local list = assemble_counters(records, parse_marks(mark_bytes))
  list.key_expires_at, list.written_at, list.extensions = last_expiry, last_written, extensions
  return list
end

-- Advances the counters in `list` to `now`, and drops the marks that no longer apply.
function module.advance_counters(list)
  -- A cancellation during a lock-out is evaluated as of the lock-out's start.
  local oldest_time = lockout and lockout.started_at or now
  for _, counter in ipairs(list) do
    local marks = counter.marks
    if conversion.is_zone_known(counter) then
      conversion.advance_counter(counter, now)
    elseif conversion.get_empty_time(counter) <= now then
      conversion.clear_state(counter)
    end
    if marks.void_until and marks.void_until <= oldest_time then
      marks.void_stamp, marks.void_until = nil, nil
    end
    if marks.derived_at and marks.derived_at + DERIVED_LIFETIME <= now then
      marks.derived_at = nil
    end
    if conversion.is_empty(counter) then
      marks.consumed_at, marks.derived_at = nil, nil
    end
  end
end

local function encode_record(meter, written_at)
  return pack(
    RECORD,
    #meter.id,
    meter.id,
    key_expires_at,
    written_at,
    meter.time,
    meter.used,
    meter.partial,
    #meter.extra_bytes,
    meter.extra_bytes
  )
end

-- Returns a meter under each rule of the excess of `counter`. The first has the sum of the level
-- and the excess, and the others as much of that as fits. A MARK names only one, so a counter of a
-- higher rank has only the first.
local function build_excess_meters(counter)
  local excess_meters, level = {}, conversion.get_level(counter)
  for index, rule in ipairs(counter.excess and counter.excess.rules or {}) do
    if index > 1 and counter.rank > 0 then break end
    local meter, amount = create_meter(rule.id), counter.excess.amount
    if index > 1 then amount = max(0, min(amount, meter.size - level)) end
    conversion.copy_state(meter, counter)
    -- Rounding a bucket would raise its excess with every write.
    if counter.algorithm <= LEAKY then
      conversion.set_level(meter, level + amount, true)
    else
      consume(meter, amount)
    end
    excess_meters[index] = meter
  end
  return excess_meters
end

-- Whether `attach_excess` computes the rate or the expiry of the excess of `counter` from
-- `excess_meters`.
local function is_excess_implicit(counter, excess_meters)
  local excess, meter = counter.excess, excess_meters[1]
  if not excess then return true end
  if #excess_meters > 1 or not conversion.is_zone_known(counter) then return false end
  if counter.algorithm <= LEAKY then
    return excess.rate.rate_steps == meter.rate_steps
      and excess.rate.rate_micros == meter.rate_micros
  end
  return excess.expires_at == get_time_at_level(meter, 0)
end

local function encode_mark(counter)
  local marks, excess_id, rate_steps, rate_micros, expires_at =
    counter.marks, '', ABSENT, ABSENT, ABSENT
  local excess = counter.excess
  if excess then
    excess_id, rate_steps, rate_micros, expires_at =
      excess.rules[1].id, excess.rate.rate_steps, excess.rate.rate_micros, excess.expires_at
  end
  return pack(
    MARK,
    #counter.id,
    counter.id,
    #excess_id,
    excess_id,
    counter.rank,
    rate_steps,
    rate_micros,
    expires_at,
    marks.void_stamp or ABSENT,
    marks.void_until or ABSENT,
    marks.consumed_at or ABSENT,
    marks.derived_at or ABSENT
  )
end

-- Sets `value` to the counters in `list`. An empty one is omitted, unless it has marks or is one of
-- the `meters`.
function module.encode_counters(list)
  local kept, idle_time, has_only_meters = {}, now, true
  for index, counter in ipairs(list) do
    local is_meter = counter.stored_counter == counter
    if is_meter or next(counter.marks) or not conversion.is_empty(counter) then
      counter.index, kept[#kept + 1] = index, counter
      idle_time = max(idle_time, conversion.get_empty_time(counter), counter.marks.void_until or 0)
      has_only_meters = has_only_meters
        and is_meter
        and not counter.excess
        and not next(counter.marks)
    end
  end
  if not has_only_meters then
    table.sort(kept, function(first, second)
      if first.rank ~= second.rank then return first.rank < second.rank end
      return first.index < second.index
    end)
  end
  extend_expiry(idle_time)

  local records, excess_records, entries = {}, {}, {}
  for _, counter in ipairs(kept) do
    local excess_meters = build_excess_meters(counter)
    records[#records + 1] = encode_record(counter, now)
    for _, meter in ipairs(excess_meters) do
      excess_records[#excess_records + 1] = encode_record(meter, now - 1)
    end
    local has_implicit_rank = has_only_meters or counter.rank == 0
    if
      not has_implicit_rank
      or next(counter.marks)
      or not is_excess_implicit(counter, excess_meters)
    then
      entries[#entries + 1] = encode_mark(counter)
    end
  end
  value = table.concat(records) .. table.concat(excess_records) .. list.extensions
  if #entries > 0 then
    value = value .. encode_extension(MARKS_RULE, idle_time, table.concat(entries))
  end
end

return module

-- Maps a key's stored counters to the caller's rules.
--
-- `load_counters` sets each meter to the converted state of its counter, and changes no counter.
-- Only `commit_meters`, which a charging call reaches, stores a conversion.

local conversion = load_module('conversion')
local storage = load_module('counter_storage')
local module = { conversion = conversion }

-- Reads the second part of the caller's rule list, which `RuleList::encode_counters` in
-- script/rules.rs writes.
local function parse_counter_info()
  local bytes, offset = meters.bytes, meters.counter_info_offset
  for _, meter in ipairs(meters) do
    local age, first_load_flag, predecessor_count
    meter.rank, age, first_load_flag, predecessor_count, offset = read('<BdBB', bytes, offset)
    meter.activated_at, meter.is_from_first_load, meter.predecessors =
      clock - age, first_load_flag == 1, {}
    conversion.set_counter_kind(meter)
    for index = 1, predecessor_count do
      local counter_kind, rank, zone, offsets
      counter_kind, rank, zone, offsets, offset = read('<c17BHHc0', bytes, offset)
      meter.predecessors[index] = { counter_kind = counter_kind, rank = rank }
      if offsets ~= '' then
        zones = zones or {}
        zones[zone] = offsets
      end
    end
  end
  meters.known_kinds = bytes:sub(offset)
end

-- Returns bytes that are equal for the meters of all plans that share a counter.
function module.get_counter_id(meter)
  if not meters.known_kinds then parse_counter_info() end
  return meter.counter_kind .. pack('<B', meter.rank)
end

-- Moves the ACCESS_STATE, the LOCKOUT and the PAUSE out of `value`. Earlier releases may have moved
-- them behind the counters.
local function extract_access_records()
  local offset = 1
  while offset <= #value do
    local id, _, _, _, _, _, extra_bytes, next_offset = read(RECORD, value, offset)
    if id == ACCESS_STATE_RULE or id == LOCKOUT_RULE or id == PAUSE_RULE then
      load_access_record(id, extra_bytes)
      value = value:sub(1, offset - 1) .. value:sub(next_offset)
    else
      offset = next_offset
    end
  end
end

-- Whether `time` is before this process activated the counter of `meter`. At equal times, a reload
-- has followed the event, and a process that has had no reload for `meter` has preceded it.
local function is_before_activation(time, meter)
  return time < meter.activated_at or time == meter.activated_at and #meter.predecessors > 0
end

local function can_start_from(meter, counter)
  local marks = counter.marks
  -- The ninth field of a rule marks a counter that only custom rules use. No reload removes that.
  if select(9, cmsgpack.unpack(counter.id)) then return false end
  if counter.successor or marks.consumed_at or conversion.is_empty(counter) then return false end
  return not marks.derived_at or is_before_activation(marks.derived_at, meter)
end

-- Returns the meters that have no usage of their own, or whose period has been rolled back.
local function get_unstarted_meters()
  local unstarted = {}
  for _, meter in ipairs(meters) do
    local own = meter.stored_counter
    meter.is_rolled_back = own
      and own.marks.consumed_at
      and is_before_activation(own.marks.consumed_at, meter)
    if not own or conversion.is_empty(own) or meter.is_rolled_back then
      unstarted[#unstarted + 1] = meter
    end
  end
  return unstarted
end

local function assign_listed_predecessor(meter)
  for _, key in ipairs(meter.predecessors) do
    local counter = storage.find_counter(counters, key.counter_kind, key.rank)
    if counter and can_start_from(meter, counter) then
      meter.predecessor, counter.successor = counter, meter
      return
    end
  end
end

-- Pairs one of the `unstarted` meters with a counter that an earlier run left: the pair with the
-- nearest periods, and then the nearest ranks. Returns false if there is no such pair.
local function assign_nearest_predecessor(unstarted)
  local best
  for _, meter in ipairs(unstarted) do
    for _, counter in ipairs(meter.is_from_first_load and not meter.predecessor and counters or {}) do
      local is_candidate = counter.algorithm == meter.algorithm
        and counter.counter_kind ~= meter.counter_kind
        and can_start_from(meter, counter)
        and not meters.known_kinds:find(counter.counter_kind, 1, true)
      if is_candidate then
        local ratio = max(meter.period, counter.period) / min(meter.period, counter.period)
        local rank_distance = math.abs(meter.rank - counter.rank)
        if
          not best
          or ratio < best.ratio
          or ratio == best.ratio and rank_distance < best.rank_distance
        then
          best = { meter = meter, counter = counter, ratio = ratio, rank_distance = rank_distance }
        end
      end
    end
  end
  if best then
    best.meter.predecessor, best.counter.successor = best.counter, best.meter
  end
  return best ~= nil
end

-- Raises the level of `meter` to that of `other`, and the sum of its level and excess likewise.
-- Both have the same rule.
local function raise_usage(meter, other)
  local get_level, get_excess = conversion.get_level, conversion.get_excess
  local total = max(get_level(meter) + get_excess(meter), get_level(other) + get_excess(other))
  local sources = { meter.excess }
  sources[#sources + 1] = other.excess
  if conversion.is_empty(meter) or get_level(other) > get_level(meter) then
    conversion.copy_state(meter, other)
  end
  conversion.set_excess(meter, total - get_level(meter), sources)
end

-- Sets the state of `meter` from its own counter or its predecessor, whichever has more in use.
local function derive_state(meter)
  if meter.stored_counter then
    conversion.convert_state(meter, meter.stored_counter)
  else
    conversion.clear_state(meter)
  end
  if not meter.predecessor then return end
  local source, derived =
    conversion.clone_counter(meter.predecessor), conversion.clone_counter(meter)
  -- A window in an unknown zone has not been advanced yet, and is now advanced by UTC.
  conversion.advance_counter(source, now)
  conversion.convert_state(derived, source)
  raise_usage(meter, derived)
end

function module.load_counters()
  if not meters.known_kinds then parse_counter_info() end
  extract_access_records()
  counters = storage.parse_counters(value)
  key_expires_at, now, last_stamp = counters.key_expires_at, max(clock, counters.written_at), 0
  for _, counter in ipairs(counters) do
    last_stamp = max(last_stamp, counter.marks.void_stamp or 0)
  end
  storage.advance_counters(counters)

  for _, meter in ipairs(meters) do
    meter.stored_counter, meter.predecessor =
      storage.find_counter(counters, meter.counter_kind, meter.rank), nil
  end
  local unstarted = get_unstarted_meters()
  for _, meter in ipairs(unstarted) do
    assign_listed_predecessor(meter)
  end
  while assign_nearest_predecessor(unstarted) do
  end

  queue_end, needs_conversion = now, false
  for _, meter in ipairs(meters) do
    local own = meter.stored_counter
    derive_state(meter)
    queue_end = max(queue_end, meter.time)
    if
      meter.predecessor
      or meter.is_rolled_back
      or own and own.id ~= meter.id and not conversion.is_empty(own)
    then
      needs_conversion = true
    end
  end
end

-- Makes the reservations that are open on `counter` return nothing to it.
function module.void_reservations(counter)
  local marks, void_until = counter.marks, conversion.get_empty_time(counter)
  if counter.algorithm <= LEAKY then
    void_until = counter.rate_steps == 0 and NEVER
      or max(void_until, now + ceil(counter.size * counter.rate_micros / counter.rate_steps))
  end
  last_stamp = max(now, last_stamp + 1)
  marks.void_stamp, marks.void_until = last_stamp, max(void_until, marks.void_until or 0)
end

-- Replaces the caller's stored counters with the meters, and sets `value`.
function module.commit_meters()
  local list = { extensions = counters.extensions }
  for index, meter in ipairs(meters) do
    local own = meter.stored_counter
    meter.marks = own and own.marks or {}
    if meter.predecessor then
      module.void_reservations(meter.predecessor)
      meter.predecessor.marks.consumed_at = now
    end
    if meter.predecessor or meter.is_rolled_back then
      meter.marks.consumed_at, meter.marks.derived_at = nil, now
    end
    meter.stored_counter, meter.predecessor, meter.is_rolled_back, list[index] =
      meter, nil, false, meter
  end
  for _, counter in ipairs(counters) do
    if not storage.find_counter(meters, counter.counter_kind, counter.rank) then
      list[#list + 1] = counter
    end
  end
  counters, needs_conversion = list, false
  storage.encode_counters(counters)
end

-- Takes the general path, so that `counters` has the key's current state and can be changed
-- directly, under the stored rules. Returns the conversion and storage modules.
function module.begin_update()
  if is_dirty then encode_value() end
  module.load_counters()
  return conversion, storage
end

-- Sets `value` from `counters`, and loads the meters from it.
function module.finish_update()
  storage.encode_counters(counters)
  load_value()
end

-- Whether `counter` can still have usage from `age` ago.
local function can_have_usage_from(counter, age)
  if counter.algorithm <= LEAKY then
    return age * counter.rate_steps < counter.size * counter.rate_micros
  end
  return get_tick(counter, clock)
    <= get_tick(counter, clock - age) + (counter.algorithm == SLIDING and counter.option or 0)
end

-- Clears every counter that can have usage from before a reset of that `age`, and voids the
-- reservations on those that were in use.
function module.reset_counters(age)
  module.begin_update()
  for _, counter in ipairs(counters) do
    if age == 0 or can_have_usage_from(counter, age) then
      if not conversion.is_empty(counter) then module.void_reservations(counter) end
      conversion.clear_state(counter)
      counter.marks.consumed_at, counter.marks.derived_at = nil, nil
    end
  end
  -- The expiry is computed again, for the marks only.
  key_expires_at = 0
  module.finish_update()
end

return module

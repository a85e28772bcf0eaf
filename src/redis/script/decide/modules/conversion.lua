-- Converts a counter's state from one rule to another.
--
-- A counter is a meter that may have an `excess`: usage that a lower rule has capped. It denies
-- nothing, and counts again under a higher rule. A bucket's excess falls at its `rate`, and a
-- window's is dropped at `expires_at`. A window whose debt expires keeps an overrun as excess too.
-- Its `rules` are the larger rules that were capped, the
-- largest first. An excess is immutable, so counters can share one.

local module = {}
local DAY, WEEK_NANOS, WEEK_LEAD_MINUTES = 864e8, 6048e11, 3 * 1440
-- A smaller excess is a floating-point error.
local MIN_EXCESS = 1e-9
-- Each of an excess's rules is stored as a record.
local MAX_EXCESS_RULES = 4

-- Sets `period`, in nanoseconds, and `counter_kind`, which is equal for rules that share a counter.
-- The latter has the layout of `encode_counter_kind` in script/rules.rs.
function module.set_counter_kind(meter)
  local option = 0
  if meter.algorithm <= LEAKY then
    meter.period = meter.rate_micros * meter.option
  else
    option = meter.option
    meter.period = meter.rate_micros
      * ((meter.algorithm == FIXED and 1 or option) * 1000 / meter.rate_steps)
    -- The first release began its weeks on Thursdays. The same rule now begins them on Mondays.
    if
      meter.algorithm == FIXED
      and not meter.zone
      and meter.period % WEEK_NANOS == 0
      and option < 2880
    then
      option = option + WEEK_LEAD_MINUTES
    end
  end
  meter.counter_kind = pack(
    '<BdHHHH',
    meter.algorithm,
    meter.period,
    option,
    meter.zone or 0,
    meter.zone and meter.months + 1 or 0,
    meter.phase or 0
  )
end

function module.create_counter(id)
  local counter = create_meter(id)
  module.set_counter_kind(counter)
  return counter
end

function module.copy_state(target, source)
  target.time, target.used, target.partial, target.extra_bytes =
    source.time, source.used, source.partial, source.extra_bytes
  target.excess = source.excess
end

function module.clear_state(counter)
  counter.time, counter.used, counter.partial, counter.extra_bytes, counter.excess =
    now, 0, 0, '', nil
end

function module.clone_counter(counter)
  local clone = module.create_counter(counter.id)
  module.copy_state(clone, counter)
  return clone
end

function module.is_empty(counter)
  return counter.used == 0 and not counter.excess and counter.time <= now
end

-- False for another plan's calendar window, if the batch does not have the offsets of its zone.
function module.is_zone_known(counter)
  return not counter.zone or zones ~= nil and zones[counter.zone] ~= nil
end

-- Returns the tokens in use, less a bucket's progress to its next token.
function module.get_level(meter)
  return meter.algorithm <= LEAKY and meter.used - meter.partial / meter.rate_micros or meter.used
end

-- Sets the tokens in use. A bucket's `partial` is rounded down to a whole number, unless
-- `keeps_fraction` is set.
function module.set_level(meter, level, keeps_fraction)
  if meter.algorithm > LEAKY then
    meter.used, meter.partial, meter.extra_bytes =
      level, meter.algorithm == SLIDING and level or 0, ''
    return
  end
  -- A floating-point error in `level` must not round up to another token.
  local tolerance = min(0.25 / meter.rate_micros, 1e-6)
  meter.used = max(0, ceil(level - tolerance))
  if meter.used == 0 then
    meter.partial = 0
  elseif keeps_fraction then
    meter.partial = max(0, (meter.used - level) * meter.rate_micros)
  else
    meter.partial =
      min(meter.rate_micros - 1, floor((meter.used - level + tolerance) * meter.rate_micros))
  end
end

function module.get_excess(counter)
  return counter.excess and counter.excess.amount or 0
end

-- Lowers the excess of `counter` by up to `amount`, and returns the remainder of `amount`.
function module.reduce_excess(counter, amount)
  local excess = counter.excess
  if not excess then return amount end
  if excess.amount - amount < MIN_EXCESS then
    counter.excess = nil
    return max(0, amount - excess.amount)
  end
  counter.excess = {
    amount = excess.amount - amount,
    rate = excess.rate,
    expires_at = excess.expires_at,
    rules = excess.rules,
  }
  return 0
end

-- A rate is `rate_steps` tokens in `rate_micros` microseconds, so a bucket is one. Returns `first`
-- over `second`, which must not be 0.
local function get_rate_ratio(first, second)
  return first.rate_steps * second.rate_micros / (first.rate_micros * second.rate_steps)
end

local function is_slower(first, second)
  return first.rate_steps * second.rate_micros < second.rate_steps * first.rate_micros
end

-- A bucket and its excess share the excess's rate. Returns how much of that goes to draining
-- `drained` tokens.
local function get_shared_drain(bucket, drained)
  local rate = bucket.excess.rate
  return is_slower(rate, bucket) and drained * get_rate_ratio(rate, bucket) or drained
end

function module.advance_counter(counter, to)
  local excess, elapsed, level = counter.excess, to - counter.time, module.get_level(counter)
  advance_meter_to(counter, to)
  if not excess or elapsed <= 0 then return end
  if counter.algorithm <= LEAKY then
    local shared_drain = get_shared_drain(counter, level - module.get_level(counter))
    module.reduce_excess(
      counter,
      max(0, elapsed * excess.rate.rate_steps / excess.rate.rate_micros - shared_drain)
    )
  elseif to >= excess.expires_at then
    counter.excess = nil
  end
end

-- Returns when `counter` will have nothing in use and no excess. For an unknown zone, it is an
-- upper bound.
function module.get_empty_time(counter)
  local time, excess = counter.time, counter.excess
  if counter.used > 0 and module.is_zone_known(counter) then
    time = get_time_at_level(counter, 0)
  elseif counter.used > 0 then
    local shifted = module.clone_counter(counter)
    shifted.time = time + DAY
    time = get_time_at_level(shifted, 0) + DAY
  end
  if not excess then return time end
  if counter.algorithm > LEAKY then return max(time, excess.expires_at) end
  if excess.rate.rate_steps == 0 then return NEVER end
  local amount = excess.amount + get_shared_drain(counter, module.get_level(counter))
  return max(time, counter.time + ceil(amount * excess.rate.rate_micros / excess.rate.rate_steps))
end

-- Returns the rate, the expiry and the rules of an excess that is capped from `meter`, which has
-- something in use.
function module.create_excess_source(meter)
  return { rate = meter, expires_at = get_time_at_level(meter, 0), rules = { meter } }
end

-- Returns the distinct rules of `sources` that can hold the excess of `counter`: the largest, and
-- then the first few.
local function select_excess_rules(counter, amount, sources)
  local rules, is_selected = {}, {}
  for _, source in ipairs(sources) do
    for _, rule in ipairs(source.rules) do
      if
        rule.counter_kind == counter.counter_kind
        and rule.size > counter.size
        and not is_selected[rule.id]
      then
        is_selected[rule.id] = true
        table.insert(rules, rules[1] and rule.size > rules[1].size and 1 or #rules + 1, rule)
      end
    end
  end
  while #rules > MAX_EXCESS_RULES do
    table.remove(rules)
  end
  if #rules == 0 then
    local id = cmsgpack.pack(
      counter.algorithm,
      counter.rate_steps,
      counter.rate_micros,
      counter.size + ceil(amount),
      counter.option
    )
    if counter.zone then id = id .. cmsgpack.pack(counter.zone, counter.months) end
    if counter.phase and counter.phase > 0 then id = id .. cmsgpack.pack(counter.phase) end
    rules[1] = module.create_counter(id)
  end
  return rules
end

-- Sets the excess of `counter` to `amount`, with the slowest rate and the latest expiry of
-- `sources`.
function module.set_excess(counter, amount, sources)
  counter.excess = nil
  if amount < MIN_EXCESS or #sources == 0 then return end
  local rate, expires_at = sources[1].rate, 0
  for _, source in ipairs(sources) do
    if is_slower(source.rate, rate) then rate = source.rate end
    expires_at = max(expires_at, source.expires_at)
  end
  local rules = select_excess_rules(counter, amount, sources)
  counter.excess = { amount = amount, rate = rate, expires_at = expires_at, rules = rules }
end

-- Returns the level under the rule of `target`, for the level of `source` and `restored_excess`
-- tokens of its excess.
local function get_converted_level(target, source, restored_excess)
  local level = module.get_level(source)
  if target.algorithm == SLIDING then
    -- Aligned slices need no cap: the oldest expire first, so only the newest make a key wait.
    local is_aligned = target.counter_kind == source.counter_kind
    return is_aligned and level + restored_excess or min(level + restored_excess, target.size)
  end
  local debt = max(0, level - source.size)
  local kept = min(level - debt + restored_excess, target.size) + debt
  if target.algorithm == LEAKY then
    -- Delayed callers keep their scheduled times.
    kept = max(kept, min(level, level * get_rate_ratio(target, source)))
  end
  return kept
end

-- Sets the state of `target` to that of `source`, converted to the rule of `target`.
function module.convert_state(target, source)
  module.copy_state(target, source)
  if target.id == source.id then return end
  local level, excess = module.get_level(source), module.get_excess(source)
  local restored_excess = min(excess, max(0, target.size - source.size))
  local kept = get_converted_level(target, source, restored_excess)
  local keeps_slices = target.algorithm == SLIDING
    and target.counter_kind == source.counter_kind
    and restored_excess == 0
  if not keeps_slices then module.set_level(target, kept) end

  local sources = { source.excess }
  if kept < level then table.insert(sources, 1, module.create_excess_source(source)) end
  module.set_excess(target, excess + level - kept, sources)
end

return module

-- The arithmetic of one rule. It must match src/algorithm, and the same tests check both.

-- A meter is a rule and one key's state under it. A bucket gains `rate_steps` tokens in
-- `rate_micros` microseconds, and a window advances `rate_steps` ticks. `used` is the number of
-- tokens in use, rounded up. For a bucket, `partial` is the progress to the next token, out of
-- `rate_micros`. For a sliding window, `partial` is the count of the current slice, and
-- `extra_bytes` has the earlier SLICEs. A reservation advances its meters to its scheduled time, so
-- `time` can be in the future.
local function create_meter(id)
  local algorithm, rate_steps, rate_micros, size, option, zone, months, phase = cmsgpack.unpack(id)
  return {
    id = id,
    algorithm = algorithm,
    rate_steps = rate_steps,
    rate_micros = rate_micros,
    size = size,
    option = option,
    zone = zone,
    months = months,
    phase = phase,
    offset = algorithm == FIXED and (option - 1440) * 6e7 or 0,
    time = 0,
    used = 0,
    partial = 0,
    extra_bytes = '',
  }
end

-- Returns the number of the window or slice of `meter` that contains `time`.
local function get_tick(meter, time)
  if meter.zone then return load_module('calendar')(meter, time) end
  time = time + meter.offset
  local remainder = time % meter.rate_micros
  return (time - remainder) / meter.rate_micros * meter.rate_steps
    + floor(remainder * meter.rate_steps / meter.rate_micros)
end

-- Refills `meter` up to the time `target`, unless it is already that late.
local function advance_meter_to(meter, target)
  local previous, used = meter.time, meter.used
  if target <= previous then return end
  meter.time = target
  if used == 0 then return end
  if meter.algorithm <= LEAKY then
    local progress = meter.partial + (target - previous) * meter.rate_steps
    local gained = floor(progress / meter.rate_micros)
    if gained >= used then
      meter.used, meter.partial = 0, 0
    else
      meter.used, meter.partial = used - gained, max(0, progress - gained * meter.rate_micros)
    end
    return
  end
  previous, target = get_tick(meter, previous), get_tick(meter, target)
  if target == previous then return end
  if meter.algorithm == FIXED then
    meter.used = max(0, used - (target - previous) * meter.size)
    return
  end
  local extra_bytes, offset =
    meter.partial > 0 and meter.extra_bytes .. pack(SLICE, previous, meter.partial)
      or meter.extra_bytes,
    1
  while offset < #extra_bytes do
    local slice, slice_count, next_offset = read(SLICE, extra_bytes, offset)
    if slice + meter.option >= target then break end
    used, offset = used - slice_count, next_offset
  end
  meter.used, meter.partial, meter.extra_bytes = used, 0, extra_bytes:sub(offset)
end

-- Returns when `meter` will have at most `level` tokens in use. `level` must be below `meter.used`.
local function get_time_at_level(meter, level)
  local excess, last_tick = meter.used - level
  if meter.algorithm <= LEAKY then
    return meter.rate_steps == 0 and NEVER
      or meter.time + ceil((excess * meter.rate_micros - meter.partial) / meter.rate_steps)
  elseif meter.algorithm == FIXED then
    if meter.size == 0 then return NEVER end
    last_tick = get_tick(meter, meter.time) + ceil(excess / meter.size)
    if meter.zone then return load_module('calendar')(meter, nil, last_tick) end
  else
    local slice, slice_count
    if level < meter.partial then
      slice = get_tick(meter, meter.time)
    else
      for offset = 1, #meter.extra_bytes, 16 do
        slice, slice_count = read(SLICE, meter.extra_bytes, offset)
        excess = excess - slice_count
        if excess <= 0 then break end
      end
    end
    last_tick = slice + meter.option + 1
  end
  local remainder = last_tick % meter.rate_steps
  return max(
    meter.time + 1,
    (last_tick - remainder) / meter.rate_steps * meter.rate_micros
      + ceil(remainder * meter.rate_micros / meter.rate_steps)
      - meter.offset
  )
end

local function consume(meter, amount)
  meter.used = meter.used + amount
  if meter.algorithm == SLIDING then meter.partial = meter.partial + amount end
end

-- Settles reservations. A settlement acts on counters under their stored rules, and converts none.

-- The result of `parse_undo_token`, which each call overwrites to save an allocation.
local parsed_token =
  { reserved_at = 0, scheduled_at = 0, charged_at = 0, admitted_at = 0, stamp = 0, excess_mask = 0 }

-- Lowers a bucket or a fixed window by up to `amount`, and returns the remainder of `amount`.
local function reduce_level(meter, amount)
  if amount % 1 == 0 then
    local remainder = amount
      - meter.used
      + (meter.algorithm <= LEAKY and meter.partial / meter.rate_micros or 0)
    meter.used = max(0, meter.used - amount)
    if meter.used == 0 then meter.partial = 0 end
    return max(0, remainder)
  end
  -- Only the remainder after a bucket's excess has a fraction.
  local conversion = modules.counters.conversion
  local level = conversion.get_level(meter)
  conversion.set_level(meter, max(0, level - amount))
  return max(0, amount - level)
end

-- Lowers one `slice` of a sliding window by up to `amount`, and returns the remainder of `amount`.
local function reduce_slice(meter, slice, amount)
  local used_before = meter.used
  if slice == get_tick(meter, meter.time) then
    consume(meter, -min(amount, meter.partial))
    -- An empty slice at the end of `extra_bytes` records that this one was the last to be used.
    if meter.partial == 0 and meter.used < used_before then
      meter.extra_bytes = meter.extra_bytes .. pack(SLICE, slice, 0)
    end
  else
    for offset = 1, #meter.extra_bytes, 16 do
      local past_slice, slice_count, next_offset = read(SLICE, meter.extra_bytes, offset)
      if past_slice == slice and slice_count > 0 then
        meter.used = meter.used - min(amount, slice_count)
        meter.extra_bytes = meter.extra_bytes:sub(1, offset - 1)
          .. pack(SLICE, slice, max(0, slice_count - amount))
          .. meter.extra_bytes:sub(next_offset)
        break
      end
    end
  end
  if meter.used == 0 then meter.extra_bytes = '' end
  return amount - (used_before - meter.used)
end

-- Parses the fields that `CallResult::encode_undo_token` in script/reply.rs writes: when a
-- reservation was made, is scheduled for and was charged, the key's last void stamp then, and a bit
-- for each rule whose counter had an excess. Returns them, and the offset of the bytes that follow.
local function parse_undo_token(bytes)
  local token, offset = parsed_token, nil
  token.reserved_at, token.scheduled_at, token.charged_at, token.stamp, token.excess_mask, offset =
    read('<ddddd', bytes)
  token.admitted_at = token.charged_at
  return token, offset
end

-- Whether the reservation of `token` can return anything to the counter of meter `meter` at `time`.
local function is_returnable(meter, token, time)
  local counter = counters and meter.stored_counter or meter
  local marks = counters and meter.stored_counter and counter.marks
  if marks and marks.void_stamp and marks.void_stamp > token.stamp and marks.void_until > time then
    return false
  end
  if counter.algorithm <= LEAKY then
    return (time - token.scheduled_at) * counter.rate_steps < counter.size * counter.rate_micros
  end
  return get_tick(counter, time)
    <= get_tick(counter, token.admitted_at)
      + (counter.algorithm == SLIDING and counter.option or 0)
end

-- Refunds `amount` of an admission. `bytes` are its undo token, and each rule's balance after it.
-- `admitted_at` is set if the admission preceded its charge.
local function settle(amount, bytes, admitted_at)
  local token, balances_offset = parse_undo_token(bytes)
  token.admitted_at = admitted_at or token.admitted_at
  if lockout then load_module('shortfall')(token, amount) end
  if value == '' and not is_dirty then return end
  local conversion = counters and modules.counters.begin_update()
  for i = 1, rate_count do
    local meter = meters[i]
    local counter = meter
    if counters then counter = meter.stored_counter end
    local is_refunded = counter and is_returnable(meter, token, now)
    if
      is_refunded
      and counter.algorithm == FIXED
      and (counter.time > now or token.charged_at > now)
    then
      -- A queue may have advanced the counter past the reservation's window.
      is_refunded = get_tick(counter, counter.time) == get_tick(counter, token.charged_at)
    elseif
      is_refunded
      and counter.algorithm == LEAKY
      and token.scheduled_at > now
      and #bytes > balances_offset
    then
      -- Callers that are queued behind a delayed one keep their scheduled times.
      is_refunded = counter.used <= meter.size - read('<d', bytes, balances_offset + 8 * (i - 1))
    end
    if is_refunded then
      local remainder, had_excess = amount, floor(token.excess_mask / 2 ^ (i - 1)) % 2 == 1
      if conversion and not had_excess then
        remainder = conversion.reduce_excess(counter, remainder)
      end
      if counter.algorithm == SLIDING then
        remainder = reduce_slice(counter, get_tick(counter, token.charged_at), remainder)
      else
        remainder = reduce_level(counter, remainder)
      end
      if conversion then conversion.reduce_excess(counter, remainder) end
    end
  end
  if counters then
    modules.counters.finish_update()
  else
    is_dirty = true
  end
  raise_queue_floor()
end

-- Refunds `amount` of a reservation that the fallback admitted, and that a later request has
-- charged. `bytes` are from `FallbackSettlement::encode` in script/sync.rs: the ages of the
-- admission and the charge, and the last three fields of an undo token if they are known.
local function settle_synced(amount, bytes)
  local admission_age, charge_age, offset = read('<dd', bytes)
  local admitted_at, charged_at = clock - admission_age, clock - charge_age
  local charge_state = offset <= #bytes and bytes:sub(offset)
    or pack('<ddd', charged_at, charged_at, 0)
  settle(amount, pack('<dd', admitted_at, admitted_at) .. charge_state, admitted_at)
end

return {
  settle = settle,
  settle_synced = settle_synced,
  reduce_level = reduce_level,
  reduce_slice = reduce_slice,
  parse_undo_token = parse_undo_token,
  is_returnable = is_returnable,
}

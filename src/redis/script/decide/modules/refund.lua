-- Refunds. They act on counters under their stored rules, and convert none.

local settlement = load_module('settlement')

-- Refunds up to `amount` to each of the caller's counters, from its excess first. A refund that the
-- fallback made `age` microseconds ago skips the counters that have been reset or renewed since, as
-- a settlement does.
local function refund(amount, age)
  if amount == 0 or value == '' and not is_dirty then return end
  local conversion = counters and modules.counters.begin_update()
  local function refund_counter(counter)
    local remainder = conversion and conversion.reduce_excess(counter, amount) or amount
    if counter.algorithm ~= SLIDING then
      settlement.reduce_level(counter, remainder)
    elseif counter.partial > 0 then
      settlement.reduce_slice(counter, get_tick(counter, counter.time), remainder)
    elseif counter.extra_bytes ~= '' then
      -- Only the last slice that was used is refunded.
      settlement.reduce_slice(
        counter,
        (read(SLICE, counter.extra_bytes, #counter.extra_bytes - 15)),
        remainder
      )
    end
  end
  local token = { scheduled_at = clock - age, admitted_at = clock - age, stamp = clock - age }
  for _, meter in ipairs(meters) do
    if age == 0 or settlement.is_returnable(meter, token, now) then
      if not counters then refund_counter(meter) end
      if counters and meter.stored_counter then refund_counter(meter.stored_counter) end
      if counters and meter.predecessor then refund_counter(meter.predecessor) end
    end
  end
  if counters then
    modules.counters.finish_update()
  else
    is_dirty = true
  end
  raise_queue_floor()
end

return refund

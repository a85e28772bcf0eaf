-- Charges under fixed windows whose debt expires. The part of a charge that does not fit in the
-- window is stored as an excess, which is dropped when the window ends.

local counters_module = load_module('counters')
local conversion = counters_module.conversion

-- Returns the end of the window of `meter` that contains `now`.
local function get_window_end(meter)
  local probe = conversion.create_counter(meter.id)
  probe.time, probe.used, probe.size = now, 1, 1
  return get_time_at_level(probe, 0)
end

-- Adds `amount` tokens to the excess of `meter`. This loads every meter again, after storing their
-- changes.
local function add_overrun(meter, amount)
  if not counters then counters_module.begin_update() end
  local expires_at = max(get_window_end(meter), meter.excess and meter.excess.expires_at or 0)
  local source = { rate = meter, expires_at = expires_at, rules = {} }
  conversion.set_excess(meter, conversion.get_excess(meter) + amount, { source })
end

return add_overrun

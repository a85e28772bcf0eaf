-- Removes waiters from a key's queue.

local module = {}

-- Returns the balance that meter `meter` has now with the queue's costs deducted, where a
-- reservation has advanced it to a later time.
function module.get_present_balance(meter)
  if meter.time <= now or meter.algorithm == SLIDING then return meter.size - meter.used end
  if meter.algorithm == FIXED then
    return get_tick(meter, meter.time) == get_tick(meter, now) and meter.size - meter.used or 0
  end
  return meter.size - meter.used - ceil((meter.time - now) * meter.rate_steps / meter.rate_micros)
end

local function restore_value(earlier_value)
  value = earlier_value
  load_value()
end

-- Cancels a queued reservation that is below the queue's floor, if the calls since then have used
-- only other counters.
local function restore_unchanged_counters(token, value_before, value_after)
  local conversion, storage = load_module('counters').begin_update()
  local counters_before, counters_after =
    storage.parse_counters(value_before), storage.parse_counters(value_after)
  storage.advance_counters(counters_before)
  storage.advance_counters(counters_after)
  for _, meter in ipairs(meters) do
    local current, after =
      meter.stored_counter, storage.find_counter(counters_after, meter.counter_kind, meter.rank)
    local is_unchanged = current
      and after
      and current.id == after.id
      and current.time == after.time
      and current.used == after.used
      and current.partial == after.partial
      and current.extra_bytes == after.extra_bytes
    if not is_unchanged or not modules.settlement.is_returnable(meter, token, now) then return end
  end
  for _, meter in ipairs(meters) do
    local before = storage.find_counter(counters_before, meter.counter_kind, meter.rank)
    if before then
      conversion.convert_state(meter.stored_counter, before)
    else
      conversion.clear_state(meter.stored_counter)
    end
  end
  modules.counters.finish_update()
  raise_queue_floor()
end

-- Removes a waiter that has started, or with a `token`, has cancelled. The last in the queue is
-- refunded at once. When no waiter is left, the key returns to the queue's floor: its value after
-- the last change that is final.
function module.remove_waiter(entry, token)
  local queue_id, number, cost, start_time, value_before, after_offset = read(QUEUE_ENTRY, entry)
  local queue = waiters and waiters.id == queue_id and waiters
  local is_below_floor = not queue or number <= queue.last_final_number
  if token and lockout then load_module('shortfall')(token, cost) end
  if queue then
    queue.waiter_count, queue.total_cost, queue.scheduled_time_sum =
      queue.waiter_count - 1,
      queue.total_cost - cost,
      queue.scheduled_time_sum - (start_time - queue.started_at)
    if not token and not is_below_floor then
      queue.last_final_number, queue.floor = number, entry:sub(after_offset)
    end
    if queue.waiter_count == 0 then
      waiters = nil
      if queue.last_number > queue.last_final_number then restore_value(queue.floor) end
    elseif token and number == queue.last_number then
      queue.last_number = number - 1
      restore_value(value_before)
    end
  end
  if token and is_below_floor then
    restore_unchanged_counters(token, value_before, entry:sub(after_offset))
  end
end

-- `bytes` are an undo token and a QUEUE_ENTRY.
function module.cancel_waiter(bytes)
  local token, entry_offset = load_module('settlement').parse_undo_token(bytes)
  module.remove_waiter(bytes:sub(entry_offset), token)
end

-- Ends a queue whose waiters are all long overdue, because their nodes or their messages were lost.
-- Each counter returns to the queue's floor, and is charged for those waiters now.
function module.expire_waiters()
  local queue = waiters
  waiters = nil
  local conversion, storage = load_module('counters').begin_update()
  local floor_counters = storage.parse_counters(queue.floor)
  storage.advance_counters(floor_counters)
  for _, counter in ipairs(counters) do
    local restored = storage.find_counter(floor_counters, counter.counter_kind, counter.rank)
    if not restored and not counter.marks.derived_at then
      restored = conversion.create_counter(counter.id)
      conversion.clear_state(restored)
    end
    if restored and restored.id == counter.id then
      -- The floor may have some of the waiters' costs already, and the counter has them all.
      local is_comparable = counter.time == restored.time
        or counter.algorithm > LEAKY
          and get_tick(counter, counter.time) == get_tick(counter, restored.time)
      consume(
        restored,
        is_comparable and max(0, min(queue.total_cost, counter.used - restored.used))
          or queue.total_cost
      )
      if restored.time < counter.time or restored.used < counter.used then
        conversion.copy_state(counter, restored)
      end
    end
  end
  modules.counters.finish_update()
end

return module

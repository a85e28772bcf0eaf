-- Admits or denies a cost.

-- Evaluates the rate rules. Returns the verdict, the index of the denying rule and the wait, and
-- for a delay that can be cancelled, a QUEUE_ENTRY. If `is_charging` is set and `cost` is not 0,
-- the meters are stored under the caller's rules even after a denial.
local function decide_rates(operation, cost, max_wait, queue_id, is_charging)
  if needs_conversion and is_charging and cost > 0 then is_dirty = true end
  -- The cost is charged at `charge_time`. A leaky bucket may delay the caller further, until
  -- `start_time`.
  local charge_time, charge_rule, start_time, start_rule = now, 1, now, 1
  for i = 1, rate_count do
    local meter = meters[i]
    local time = meter.time
    if meter.used + cost > meter.size then
      time = cost > meter.size and NEVER or get_time_at_level(meter, meter.size - cost)
    end
    if time > charge_time then
      charge_time, charge_rule = time, i
    end
    if meter.algorithm == LEAKY and meter.used > 0 then
      time = max(time, get_time_at_level(meter, 0))
    end
    if time > start_time then
      start_time, start_rule = time, i
    end
  end

  local value_before
  if start_time > now then
    if charge_time == NEVER then return IMPOSSIBLE, charge_rule, 0 end
    if operation == WAIT and start_time - now > max_wait then
      return DENIED, start_rule, start_time - max_wait - clock
    end
    if charge_time > now and operation ~= WAIT then
      return DENIED, charge_rule, charge_time - clock
    end
    if max_wait > 0 and cost > 0 then
      if is_dirty then encode_value() end
      value_before, queue_end = value, charge_time
      local advance_meter = counters and modules.counters.conversion.advance_counter
        or advance_meter_to
      for i = 1, rate_count do
        advance_meter(meters[i], charge_time)
      end
    end
  end
  if operation ~= PEEK and cost > 0 then
    for i = 1, rate_count do
      consume(meters[i], cost)
    end
    is_dirty = true
    if waiters and waiters.time <= now and start_time <= now then waiters = nil end
    if waiters and not value_before then raise_queue_floor() end
  end
  if not value_before then return ADMITTED, charge_rule, start_time - now end

  encode_value()
  waiters = waiters
    or {
      id = queue_id,
      waiter_count = 0,
      total_cost = 0,
      scheduled_time_sum = now,
      started_at = now,
      last_number = 0,
      last_final_number = 0,
      floor = value_before,
      time = 0,
    }
  local queue = waiters
  queue.waiter_count, queue.last_number, queue.time =
    queue.waiter_count + 1, queue.last_number + 1, max(queue.time, start_time)
  queue.total_cost, queue.scheduled_time_sum =
    queue.total_cost + cost, queue.scheduled_time_sum + start_time - queue.started_at
  local payload = pack(
    QUEUE_ENTRY,
    queue.id,
    queue.last_number,
    cost,
    start_time,
    #value_before,
    value_before
  ) .. value
  return ADMITTED, charge_rule, start_time - now, payload
end

-- Wraps `decide_rates` for a rule list with an in-flight rule or a lock-out, or a paused key. An
-- admission with a `lease` is in flight. RENEW, RELEASE and ACQUIRE change only the leases.
local function decide_with_access_state(operation, cost, max_wait, queue_id, is_charging, lease)
  local BY_IN_FLIGHT, BY_LOCKOUT, IN_FLIGHT_RETRY = 17, 18, 1e4
  local hold_micros, locked_until, first_lease_end, last_lease_end, leases =
    meters.hold_micros, 0, NEVER, 0, ''
  if access_state then
    leases, locked_until, first_lease_end, last_lease_end =
      access_state:sub(25), read(ACCESS_STATE, access_state)
  end
  if first_lease_end <= clock then
    local kept = {}
    first_lease_end = NEVER
    for offset = 1, #leases, 16 do
      local lease_end = read('<d', leases, offset + 8)
      if lease_end > clock then
        kept[#kept + 1], first_lease_end =
          leases:sub(offset, offset + 15), min(first_lease_end, lease_end)
      end
    end
    leases = table.concat(kept)
  end

  local denied_until = max(meters.lockout_duration > 0 and locked_until or 0, pause and pause.ends_at or 0)
  local is_locked_out = denied_until > clock and operation ~= ACQUIRE
  local free_permits = meters.max_in_flight - #leases / 16
  if permit_set and hold_micros > 0 and permit_set.count >= max(1, free_permits) then
    modules.permits.count_leases()
  end
  local is_full = hold_micros > 0 and free_permits <= (permit_set and permit_set.count or 0)
  local is_inline = not permit_set
  local verdict, denying_rule, wait, payload = ADMITTED, 1, 0, nil
  if operation == RENEW or operation == RELEASE then
    local offset = 0
    repeat
      offset = leases:find(pack('<d', lease), offset + 1, true)
    until not offset or offset % 16 == 1
    if offset then
      leases, is_inline = leases:sub(1, offset - 1) .. leases:sub(offset + 16), true
    elseif permit_set and operation == RELEASE then
      modules.permits.remove_lease(lease)
    end
  elseif is_locked_out or is_full then
    if operation ~= ACQUIRE then
      verdict, denying_rule, wait = decide_rates(PEEK, cost, 0)
      wait = verdict == IMPOSSIBLE and NEVER or verdict == DENIED and wait or 0
    end
    local in_flight_wait = not is_full and 0
      or meters.max_in_flight > 0 and IN_FLIGHT_RETRY
      or NEVER
    if in_flight_wait > wait then
      denying_rule, wait = BY_IN_FLIGHT, in_flight_wait
    end
    if is_locked_out then
      denying_rule, wait = BY_LOCKOUT, max(wait, denied_until - clock)
    end
    verdict = DENIED
    if wait == NEVER then
      verdict, wait = IMPOSSIBLE, 0
    elseif operation == WAIT and wait > max_wait then
      wait = wait - max_wait
    elseif operation == WAIT then
      verdict = RETRY
    end
  elseif operation ~= ACQUIRE then
    verdict, denying_rule, wait, payload =
      decide_rates(operation, cost, max_wait, queue_id, is_charging)
    if verdict ~= ADMITTED and is_charging and meters.lockout_duration > 0 then
      local shortfall, cause = 1, ''
      for _, meter in ipairs(meters) do
        shortfall = max(shortfall, meter.used + cost - meter.size)
        if rate_count > 1 and cause == '' and meter.used + cost > meter.size then
          cause = load_module('counters').get_counter_id(meter)
        end
      end
      locked_until, wait = clock + meters.lockout_duration, max(wait, meters.lockout_duration)
      lockout = { ends_at = locked_until, started_at = clock, shortfall = shortfall, cause = cause }
    end
  end

  if verdict == ADMITTED and lease and operation ~= RELEASE then
    if is_inline or not modules.permits.add_lease(lease, clock + hold_micros, #leases / 16) then
      leases, first_lease_end =
        leases .. pack('<dd', lease, clock + hold_micros), min(first_lease_end, clock + hold_micros)
    end
    last_lease_end = max(last_lease_end, clock + hold_micros)
  end
  if access_state or locked_until > 0 or last_lease_end > 0 then
    access_state = pack(ACCESS_STATE, locked_until, first_lease_end, last_lease_end) .. leases
  end
  return verdict, denying_rule, wait, payload
end

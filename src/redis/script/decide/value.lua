-- Loads and stores the current key's value. The fast path is for a value that has exactly the
-- caller's rules.

-- Sets the meters from `value`.
local function load_value()
  while (value:byte(2) or 0) >= 254 do
    local id, _, _, _, _, _, extra_bytes, next_offset = read(RECORD, value)
    load_access_record(id, extra_bytes)
    value = value:sub(next_offset)
  end
  local bytes, offset, id, written_at, time, last_time = value, 1, nil, clock, clock, clock
  counters, needs_conversion, key_expires_at, is_dirty = nil, false, 0, false
  if rate_count == 0 and bytes ~= '' then return load_module('counters').load_counters() end
  for i = 1, rate_count do
    local meter = meters[i]
    if bytes == '' then
      meter.time, meter.used, meter.partial, meter.extra_bytes = clock, 0, 0, ''
    else
      id, key_expires_at, written_at, time, meter.used, meter.partial, meter.extra_bytes, offset =
        read(RECORD, bytes, offset)
      if id ~= meter.id or (offset > #bytes) ~= (i == rate_count) then
        if bytes:sub(1, #NO_RULE) ~= NO_RULE then return load_module('counters').load_counters() end
        -- A queue whose last scheduled time has passed has nothing to refund.
        if time + 1e6 > clock then
          local queue, floor_offset = { time = time }, nil
          queue.id, queue.waiter_count, queue.total_cost, queue.scheduled_time_sum, queue.started_at, queue.last_number, queue.last_final_number, floor_offset =
            read(WAITERS, meter.extra_bytes)
          waiters, queue.floor = queue, meter.extra_bytes:sub(floor_offset)
        end
        value = bytes:sub(offset)
        return load_value()
      end
      meter.time = time
      if time > last_time then
        last_time = time
      else
        advance_meter_to(meter, clock)
      end
    end
  end
  now, queue_end = written_at > clock and written_at or clock, last_time
end

-- Sets `value` from the meters.
local function encode_value()
  is_dirty = false
  if counters then return modules.counters.commit_meters() end
  local idle_time = queue_end
  for i = 1, rate_count do
    local meter = meters[i]
    local time = meter.used > 0 and get_time_at_level(meter, 0) or 0
    if time > idle_time then idle_time = time end
  end
  if idle_time > key_expires_at or key_expires_at == NEVER then extend_expiry(idle_time) end
  value = ''
  for i = 1, rate_count do
    local meter = meters[i]
    local id, extra_bytes = meter.id, meter.extra_bytes
    local record = pack(
      RECORD,
      #id,
      id,
      key_expires_at,
      now,
      meter.time,
      meter.used,
      meter.partial,
      #extra_bytes,
      extra_bytes
    )
    value = i > 1 and value .. record or record
  end
end

local function store_value(key)
  if is_dirty then encode_value() end
  if waiters then
    local queue = waiters
    local extra_bytes = pack(
      WAITERS,
      queue.id,
      queue.waiter_count,
      queue.total_cost,
      queue.scheduled_time_sum,
      queue.started_at,
      queue.last_number,
      queue.last_final_number
    ) .. queue.floor
    value = NO_RULE
      .. pack('<dddddHc0', key_expires_at, 0, queue.time, 0, 0, #extra_bytes, extra_bytes)
      .. value
  end
  if pause then
    local bytes = pack(PAUSE, pause.ends_at, pause.requested_at)
    value = encode_extension(PAUSE_RULE, pause.ends_at, bytes) .. value
    key_expires_at, stored_expires_at = max(key_expires_at, pause.ends_at), nil
  end
  if access_state then
    local has_leases = permit_set and modules.permits.encode_access_state() or #access_state > 24
    local locked_until, _, last_lease_end = read(ACCESS_STATE, access_state)
    local end_time = max(locked_until, has_leases and last_lease_end or 0)
    if lockout and lockout.ends_at == locked_until then
      local bytes = pack(LOCKOUT, locked_until, lockout.started_at, lockout.shortfall)
        .. lockout.cause
      value = encode_extension(LOCKOUT_RULE, locked_until, bytes) .. value
    end
    if end_time > clock then
      value = encode_extension(ACCESS_STATE_RULE, end_time, access_state) .. value
    end
    key_expires_at, stored_expires_at = max(key_expires_at, end_time), nil
  end
  if permit_set and modules.permits.update_in_place(key) or value == stored_value then return end
  has_written = true
  if key_expires_at == stored_expires_at and #value == #stored_value then
    call('SETRANGE', key, '0', value)
  elseif key_expires_at == NEVER then
    call('SET', key, value)
  else
    local ttl_millis = (key_expires_at - clock) / 1000
    call(
      'SET',
      key,
      value,
      'PX',
      format(
        '%d',
        (ttl_millis < 0 and 0 or ttl_millis > 1e15 and 1e15 or floor(ttl_millis))
          + 1
          + extra_ttl_millis
      )
    )
  end
end

-- Records a change that is not a queued reservation, so that no cancellation restores a value from
-- before it.
local function raise_queue_floor()
  if not waiters then return end
  if is_dirty then encode_value() end
  waiters.last_number = waiters.last_number + 1
  waiters.last_final_number, waiters.floor = waiters.last_number, value
end

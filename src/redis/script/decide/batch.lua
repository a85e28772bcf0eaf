-- Runs the requests, and builds the reply.

local rule_lists = {}

-- Parses the first part of the rule list in ARGV[index], which `RuleList::encode` in ../rules.rs
-- writes.
local function parse_rule_list(index)
  local bytes = ARGV[index]
  -- Queue IDs are derived from `random`.
  local random, max_in_flight, hold_micros, lockout_duration, expiring_debt_mask, permit_set_flag, rule_count, offset =
    read('<ddddHBB', bytes)
  local list = {
    bytes = bytes,
    random = random,
    max_in_flight = max_in_flight,
    hold_micros = hold_micros,
    lockout_duration = lockout_duration,
    decide = hold_micros + lockout_duration > 0 and decide_with_access_state or decide_rates,
    has_permit_set = permit_set_flag == 1,
    expiring_debt_mask = expiring_debt_mask,
  }
  for i = 1, rule_count do
    local id
    id, offset = read('<Bc0', bytes, offset)
    local meter = create_meter(id)
    list[i] = meter
    if meter.zone then
      zones = zones or {}
      zones[meter.zone], offset = read('<Hc0', bytes, offset)
    end
  end
  list.counter_info_offset, rule_lists[index] = offset, list
  return list
end

local keys, requests = KEYS, ARGV[1]
local has_permit_sets, call_number, first_offset = read(CALL, requests)
-- The value of a key that has a permit set may be long, so such a call reads each key by itself.
local values, key_index, key = has_permit_sets == 0 and call('MGET', unpack(keys)), 0, nil
local log = call_number > 0 and (values or call('MGET', keys[#keys]))[values and #keys or 1]
if log and #log > 32 then
  return redis.error_reply('FENCED the call log of this connection is closed')
end
-- After the time, a reply is a code, the wait and each rule's balance. While the key has a queue,
-- those are as of its end, and each rule's present balance follows. The payloads come after all of
-- those.
local numbers, number_count, payloads = {}, 0, {}
-- Once there are claims: the values that have been written, and whether one of the current group
-- would be denied.
local written_values, is_group_denied
local has_denied = false
for offset = first_offset, #requests, 19 do
  local operation, list_index, amount, argument = read(REQUEST, requests, offset)
  if list_index > 0 then
    if key then store_value(key) end
    if written_values then written_values[key] = value end
    key_index = key_index + 1
    key, meters, permit_set =
      keys[key_index], rule_lists[list_index] or parse_rule_list(list_index), nil
    if values then
      stored_value = written_values and written_values[key] or values[key_index] or ''
    elseif meters.has_permit_set then
      key_index = key_index + 1
      stored_value = load_module('permits').fetch_value(key, keys[key_index])
    else
      stored_value = call('MGET', key)[1] or ''
    end
    rate_count, value, waiters, access_state, lockout, pause = #meters, stored_value, nil, nil, nil, nil
    if not pcall(load_value) then
      -- The key's value is not in this script's format, so it is treated as empty.
      value, stored_value, waiters, access_state, lockout, pause = '', '', nil, nil, nil, nil
      load_value()
    end
    stored_expires_at = key_expires_at
    if permit_set then modules.permits.decode_access_state() end
    if waiters and waiters.scheduled_time_sum + 1e6 <= clock then
      load_module('queue').expire_waiters()
    end
  end

  local verdict, denying_rule, wait, payload = ADMITTED, 1, 0, nil
  local queue_id = meters.random + offset
  local decide = pause and decide_with_access_state or meters.decide
  if operation <= WAIT then
    verdict, denying_rule, wait, payload =
      decide(operation, amount, argument, queue_id, operation ~= PEEK)
  elseif operation == GET_USAGE then
    local locked_until, lease_count = access_state and read(ACCESS_STATE, access_state) or 0, 0
    for lease_offset = 33, access_state and #access_state or 0, 16 do
      if read('<d', access_state, lease_offset) > clock then lease_count = lease_count + 1 end
    end
    if permit_set and permit_set.count > 0 then
      modules.permits.count_leases()
      lease_count = lease_count + permit_set.count
    end
    payload = pack('<dd', max(0, locked_until - clock), lease_count)
    for _, meter in ipairs(meters) do
      local full_time = meter.used > 0 and get_time_at_level(meter, 0) or queue_end
      local total_usage = meter.used
      if meter.excess then
        -- Floating-point error must not round the sum up.
        total_usage = ceil(modules.conversion.get_level(meter) + meter.excess.amount - 1e-6)
      end
      payload = payload
        .. pack(
          '<ddd',
          total_usage,
          queue_end > now and meter.size or meter.used,
          full_time > now and full_time - clock or 0
        )
    end
  elseif operation == SYNC then
    -- The usage has arrived in CHARGE requests. `amount` is the remaining time of a lock-out.
    if amount > 0 then
      local old_access_state = access_state or pack(ACCESS_STATE, 0, NEVER, 0)
      access_state = pack('<d', max(clock + amount, (read('<d', old_access_state))))
        .. old_access_state:sub(9)
    end
  elseif operation == EXTEND_PAUSE then
    -- `amount` is the pause's remaining time, and `argument` is how long ago it was asked for.
    if amount > 0 then
      pause = {
        ends_at = max(clock + amount, pause and pause.ends_at or 0),
        requested_at = max(clock - argument, pause and pause.requested_at or 0),
      }
    end
  elseif operation == SETTLE_SYNCED then
    load_module('settlement').settle_synced(amount, ARGV[argument])
  elseif operation >= ENTER then
    verdict, denying_rule, wait, payload = decide_with_access_state(
      operation == ENTER and CHECK or operation,
      amount,
      1,
      queue_id,
      true,
      argument
    )
  elseif operation == CHARGE then
    -- `argument` is one rule's number, negative if the charge must leave no debt. With 0, the
    -- charge is under every rule, and has a reply. So has 256 times a mask of the rules to omit.
    local omitted_mask = max(0, floor(argument / 256))
    if omitted_mask > 0 then argument = 0 end
    for i, meter in ipairs(meters) do
      if argument == 0 and floor(omitted_mask / 2 ^ (i - 1)) % 2 == 0 or i == math.abs(argument) then
        local fitting_amount = max(0, min(amount, meter.size - meter.used))
        local has_expiring_debt = floor(meters.expiring_debt_mask / 2 ^ (i - 1)) % 2 == 1
        if argument >= 0 and has_expiring_debt and fitting_amount < amount then
          load_module('overrun')(meter, amount - fitting_amount)
        end
        consume(meter, (argument < 0 or has_expiring_debt) and fitting_amount or amount)
        is_dirty = is_dirty or amount > 0
      end
    end
    if argument ~= 0 then verdict = nil end
    -- Even an omitted rule's conversion is stored.
    is_dirty = is_dirty or omitted_mask > 0
    raise_queue_floor()
  elseif operation == EVALUATE then
    written_values, verdict = written_values or {}, nil
    is_group_denied = argument == 0 and is_group_denied
      or decide(PEEK, amount, 0) ~= ADMITTED
  elseif operation == CLAIM and is_group_denied then
    verdict, denying_rule, wait = decide(PEEK, amount, 0, queue_id, true)
    if verdict == ADMITTED then
      verdict, wait = RETRY, 0
    end
  elseif operation == CLAIM then
    verdict, denying_rule, wait, payload = decide(CHECK, amount, argument, queue_id, true)
  elseif operation == TAKE then
    for _, meter in ipairs(meters) do
      amount = min(amount, max(1, queue_end > now and 0 or meter.size - meter.used))
    end
    verdict, denying_rule, wait = decide(CHECK, amount, 0, nil, true)
    payload = pack('<d', verdict == ADMITTED and amount or 0)
  elseif operation == UNDO then
    load_module('settlement').settle(amount, ARGV[argument])
  elseif operation == REFUND then
    -- A refund or a reset that finds nothing in use would not be harmless if it were repeated after
    -- a later call.
    has_written = true
    load_module('refund')(amount, argument)
  elseif operation == RESET then
    -- `argument` is the age of a reset that the fallback has made. Such a reset keeps a later
    -- lock-out or pause.
    waiters, has_written = nil, true
    if pause and (argument == 0 or pause.requested_at <= clock - argument) then pause = nil end
    -- A lock-out that a fallback has started has no record, so its start follows from its end.
    local locked_at = lockout and lockout.started_at
      or access_state
        and meters.lockout_duration > 0
        and read(ACCESS_STATE, access_state) - meters.lockout_duration
    if argument == 0 or not locked_at or locked_at <= clock - argument then
      lockout, access_state = nil, access_state and pack('<d', 0) .. access_state:sub(9)
    end
    if value ~= '' or is_dirty then load_module('counters').reset_counters(argument) end
  elseif operation == CANCEL then
    load_module('queue').cancel_waiter(ARGV[argument])
  elseif operation == START then
    load_module('queue').remove_waiter(ARGV[argument])
  end

  if verdict then
    -- `Reply` in ../reply.rs describes the bits of the code.
    local code = verdict + (queue_end > now and 4 or 0) + denying_rule * 8
    if verdict ~= ADMITTED then
      has_denied = has_denied or operation ~= PEEK
      if access_state and read(ACCESS_STATE, access_state) > clock then code = code + 256 end
    elseif counters or queue_end > clock then
      -- The last three fields of an undo token, which otherwise are the clock and two zeros.
      local excess_mask = 0
      for i = 1, counters and rate_count or 0 do
        if meters[i].excess then excess_mask = excess_mask + 2 ^ (i - 1) end
      end
      code, payload =
        code + 512,
        pack('<ddd', queue_end, counters and last_stamp or 0, excess_mask) .. (payload or '')
    end
    if pause then
      code, payload = code + 1024, pack('<d', pause.ends_at - clock) .. (payload or '')
    end
    if payload then
      code, payloads[#payloads + 1] = code + #payload * 2048, payload
    end
    numbers[number_count + 1], numbers[number_count + 2] = code, wait
    number_count = number_count + 2
    for i = 1, rate_count do
      local meter = meters[i]
      number_count = number_count + 1
      numbers[number_count] = meter.size - meter.used
    end
    for i = 1, queue_end > now and rate_count or 0 do
      number_count = number_count + 1
      numbers[number_count] = load_module('queue').get_present_balance(meters[i])
    end
  end
end
if key then store_value(key) end
if has_written and call_number > 0 then
  local last_number, mask, last_denial_number, log_expires = 0, 0, 0, 0
  if log then
    last_number, mask, last_denial_number, log_expires = read(LOG, log)
  end
  if has_denied then last_denial_number = max(last_denial_number, call_number) end
  if call_number > last_number then
    last_number, mask = call_number, mask * 2 ^ min(call_number - last_number, 52) % 2 ^ 52 + 1
  elseif last_number - call_number < 52 then
    mask = mask + 2 ^ (last_number - call_number)
  end
  if log_expires - clock > LOG_LIFETIME / 2 then
    call('SETRANGE', keys[#keys], '0', pack('<ddd', last_number, mask, last_denial_number))
  else
    local new_log = pack(LOG, last_number, mask, last_denial_number, clock + LOG_LIFETIME)
    call('SET', keys[#keys], new_log, 'PX', format('%d', LOG_LIFETIME / 1000))
  end
end
-- `unpack` takes at most 8,000 values.
local reply = pack('<dI4', clock, number_count)
for first = 1, number_count, 4096 do
  local last = min(number_count, first + 4095)
  reply = reply .. pack('<' .. ('d'):rep(last - first + 1), unpack(numbers, first, last))
end
return reply .. table.concat(payloads)

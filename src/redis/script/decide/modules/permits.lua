-- Keeps a call's cost constant for a key that has many leases.
--
-- The first leases are in the key's ACCESS_STATE. Further ones are in its *permit set*, a sorted
-- set whose scores are their ends. A script that has no access to the set must still count them, so
-- the value has one *placeholder* lease for each. It is then laid out for updates in place, and
-- only its head is read:
--
--   head     an INDEX record, whose unused bytes give the head a fixed size, and the ordinary value
--   padding  ACCESS_STATE records of placeholders. The first `count` are live, and the rest have ended
--
-- Any other script reads that as an ordinary value, drops the INDEX, and stores the live
-- placeholders as ordinary leases.

local module = {}
-- The size of the head, the live and all placeholders, when the live ones end, when the key
-- expires, and the time that no lease in the head ends before.
local INDEX, INDEX_RULE = '<dddddd', '\252\1\1\0\0'
local RECORD_HEADER_SIZE, INDEX_SIZE, LEASE_SIZE = 48, 96, 16
local MAX_INLINE_LEASES, PLACEHOLDERS_PER_RECORD = 32, 4000
-- The bytes that the first read takes, and those by which a new head can grow.
local FIRST_READ_SIZE, HEAD_SLACK = 1024, 128
-- No lease has this ID, and no other run of eight such bytes can begin earlier.
local PLACEHOLDER_ID = '\255\255\255\255\255\255\255\255'

-- Returns the value of `key`, or its head if it is padded, and sets `permit_set`.
function module.fetch_value(key, set_key)
  local set = { key = set_key, count = 0 }
  permit_set = set
  -- GETRANGE fails on a key of another type, and under an ACL that lacks it.
  local bytes = redis.pcall('GETRANGE', key, '0', FIRST_READ_SIZE - 1)
  if type(bytes) ~= 'string' or #bytes == FIRST_READ_SIZE and bytes:sub(2, 6) ~= INDEX_RULE then
    bytes = call('MGET', key)[1] or ''
  end
  if bytes:sub(2, 6) ~= INDEX_RULE then return bytes end
  local index_length, head_size, live_count, capacity, ends_at, expires_at, first_lease_end =
    read('<H' .. INDEX:sub(2), bytes, RECORD_HEADER_SIZE - 1)
  if #bytes < head_size then bytes = call('GETRANGE', key, '0', format('%d', head_size - 1)) end
  local head = bytes:sub(RECORD_HEADER_SIZE + index_length + 1, head_size)
  -- Another script may keep the INDEX, but then moves the ACCESS_STATE before it or drops them.
  if head:sub(2, 6) ~= ACCESS_STATE_RULE then return bytes end
  set.count, set.stored_count, set.capacity, set.head_size =
    live_count, live_count, capacity, head_size
  set.ends_at, set.expires_at, set.first_lease_end = ends_at, expires_at, first_lease_end
  return head
end

local function format_time(time)
  return format('%.0f', time)
end

-- Removes the leases that have ended from the set, and counts the others. Between calls of this,
-- `count` may be too high.
function module.count_leases()
  call('ZREMRANGEBYSCORE', permit_set.key, '-inf', format_time(clock))
  permit_set.count = call('ZCARD', permit_set.key)
  -- Redis deletes an empty set, with its expiry.
  permit_set.needs_rebuild = permit_set.needs_rebuild or permit_set.count == 0
end

local function set_first_lease_end(time)
  access_state = access_state:sub(1, 8) .. pack('<d', time) .. access_state:sub(17)
end

-- Makes the loaded `access_state` those of the leases that are not in the set.
function module.decode_access_state()
  local set = permit_set
  if set.capacity then
    set_first_lease_end(set.first_lease_end)
  elseif access_state and access_state:find(PLACEHOLDER_ID, 25, true) then
    access_state = access_state:sub(1, 24)
      .. access_state:sub(25):gsub(PLACEHOLDER_ID .. '........', '')
    module.count_leases()
    -- Padding costs the other script a pass over it, so while that is in use too, the value is
    -- seldom padded.
    set.stays_inline = meters.random % 16 > 0
  end
end

-- Adds or renews `lease` in the set and returns true, unless it belongs with the `inline_count`
-- leases in the ACCESS_STATE.
function module.add_lease(lease, ends_at, inline_count)
  local set = permit_set
  if set.count == 0 and inline_count < MAX_INLINE_LEASES then return false end
  set.count = set.count + call('ZADD', set.key, format_time(ends_at), pack('<d', lease))
  has_written = true
  return true
end

function module.remove_lease(lease)
  local set = permit_set
  if set.count == 0 then return end
  call('ZADD', set.key, 'XX', '0', pack('<d', lease))
  set.count = set.count - call('ZREMRANGEBYSCORE', set.key, '-inf', format_time(clock))
  has_written = true
  if set.count <= 0 then module.count_leases() end
end

-- Prepares `access_state` to be stored with a placeholder for each lease in the set. Returns
-- whether there are any.
function module.encode_access_state()
  local set = permit_set
  local _, first_lease_end, last_lease_end = read(ACCESS_STATE, access_state)
  if
    set.count > 0
    and (
      not set.capacity
      or set.needs_rebuild
      or last_lease_end > set.ends_at
      or clock >= last_lease_end
    )
  then
    module.count_leases()
    set.needs_rebuild, set.ends_at =
      true, last_lease_end + floor(max(0, last_lease_end - clock) / 3)
    call(
      'PEXPIRE',
      set.key,
      format('%d', floor((set.ends_at - clock) / 1000) + 1 + extra_ttl_millis)
    )
  end
  if set.count == 0 then return false end
  if set.stays_inline then
    set_first_lease_end(min(first_lease_end, set.ends_at))
    access_state = access_state .. (PLACEHOLDER_ID .. pack('<d', set.ends_at)):rep(set.count)
  else
    -- This makes another script remove the placeholders that have ended before it counts.
    set.first_lease_end = first_lease_end
    set_first_lease_end(0)
  end
  return true
end

local function encode_head()
  local set = permit_set
  local index = pack(
    INDEX,
    set.head_size,
    set.count,
    set.capacity,
    set.ends_at,
    set.expires_at,
    set.first_lease_end
  )
  local extra_bytes = index .. ('\0'):rep(set.head_size - INDEX_SIZE - #value)
  return pack(
    RECORD,
    #INDEX_RULE,
    INDEX_RULE,
    key_expires_at,
    0,
    0,
    0,
    0,
    #extra_bytes,
    extra_bytes
  ) .. value
end

-- Makes the placeholders from index `first` up to `last` end at `ends_at`.
local function write_placeholders(key, first, last, ends_at)
  while first < last do
    local record_count = floor(first / PLACEHOLDERS_PER_RECORD) + 1
    local run_end = min(last, record_count * PLACEHOLDERS_PER_RECORD)
    local offset = permit_set.head_size + record_count * RECORD_HEADER_SIZE + first * LEASE_SIZE
    call(
      'SETRANGE',
      key,
      format('%d', offset),
      (PLACEHOLDER_ID .. pack('<d', ends_at)):rep(run_end - first)
    )
    first = run_end
  end
end

-- Sets `value` to a new head and padding, with as many unused placeholders as live ones.
local function build_padded_value()
  local set = permit_set
  key_expires_at = max(key_expires_at, set.ends_at)
  set.head_size, set.capacity, set.expires_at =
    INDEX_SIZE + #value + HEAD_SLACK, 2 * set.count + MAX_INLINE_LEASES, key_expires_at
  local live, unused = PLACEHOLDER_ID .. pack('<d', set.ends_at), PLACEHOLDER_ID .. pack('<d', 0)
  local parts = { encode_head() }
  for first = 0, set.capacity - 1, PLACEHOLDERS_PER_RECORD do
    local size = min(PLACEHOLDERS_PER_RECORD, set.capacity - first)
    local live_count = max(0, min(size, set.count - first))
    parts[#parts + 1] = encode_extension(
      ACCESS_STATE_RULE,
      set.ends_at,
      live:rep(live_count) .. unused:rep(size - live_count)
    )
  end
  value = table.concat(parts)
end

-- Stores `value` in the padded value of `key` and returns true, or else makes `value` what must
-- replace that.
function module.update_in_place(key)
  local set = permit_set
  if set.count == 0 or set.stays_inline then
    if set.capacity then
      stored_value, stored_expires_at = nil, nil
    end
    return false
  end
  local free_size = set.capacity and set.head_size - INDEX_SIZE - #value or -1
  if
    set.needs_rebuild
    or free_size < 0
    or free_size > FIRST_READ_SIZE
    or set.count > set.capacity
    or key_expires_at > set.expires_at
  then
    build_padded_value()
    return false
  end
  if value ~= stored_value or set.count ~= set.stored_count then
    call('SETRANGE', key, '0', encode_head())
    write_placeholders(key, set.stored_count, set.count, set.ends_at)
    write_placeholders(key, set.count, set.stored_count, 0)
    has_written = true
  end
  return true
end

return module

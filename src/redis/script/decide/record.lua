-- Helpers for records that both the fast path and the general path read or write.

-- Raises `key_expires_at` above `idle_time`. A write that does not change the expiry costs Redis a
-- third as much, so a key that is in use gets a margin.
local function extend_expiry(idle_time)
  if idle_time > key_expires_at or key_expires_at == NEVER then
    key_expires_at = idle_time + (key_expires_at > clock and idle_time - clock or 0) + 1e6
  end
end

-- Returns extension records with rule `id` and the contents `bytes`, which other scripts keep until
-- `end_time`.
local function encode_extension(id, end_time, bytes)
  if #bytes <= 65535 then
    return pack(RECORD, #id, id, key_expires_at, 0, end_time, 1, 0, #bytes, bytes)
  end
  return encode_extension(id, end_time, bytes:sub(1, 65535))
    .. encode_extension(id, end_time, bytes:sub(65536))
end

-- Sets `access_state`, `pause` or `lockout` from the `extra_bytes` of a record. The first LOCKOUT is the
-- current one.
local function load_access_record(id, extra_bytes)
  if id == ACCESS_STATE_RULE then
    access_state = (access_state or '') .. extra_bytes
  elseif id == PAUSE_RULE then
    local ends_at, requested_at = read(PAUSE, extra_bytes)
    if ends_at > clock then pause = { ends_at = ends_at, requested_at = requested_at } end
  elseif not lockout then
    local ends_at, started_at, shortfall, cause_offset = read(LOCKOUT, extra_bytes)
    if ends_at > clock then
      lockout = {
        ends_at = ends_at,
        started_at = started_at,
        shortfall = shortfall,
        cause = extra_bytes:sub(cause_offset),
      }
    end
  end
end

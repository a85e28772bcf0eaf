-- Ends a lock-out once cancellations have refunded the tokens that its denial lacked.

-- Lowers the shortfall of the `lockout` by `amount`, if the reservation of `token` contributed to
-- it.
local function reduce_shortfall(token, amount)
  if
    not access_state
    or lockout.ends_at ~= read(ACCESS_STATE, access_state)
    or token.reserved_at > lockout.started_at
  then
    return
  end
  for _, meter in ipairs(meters) do
    local is_cause = lockout.cause == ''
      or lockout.cause == load_module('counters').get_counter_id(meter)
    if is_cause and modules.settlement.is_returnable(meter, token, lockout.started_at) then
      lockout.shortfall = lockout.shortfall - amount
      if lockout.shortfall <= 0 then
        lockout, access_state = nil, pack('<d', 0) .. access_state:sub(9)
      end
      return
    end
  end
end

return reduce_shortfall

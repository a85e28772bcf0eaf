-- Windows that follow a calendar.

-- Returns the days from the Unix epoch to the first day of the month that is `index` months after
-- January 1970.
local function get_month_start(index)
  -- Counted from a March, a year ends with its leap day.
  local month = index + 1970 * 12 - 2
  local year = floor(month / 12)
  return year * 365
    + floor(year / 4)
    - floor(year / 100)
    + floor(year / 400)
    + floor((month % 12 * 153 + 2) / 5)
    - 719468
end

-- Returns the number of the window of `meter` at `time`, or if `window` is given, when that window
-- starts. `Phase` in src/rule/anchor.rs describes a meter's `phase`.
local function convert_calendar(meter, time, window)
  local days, months, phase = meter.rate_micros / 864e8, meter.months, meter.phase or 0
  local lead_days = months == 0 and days % 7 == 0 and 3 or 0
  local offsets = zones and zones[meter.zone] or pack('<dd', 0, meter.offset - lead_days * 864e8)
  local function get_window_start(number)
    local day = number * days - lead_days + phase
    if months > 0 then
      local month = number * months + floor(phase / 31)
      day = min(get_month_start(month) + phase % 31, get_month_start(month + 1) - 1)
    end
    local offset
    for index = 1, #offsets, 16 do
      local transition_time, next_offset = read('<dd', offsets, index)
      -- A midnight that is skipped or repeated uses the earlier offset.
      if offset and day * 864e8 < transition_time + max(offset, next_offset) then break end
      offset = next_offset
    end
    return day * 864e8 - offset
  end
  if window then return get_window_start(window) end
  window = floor(time / (months > 0 and months * 2629746e6 or meter.rate_micros))
  while get_window_start(window) > time do
    window = window - 1
  end
  while get_window_start(window + 1) <= time do
    window = window + 1
  end
  return window
end

return convert_calendar

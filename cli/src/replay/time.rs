//! Parses the times in logs, as nanoseconds since the Unix epoch. A time without a zone is in UTC.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::strtime;
use jiff::tz::Offset;

use crate::text::quote_bytes;

pub const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// The latest valid time, which is in the year 2255.
const MAX_TIME_NS: u64 = 9_000_000_000 * NANOS_PER_SECOND;
const ACCESS_LOG_FORMAT: &str = "%d/%b/%Y:%H:%M:%S%.f %z";
const HAPROXY_LOG_FORMAT: &str = "%d/%b/%Y:%H:%M:%S%.f";
/// The other unambiguous formats, which are tried after ISO 8601.
const OTHER_FORMATS: [&str; 3] = ["%F %T%.f %z", "%Y/%m/%d %T%.f", "%a, %d %b %Y %T %z"];

/// An inclusive range of times. `min` exceeds `max` if the range is empty.
#[derive(Clone, Copy)]
pub struct TimeRange {
    pub min: u64,
    pub max: u64,
}

/// Returns the unit of `unix_time` in nanoseconds: a second, a millisecond, a microsecond or a
/// nanosecond. Since 1973, a time in each unit has been too large to be valid in the next coarser
/// one.
fn infer_unit_ns(unix_time: u64) -> u64 {
    let mut unit_ns = NANOS_PER_SECOND;
    for exponent in [11, 14, 17] {
        if unix_time >= 10_u64.pow(exponent) {
            unit_ns /= 1000;
        }
    }
    unit_ns
}

fn parse_digit(byte: u8) -> Option<u64> {
    byte.is_ascii_digit().then(|| u64::from(byte - b'0'))
}

/// Parses `text` as a decimal Unix time in any unit, truncated to nanoseconds.
fn parse_unix_time(text: &[u8]) -> Option<u64> {
    let mut parts = text.splitn(2, |byte| b".,".contains(byte));
    let integer_digits = parts.next().filter(|digits| !digits.is_empty())?;
    let fraction_digits = parts.next().unwrap_or_default();
    let mut integer = 0_u64;
    for &byte in integer_digits {
        integer = integer.checked_mul(10)?.checked_add(parse_digit(byte)?)?;
    }
    let mut digit_weight_ns = infer_unit_ns(integer);
    let mut time_ns = integer
        .checked_mul(digit_weight_ns)
        .filter(|&time_ns| time_ns <= MAX_TIME_NS)?;
    for &byte in fraction_digits {
        digit_weight_ns /= 10;
        time_ns += parse_digit(byte)? * digit_weight_ns;
    }
    Some(time_ns)
}

/// Parses `text` as the time of a trace, in which a decimal comma is invalid. Returns nanoseconds.
pub fn parse_unix_seconds(text: &[u8]) -> Result<u64, String> {
    let time = parse_unix_time(text).filter(|_| !text.contains(&b','));
    time.ok_or_else(|| {
        format!(
            "the time {} is not in Unix seconds, such as 1700000000.25",
            quote_bytes(text)
        )
    })
}

pub fn is_in_1970(time_ns: u64) -> bool {
    time_ns < 365 * 86_400 * NANOS_PER_SECOND
}

/// Returns how many decimals `time_ns` needs as a number of seconds.
pub fn count_decimals(time_ns: u64) -> u32 {
    (0..9)
        .find(|&count| time_ns.is_multiple_of(NANOS_PER_SECOND / 10_u64.pow(count)))
        .unwrap_or(9)
}

pub struct TimeParser<'a> {
    /// The value of `--time-format`.
    format: Option<&'a str>,
    /// The last input and its result, which are cached because consecutive lines often have the
    /// same time.
    cached_text: Vec<u8>,
    cached_time_ns: Option<u64>,
}

impl<'a> TimeParser<'a> {
    pub fn new(format: Option<&'a str>) -> Self {
        Self {
            format,
            cached_text: Vec::new(),
            cached_time_ns: None,
        }
    }

    /// Returns the time in `text` in nanoseconds, or `None` if `text` is not a valid time.
    pub fn try_parse(&mut self, text: &[u8]) -> Option<u64> {
        if self.cached_text != text {
            text.clone_into(&mut self.cached_text);
            self.cached_time_ns = self.parse_uncached(text);
        }
        self.cached_time_ns
    }

    /// Returns the number of seconds to which `text`, whose value is `time_ns`, is rounded, or 0 if
    /// it has a fraction of a second.
    pub fn get_resolution(&self, time_ns: u64, text: &[u8]) -> u32 {
        if count_decimals(time_ns) > 0 {
            return 0;
        }
        if let Some(format) = self.format {
            return match strtime::parse(format, text) {
                Ok(parts) if parts.second().is_some() || parts.timestamp().is_some() => 1,
                Ok(parts) if parts.minute().is_some() => 60,
                Ok(parts) if parts.hour().is_some() => 3600,
                _ => 86_400,
            };
        }
        let has_seconds = text
            .windows(4)
            .any(|part| part[0] == b':' && part[3] == b':');
        if has_seconds || !text.contains(&b':') {
            1
        } else {
            60
        }
    }

    /// Returns the time in `text` in nanoseconds, or an error that names the expected format.
    pub fn parse(&mut self, text: &[u8]) -> Result<u64, String> {
        self.try_parse(text).ok_or_else(|| match self.format {
            Some(format) => format!("the time {} does not match --time-format {format:?}, or is not from 1970 to 2255", quote_bytes(text)),
            None => format!("the time {} is not a Unix time, or ISO 8601 with a time of day; give its --time-format, such as \"%d/%m/%Y %H:%M\"", quote_bytes(text)),
        })
    }

    fn parse_uncached(&self, text: &[u8]) -> Option<u64> {
        let convert_from_utc = |time: DateTime| Offset::UTC.to_timestamp(time).ok();
        let parse_with_format = |format: &str| {
            let parts = strtime::parse(format, text).ok()?;
            parts
                .to_timestamp()
                .ok()
                .or_else(|| convert_from_utc(parts.to_datetime().ok()?))
        };
        let time = match self.format {
            Some(format) => parse_with_format(format)?,
            None if let Some(time) = parse_unix_time(text) => return Some(time),
            None if text.get(2) == Some(&b'/') => parse_with_format(ACCESS_LOG_FORMAT)
                .or_else(|| parse_with_format(HAPROXY_LOG_FORMAT))?,
            // A date without a time of day would give all of a day's requests the same time.
            None if text.len() <= "2000-01-01".len() => return None,
            None => {
                let text = str::from_utf8(text).ok()?.trim_end_matches(" UTC");
                text.parse::<Timestamp>()
                    .ok()
                    .or_else(|| convert_from_utc(text.parse().ok()?))
                    .or_else(|| OTHER_FORMATS.into_iter().find_map(parse_with_format))?
            }
        };
        u64::try_from(time.as_nanosecond())
            .ok()
            .filter(|&time| time <= MAX_TIME_NS)
    }
}

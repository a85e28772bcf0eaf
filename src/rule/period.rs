//! Units of time, in nanoseconds.

pub(super) const NANOS_PER_MILLISECOND: u64 = 1_000_000;
const NANOS_PER_SECOND: u64 = 1000 * NANOS_PER_MILLISECOND;
pub(super) const NANOS_PER_DAY: u64 = 86_400 * NANOS_PER_SECOND;
/// The nominal length that represents a calendar month in a rule's period.
pub(super) const NANOS_PER_MONTH: u64 = 30 * NANOS_PER_DAY;

/// Each calendar unit's length in months, with its spellings.
const CALENDAR_UNITS: [(u64, &[&str]); 2] = [
    (12, &["year", "years", "y", "yr", "yrs"]),
    (1, &["month", "months", "mo", "mon", "mth"]),
];

/// Each unit's length in nanoseconds, in descending order, with its spellings. The first spelling
/// is the canonical one.
const UNITS: [(u64, &[&str]); 8] = [
    (7 * NANOS_PER_DAY, &["week", "weeks", "w", "wk"]),
    (NANOS_PER_DAY, &["day", "days", "d"]),
    (
        3600 * NANOS_PER_SECOND,
        &["h", "hr", "hrs", "hour", "hours"],
    ),
    (
        60 * NANOS_PER_SECOND,
        &["min", "m", "mins", "minute", "minutes"],
    ),
    (NANOS_PER_SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (
        NANOS_PER_MILLISECOND,
        &["ms", "msec", "millis", "millisecond", "milliseconds"],
    ),
    (
        1000,
        &[
            "us",
            "\u{b5}s",
            "\u{3bc}s",
            "usec",
            "microsecond",
            "microseconds",
        ],
    ),
    (1, &["ns", "nsec", "nanosecond", "nanoseconds"]),
];

/// Returns the nanoseconds in the unit that `word` names, in any letter case.
pub(super) fn find_unit_nanos(word: &str) -> Option<u64> {
    find_unit(&UNITS, word)
}

/// Returns the months in the calendar unit that `word` names, in any letter case.
pub(super) fn find_unit_months(word: &str) -> Option<u64> {
    find_unit(&CALENDAR_UNITS, word)
}

fn find_unit(units: &[(u64, &[&str])], word: &str) -> Option<u64> {
    let is_named = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(word));
    units
        .iter()
        .find(|(_, names)| is_named(names))
        .map(|&(length, _)| length)
}

/// Returns how many days before the Unix epoch the first window of length `period` began. The epoch
/// was a Thursday, and a week begins on Monday.
pub(super) fn get_lead_days(period: u64) -> i64 {
    if period > 0 && period.is_multiple_of(7 * NANOS_PER_DAY) {
        3
    } else {
        0
    }
}

/// Formats a `period` that is a multiple of [`NANOS_PER_MONTH`]: `month`, `3months`, `year`.
pub(super) fn format_months(period: u64) -> String {
    match period / NANOS_PER_MONTH {
        1 => "month".into(),
        12 => "year".into(),
        months => format!("{months}months"),
    }
}

/// Formats `period` in the largest unit, up to a day, that divides it: `s`, `90s`, `7day`.
pub(super) fn format_period(period: u64) -> String {
    let is_divisor =
        |length: u64| length <= NANOS_PER_DAY.min(period) && period.is_multiple_of(length);
    match UNITS.iter().find(|(length, _)| is_divisor(*length)) {
        Some(&(length, names)) if length == period => names[0].to_owned(),
        Some(&(length, names)) => format!("{}{}", period / length, names[0]),
        None => "0s".to_owned(),
    }
}

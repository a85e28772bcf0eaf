//! Calendar windows whose bounds are known.

/// Each entry is a rule's period, the UTC start of one of its windows, and that window's length in
/// hours.
pub const WINDOWS: [(&str, &str, f64); 27] = [
    ("month", "2024-02-01T00:00", 29.0 * 24.0),
    ("month", "2025-02-01T00:00", 28.0 * 24.0),
    ("month", "2100-02-01T00:00", 28.0 * 24.0),
    ("3 months", "2025-10-01T00:00", 92.0 * 24.0),
    ("year", "2028-01-01T00:00", 366.0 * 24.0),
    ("month offset +05:45", "2025-11-30T18:15", 31.0 * 24.0),
    (
        "month zone Europe/Paris",
        "2025-02-28T23:00",
        31.0 * 24.0 - 1.0,
    ),
    ("week", "2025-01-06T00:00", 168.0),
    ("week offset -08:00", "2025-01-06T08:00", 168.0),
    ("week zone America/New_York", "2025-10-27T04:00", 169.0),
    ("day zone Europe/Paris", "2025-03-29T23:00", 23.0),
    ("day zone europe/paris", "2025-10-25T22:00", 25.0),
    ("day zone Asia/Kathmandu", "2025-06-01T18:15", 24.0),
    ("day zone Australia/Lord_Howe", "2025-10-04T13:30", 23.5),
    ("month anchor 2026-08-15", "2025-01-15T00:00", 31.0 * 24.0),
    // A month that lacks the anchor's day starts a window on its last day.
    ("month anchor 2026-08-31", "2027-01-31T00:00", 28.0 * 24.0),
    ("month anchor 2026-08-31", "2027-02-28T00:00", 31.0 * 24.0),
    ("month anchor 2026-08-30", "2028-02-29T00:00", 30.0 * 24.0),
    ("year anchor 2024-02-29", "2027-02-28T00:00", 366.0 * 24.0),
    (
        "3 months anchor 2026-08-15",
        "2026-11-15T00:00",
        92.0 * 24.0,
    ),
    (
        "month zone Europe/Paris anchor 2026-08-15",
        "2027-03-14T23:00",
        31.0 * 24.0 - 1.0,
    ),
    (
        "month anchor 2026-08-15 offset -08:00 debt expires",
        "2027-02-15T08:00",
        28.0 * 24.0,
    ),
    ("week anchor 2026-08-15", "2027-01-09T00:00", 168.0),
    ("30 days anchor 2026-08-15", "2026-10-14T00:00", 720.0),
    // A skipped midnight, a repeated midnight, and the day before a skipped day.
    ("day zone America/Santiago", "2024-09-08T04:00", 23.0),
    ("day zone America/Havana", "2024-11-03T04:00", 25.0),
    ("day zone Pacific/Apia", "2011-12-29T10:00", 24.0),
];

/// Parses a UTC `time` such as `2025-01-31T23:59` to seconds since the Unix epoch.
pub fn parse_utc_seconds(time: &str) -> f64 {
    let parts: Vec<u64> = time
        .split(['-', 'T', ':'])
        .map(|part| part.parse().unwrap())
        .collect();
    let [year, month, day, hour, minute] = parts[..] else {
        panic!("time is {time:?}, expected YYYY-MM-DDTHH:MM")
    };
    let get_days_in_month = |year: u64, month: u64| match month {
        2 => {
            28 + u64::from(
                year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400)),
            )
        }
        _ => 31 - u64::from([4, 6, 9, 11].contains(&month)),
    };
    let month_lengths = (1970 * 12..year * 12 + month - 1)
        .map(|index| get_days_in_month(index / 12, index % 12 + 1));
    (((month_lengths.sum::<u64>() + day - 1) * 24 + hour) * 3600 + minute * 60) as f64
}

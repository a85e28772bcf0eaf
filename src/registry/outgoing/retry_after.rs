//! Reads a response's `Retry-After` header.

use std::time::{Duration, SystemTime};

/// The longest pause that a response can ask for.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// Returns how long a response asks its client to pause, up to 10 minutes. Returns `None` unless
/// `status` is 429 or 503, and `retry_after` is a number of seconds or a date in the future.
///
/// `retry_after` and `date` are the values of the headers `Retry-After` and `Date`, or empty. A date
/// is compared with `date` if that is valid, so the two machines' clocks need not agree.
///
/// ```
/// let pause = limitry::parse_retry_after(429, "30", "");
/// assert_eq!(pause, Some(std::time::Duration::from_secs(30)));
/// ```
pub fn parse_retry_after(status: u16, retry_after: &str, date: &str) -> Option<Duration> {
    if status != 429 && status != 503 {
        return None;
    }
    let retry_after = retry_after.trim();
    // HTTP has only whole seconds, but some servers send a fraction.
    let is_number = |byte: u8| byte.is_ascii_digit() || byte == b'.';
    let duration = if retry_after.bytes().all(is_number) {
        let seconds: f64 = retry_after.parse().ok()?;
        Duration::from_secs_f64(seconds.min(MAX_RETRY_AFTER.as_secs_f64()))
    } else {
        let now = httpdate::parse_http_date(date).unwrap_or_else(|_| SystemTime::now());
        let retry_at = httpdate::parse_http_date(retry_after).ok()?;
        retry_at.duration_since(now).ok()?.min(MAX_RETRY_AFTER)
    };
    (!duration.is_zero()).then_some(duration)
}

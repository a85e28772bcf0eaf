//! One request that was read from a log.

use super::time::NANOS_PER_SECOND;

#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// Nanoseconds since the Unix epoch.
    pub time_ns: u64,
    /// The number of seconds to which the log has rounded `time_ns`, or 0 if the time is exact.
    pub resolution_seconds: u32,
    pub key: &'a [u8],
    pub cost: u64,
}

impl Request<'_> {
    /// Returns the length of the interval in which the request arrived.
    pub fn get_interval_ns(self) -> u64 {
        u64::from(self.resolution_seconds) * NANOS_PER_SECOND
    }
}

//! A guard's and a breaker's settings.

use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::{BreakerSettings, GuardSettings, SettingsError};

use crate::options::require_zeros;
use crate::status::{Failure, Status, limitry_status, write_result};

/// The settings of a circuit breaker. Start from `limitry_guard_default_settings`.
#[repr(C)]
#[derive(Default)]
pub struct limitry_breaker_settings {
    /// The length of the rolling window of outcomes: 10 s by default, and at least 100 ms. A change
    /// resets the counts.
    pub window_ns: u64,
    /// A call that takes this long or longer is slow. With 0, the default, no call is.
    pub slow_call_ns: u64,
    /// How long the breaker stays open: 5 s by default, and at least 1 ms.
    pub open_time_ns: u64,
    /// The minimum number of calls in the window for the percentages to apply: 20 by default. With
    /// fewer, the breaker opens only after this many consecutive errors, however far apart.
    pub min_calls: u32,
    /// The percentage of errors at which the breaker opens: 50 by default, from 1 to 100.
    pub error_percent: u32,
    /// The percentage of slow calls at which the breaker opens: 100 by default, from 1 to 100.
    pub slow_percent: u32,
    /// The number of probe calls after `open_time_ns`, which must all succeed for the breaker to
    /// close: 1 by default, up to 1,000.
    pub probes: u32,
    /// Rejects every call. Takes precedence over `force_closed`.
    pub force_open: bool,
    /// Admits every call, and still records the outcomes.
    pub force_closed: bool,
    /// Must be zeros.
    pub reserved: [u64; 4],
}

/// A guard's settings. Start from `limitry_guard_default_settings`.
#[repr(C)]
#[derive(Default)]
pub struct limitry_guard_settings {
    pub breaker: limitry_breaker_settings,
    /// The timeout of a call, including its time in the queue: 1 s by default. 0 disables the
    /// timeout.
    pub timeout_ns: u64,
    /// The maximum number of concurrent calls, which is also the maximum size of the thread pool:
    /// 10 by default.
    pub max_concurrent: u32,
    /// The maximum number of submitted calls that wait for a thread: 0 by default.
    pub queue: u32,
    /// The maximum number of concurrent fallbacks: 10 by default.
    pub max_fallbacks: u32,
    /// Aligns the next field, and is never read.
    pub padding: u32,
    /// How often `limitry_guard_reserve_retry` lets a call be repeated: 0 by default, up to 100.
    pub max_retries: u32,
    /// Ignores `max_concurrent`, and finds the number of concurrent calls that gives the most
    /// successes, as a load shedder does.
    pub auto_concurrency: bool,
    /// Must be zeros.
    pub reserved: [u64; 3],
}

/// Stores in `settings` the defaults, which match Hystrix's.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_default_settings(
    settings: Option<&mut MaybeUninit<limitry_guard_settings>>,
) -> limitry_status {
    write_result(settings, || Ok(GuardSettings::default().into()))
}

pub(crate) fn to_nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn to_optional_duration(nanos: u64) -> Option<Duration> {
    (nanos > 0).then(|| Duration::from_nanos(nanos))
}

impl From<SettingsError> for Failure {
    fn from(error: SettingsError) -> Self {
        Self(Status::BadArgument, error.to_string())
    }
}

impl From<BreakerSettings> for limitry_breaker_settings {
    fn from(settings: BreakerSettings) -> Self {
        let BreakerSettings {
            min_calls,
            error_percent,
            slow_percent,
            probes,
            force_open,
            force_closed,
            ..
        } = settings;
        Self {
            window_ns: to_nanos(settings.window),
            slow_call_ns: settings.slow_call.map_or(0, to_nanos),
            open_time_ns: to_nanos(settings.open_time),
            min_calls,
            error_percent,
            slow_percent,
            probes,
            force_open,
            force_closed,
            reserved: [0; _],
        }
    }
}

impl From<GuardSettings> for limitry_guard_settings {
    fn from(settings: GuardSettings) -> Self {
        let GuardSettings {
            breaker,
            timeout,
            max_concurrent,
            queue,
            max_fallbacks,
            max_retries,
            auto_concurrency,
            ..
        } = settings;
        Self {
            breaker: breaker.into(),
            timeout_ns: timeout.map_or(0, to_nanos),
            max_concurrent,
            queue,
            max_fallbacks,
            padding: 0,
            max_retries,
            auto_concurrency,
            reserved: [0; _],
        }
    }
}

impl limitry_breaker_settings {
    pub(super) fn read(&self) -> Result<BreakerSettings, Failure> {
        require_zeros("limitry_breaker_settings", &self.reserved)?;
        let mut settings = BreakerSettings::default();
        settings.window = Duration::from_nanos(self.window_ns);
        settings.slow_call = to_optional_duration(self.slow_call_ns);
        settings.open_time = Duration::from_nanos(self.open_time_ns);
        settings.min_calls = self.min_calls;
        settings.error_percent = self.error_percent;
        settings.slow_percent = self.slow_percent;
        settings.probes = self.probes;
        settings.force_open = self.force_open;
        settings.force_closed = self.force_closed;
        Ok(settings)
    }
}

impl limitry_guard_settings {
    pub(super) fn read(&self) -> Result<GuardSettings, Failure> {
        require_zeros("limitry_guard_settings", &self.reserved)?;
        let mut settings = GuardSettings::default();
        settings.breaker = self.breaker.read()?;
        settings.timeout = to_optional_duration(self.timeout_ns);
        settings.max_concurrent = self.max_concurrent;
        settings.queue = self.queue;
        settings.max_fallbacks = self.max_fallbacks;
        settings.max_retries = self.max_retries;
        settings.auto_concurrency = self.auto_concurrency;
        Ok(settings)
    }
}

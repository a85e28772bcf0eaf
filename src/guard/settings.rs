//! The settings of breakers and guards. The defaults are those of Hystrix.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::error::SettingsError;

pub(super) const MAX_PROBES: u32 = 1000;
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);

/// The settings that determine when a breaker opens and closes. Start from [`Default::default`] and
/// assign the fields that you need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BreakerSettings {
    /// The length of the rolling window, which advances in ten steps. The default is 10 s, and the
    /// minimum is 100 ms. Changing it clears the counts.
    pub window: Duration,
    /// The minimum number of calls in the window for the breaker to open. The default is 20. With
    /// fewer calls, the breaker opens only after this many consecutive errors, however far apart.
    pub min_calls: u32,
    /// The percentage of errors at which the breaker opens, from 1 to 100. The default is 50.
    pub error_percent: u32,
    /// The latency at or above which a call counts as slow. With `None`, the default, no call is
    /// slow.
    pub slow_call: Option<Duration>,
    /// The percentage of slow calls at which the breaker opens, from 1 to 100. The default is 100.
    pub slow_percent: u32,
    /// How long the breaker stays open. The default is 5 s, and the minimum is 1 ms. If a probe is
    /// still running after this long, another probe is admitted.
    pub open_time: Duration,
    /// The number of calls that a half-open breaker admits, all of which must succeed for it to
    /// close. The default is 1, and the maximum is 1,000.
    pub probes: u32,
    /// Whether to deny every call. This takes precedence over `force_closed`.
    pub force_open: bool,
    /// Whether to admit every call. Outcomes are still counted.
    pub force_closed: bool,
}

impl Default for BreakerSettings {
    fn default() -> Self {
        Self {
            window: Duration::from_secs(10),
            min_calls: 20,
            error_percent: 50,
            slow_call: None,
            slow_percent: 100,
            open_time: Duration::from_secs(5),
            probes: 1,
            force_open: false,
            force_closed: false,
        }
    }
}

impl BreakerSettings {
    pub(crate) const MIN_WINDOW: Duration = Duration::from_millis(100);
    /// Half-open phases are distinguished by the millisecond in which they began.
    pub(crate) const MIN_OPEN_TIME: Duration = Duration::from_millis(1);
    pub(crate) const PERCENT: RangeInclusive<u32> = 1..=100;
    pub(crate) const PROBES: RangeInclusive<u32> = 1..=MAX_PROBES;

    pub(super) fn validate(&self) -> Result<(), SettingsError> {
        require_setting(
            self.window >= Self::MIN_WINDOW,
            "window",
            self.window,
            "at least 100 ms",
        )?;
        require_setting(
            Self::PERCENT.contains(&self.error_percent),
            "error_percent",
            self.error_percent,
            "1 to 100",
        )?;
        require_nonzero_duration("slow_call", self.slow_call)?;
        require_setting(
            Self::PERCENT.contains(&self.slow_percent),
            "slow_percent",
            self.slow_percent,
            "1 to 100",
        )?;
        require_setting(
            self.open_time >= Self::MIN_OPEN_TIME,
            "open_time",
            self.open_time,
            "at least 1 ms",
        )?;
        require_setting(
            Self::PROBES.contains(&self.probes),
            "probes",
            self.probes,
            "1 to 1000",
        )
    }
}

/// The settings of a guard. Start from [`Default::default`] and assign the fields that you need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuardSettings {
    /// The settings of the guard's breaker.
    pub breaker: BreakerSettings,
    /// The maximum duration of a call, including any time in the queue. The default is 1 s.
    pub timeout: Option<Duration>,
    /// The maximum number of concurrent calls, which is also the maximum number of pool threads.
    /// The default is 10. For outgoing calls, the limit applies to each host.
    pub max_concurrent: u32,
    /// Whether to ignore `max_concurrent`, and find the number of concurrent calls that gives the most
    /// successes, as a [`LoadShedder`](crate::LoadShedder) does. The default is false.
    pub auto_concurrency: bool,
    /// The maximum number of submitted calls that wait for a thread. The default is 0.
    pub queue: u32,
    /// The maximum number of concurrent fallbacks. The default is 10.
    pub max_fallbacks: u32,
    /// How often the HTTP client adapters may repeat a failed request. The default is 0, and the
    /// maximum is 100. See [`Guard::reserve_retry`](crate::Guard::reserve_retry).
    pub max_retries: u32,
}

impl Default for GuardSettings {
    fn default() -> Self {
        Self {
            breaker: BreakerSettings::default(),
            timeout: Some(DEFAULT_TIMEOUT),
            max_concurrent: 10,
            queue: 0,
            auto_concurrency: false,
            max_fallbacks: 10,
            max_retries: 0,
        }
    }
}

impl GuardSettings {
    pub(crate) const RETRIES: RangeInclusive<u32> = 0..=100;

    /// Returns the maximum number of pool threads. The bulkhead also bounds them.
    pub(super) fn get_pool_size(&self) -> u32 {
        if self.auto_concurrency {
            u32::MAX
        } else {
            self.max_concurrent
        }
    }

    pub(crate) fn validate(&self) -> Result<(), SettingsError> {
        self.breaker.validate()?;
        require_nonzero_duration("timeout", self.timeout)?;
        require_setting(
            Self::RETRIES.contains(&self.max_retries),
            "max_retries",
            self.max_retries,
            "0 to 100",
        )?;
        require_setting(
            self.max_concurrent > 0 || self.auto_concurrency,
            "max_concurrent",
            self.max_concurrent,
            "at least 1",
        )
    }
}

/// Unless `is_valid`, returns an error that names `setting`, its `value` and the `expected` range.
fn require_setting(
    is_valid: bool,
    setting: &'static str,
    value: impl Debug,
    expected: &'static str,
) -> Result<(), SettingsError> {
    if is_valid {
        return Ok(());
    }
    Err(SettingsError {
        setting,
        value: format!("{value:?}"),
        expected,
    })
}

fn require_nonzero_duration(
    setting: &'static str,
    value: Option<Duration>,
) -> Result<(), SettingsError> {
    match value {
        Some(duration) => require_setting(!duration.is_zero(), setting, duration, "more than zero"),
        None => Ok(()),
    }
}

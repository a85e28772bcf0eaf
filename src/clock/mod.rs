//! Time, as nanoseconds since the Unix epoch. It is monotonic, and anchored to the wall clock once.

mod estimator;
mod manual;
mod system;

use std::cell::Cell;
use std::time::Duration;

pub use manual::ManualClock;
pub(crate) use system::{get_monotonic_offset, read_wall_time};

/// The maximum lag of [`Clock::now`] behind [`Clock::exact_now`] on a healthy machine, in
/// nanoseconds.
pub(crate) const MAX_LAG_NANOS: u64 = 2000;

/// How often a waiter on a manual clock checks whether the clock has advanced.
const MANUAL_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The real clock, or a manual clock.
#[derive(Clone)]
pub(crate) struct Clock(Option<ManualClock>);

impl Clock {
    pub(crate) fn real() -> Self {
        system::initialize();
        Self(None)
    }

    pub(crate) fn manual(clock: &ManualClock) -> Self {
        system::initialize();
        Self(Some(clock.clone()))
    }

    /// Returns the manual clock's time, or `None` if this clock follows the real clock.
    #[inline(always)]
    pub(crate) fn get_manual_time(&self) -> Option<u64> {
        self.0.as_ref()?.get_manual_time()
    }

    /// Returns the current time, which may lag the OS clock by up to [`MAX_LAG_NANOS`].
    #[inline(always)]
    pub(crate) fn now(&self) -> u64 {
        self.get_manual_time()
            .or_else(system::estimate_time)
            .unwrap_or_else(system::read_exact_time)
    }

    /// Returns [`now`](Self::now) if that needs no function call and is not a manual time. On a
    /// machine with a usable CPU counter, the real clock nearly always returns `Some`.
    #[inline(always)]
    pub(crate) fn try_now(&self) -> Option<u64> {
        if self.get_manual_time().is_some() {
            None
        } else {
            system::estimate_time()
        }
    }

    /// Returns the time that setting a manual clock to `time` would give, or `None` if this clock
    /// follows the real clock.
    #[inline(always)]
    pub(crate) fn get_later_manual_time(&self, time: u64) -> Option<u64> {
        Some(self.get_manual_time()?.max(time).min(manual::MAX_TIME))
    }

    /// Sets a manual clock that is not running to `time`, unless it is already past `time`. Makes
    /// no function call.
    #[inline(always)]
    pub(crate) fn move_manual_time(&self, time: u64) {
        if let Some(clock) = &self.0 {
            clock.raise_to(time.min(manual::MAX_TIME));
        }
    }

    #[inline(always)]
    pub(crate) fn is_real(&self) -> bool {
        self.0.is_none()
    }

    /// For a caller that only samples the time: returns true for one call in 16 on each thread, and
    /// always for a manual clock.
    #[inline(always)]
    pub(crate) fn is_sample_due(&self) -> bool {
        thread_local!(static CALL_COUNT: Cell<u8> = const { Cell::new(0) });
        let call_count = CALL_COUNT.get().wrapping_add(1);
        CALL_COUNT.set(call_count);
        call_count.is_multiple_of(16) || !self.is_real()
    }

    /// Returns the time from the OS. This is slower than [`now`](Self::now), but no earlier reading
    /// on any thread is ahead of the result.
    pub(crate) fn exact_now(&self) -> u64 {
        self.get_manual_time()
            .unwrap_or_else(system::read_exact_time)
    }

    /// Returns how long to sleep before checking the time again, when the target time is
    /// `remaining_nanos` away.
    pub(crate) fn get_sleep_duration(&self, remaining_nanos: u64) -> Duration {
        if self.get_manual_time().is_some() {
            MANUAL_POLL_INTERVAL
        } else {
            Duration::from_nanos(remaining_nanos)
        }
    }
}

/// Converts `duration` to nanoseconds. Saturates at 584 years.
#[inline]
pub(crate) fn to_nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

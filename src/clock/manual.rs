//! A clock that the caller advances explicitly.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{system, to_nanos};
use crate::sync::{AcqRel, Acquire, AtomicU64};

/// The latest time that a meter can distinguish from a wrapped time before the Unix epoch.
pub(super) const MAX_TIME: u64 = i64::MAX as u64;

/// The stored value while the clock still follows the real clock.
const RUNNING: u64 = u64::MAX;

/// A clock for tests and replays. It starts at the Unix epoch, moves only when it is set or
/// advanced, and never moves backwards. Clones share one time. A `wait` blocks until another thread
/// has advanced the clock far enough.
///
/// ```
/// use limitry::{Limiter, ManualClock};
/// use std::time::Duration;
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::with_clock("token-bucket 1/s".parse()?, &clock);
/// assert!(limiter.check().is_allowed());
/// assert_eq!(limiter.check().retry_after(), Some(Duration::from_secs(1)));
/// clock.advance(Duration::from_secs(1));
/// assert!(limiter.check().is_allowed());
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[derive(Clone)]
// Writes release and reads acquire, so a thread that sees a time sees what was done before it.
pub struct ManualClock(Arc<AtomicU64>);

impl ManualClock {
    /// Returns a clock at the Unix epoch.
    pub fn new() -> Self {
        Self(Arc::new(AtomicU64::new(0)))
    }

    /// Returns a clock that follows the real clock until it is first set or advanced, and from then
    /// on moves only when set or advanced. Use it in a wrapper whose callers may or may not supply
    /// times.
    pub fn running() -> Self {
        Self(Arc::new(AtomicU64::new(RUNNING)))
    }

    /// Returns the time since the Unix epoch.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(
            self.get_manual_time()
                .unwrap_or_else(system::read_exact_time),
        )
    }

    /// Sets the time to `since_epoch`, unless the clock is already past that time.
    pub fn set(&self, since_epoch: Duration) {
        self.update_time(|_| to_nanos(since_epoch));
    }

    /// Advances the time by the duration `by`. The clock saturates in the year 2262.
    pub fn advance(&self, by: Duration) {
        self.update_time(|now| now.saturating_add(to_nanos(by)));
    }

    /// Sets the time to `target(now)`, clamped to the range from `now` to [`MAX_TIME`].
    fn update_time(&self, target: impl Fn(u64) -> u64) {
        let _ = self.0.try_update(AcqRel, Acquire, |stored| {
            let now = if stored == RUNNING {
                system::read_exact_time()
            } else {
                stored
            };
            Some(target(now).max(now).min(MAX_TIME)).filter(|&next| next != stored)
        });
    }

    /// [`set`](Self::set) with no function call, for a clock that is not running and a `time` that
    /// is at most [`MAX_TIME`].
    #[inline(always)]
    pub(super) fn raise_to(&self, time: u64) {
        let _ = self
            .0
            .try_update(AcqRel, Acquire, |stored| (stored < time).then_some(time));
    }

    /// Returns the stored time, or `None` if this clock still follows the real clock.
    #[inline]
    pub(super) fn get_manual_time(&self) -> Option<u64> {
        Some(self.0.load(Acquire)).filter(|&time| time != RUNNING)
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}

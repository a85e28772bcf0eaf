//! Decides whether and when a failed outgoing call is repeated.
//!
//! Each host has a budget, so that retries cannot multiply the load on a dependency that is down.
//! The budget is one word, and a retry takes effect at its one update of that.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use super::handle::Guard;
use crate::sync::{AtomicU64, Relaxed, select_size};

/// Each attempt earns one unit, and a retry costs this many. So once the initial budget is used,
/// there is one retry for every ten first attempts.
const RETRY_COST: u64 = 11;
/// The budget starts with this many retries, and never has more.
const MAX_SAVED_RETRIES: u64 = select_size(10, 1) as u64;

/// The upper bound of the first delay. Each later one doubles, up to the maximum.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A call is not repeated if its response asks for a longer wait than this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);

/// The units that retries have used and attempts have not earned back. It guards no memory, so
/// accesses are relaxed.
pub(super) struct RetryBudget(AtomicU64);

impl RetryBudget {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    #[inline]
    pub(super) fn record_attempt(&self) {
        let _ = (self.0).try_update(Relaxed, Relaxed, |used| used.checked_sub(1));
    }

    fn try_withdraw(&self) -> bool {
        let add_retry = |used: u64| {
            Some(used + RETRY_COST).filter(|&used| used <= MAX_SAVED_RETRIES * RETRY_COST)
        };
        self.0.try_update(Relaxed, Relaxed, add_retry).is_ok()
    }
}

impl Guard {
    /// Decides whether to repeat an outgoing call to `host` whose `attempt_count` attempts have
    /// failed. If so, this takes the retry from the host's budget, and returns how long to sleep
    /// first. Call it only for a call that is safe to repeat.
    ///
    /// The delay is `retry_after`, which may be zero, plus an exponential backoff with jitter. There
    /// is no retry beyond `max_retries`, if the breaker is open, if `retry_after` is over 30 s, or if
    /// the delay and an average call would not end within `time_left`.
    pub fn reserve_retry(
        &self,
        host: &str,
        attempt_count: u32,
        retry_after: Duration,
        time_left: Duration,
    ) -> Option<Duration> {
        if attempt_count > self.settings().max_retries || retry_after > MAX_RETRY_AFTER {
            return None;
        }
        let backoff = FIRST_BACKOFF
            .saturating_mul(2u32.saturating_pow(attempt_count.saturating_sub(1)))
            .min(MAX_BACKOFF);
        // Each `RandomState` has a new seed.
        let random_share = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        let delay = retry_after + backoff.mul_f64(0.5 + random_share / 2.0);

        let core = self.get_host_core(host, self.core.circuit.clock.now());
        let mean_latency = Duration::from_nanos(core.circuit.get_mean_latency());
        let may_retry = delay + mean_latency < time_left
            && !core.circuit.is_open()
            && core.retry_budget.try_withdraw();
        may_retry.then_some(delay)
    }
}

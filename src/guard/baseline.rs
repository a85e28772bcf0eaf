//! Estimates the latency of a healthy call, to distinguish a hung dependency from a caller with a
//! short deadline.
//!
//! The estimate is a moving mean of a sample of the successes: the first few, and then about one
//! per thread in each step of the breaker's window. Other successes write nothing here. The
//! estimate synchronises no memory, so its accesses are relaxed, and a race may lose a sample.

use crate::sync::Relaxed;
use crate::sync::hint::{AtomicBool, AtomicU64};

/// A call has hung once it has run for this multiple of the mean latency. For any distribution, at
/// most a third of the sampled calls take that long, which is below the default error percentage.
const HANG_LATENCY_FACTOR: u64 = 3;
/// No call counts as hung before this time, or half the timeout if that is less. Callers with short
/// deadlines see only the fastest calls succeed, and the scheduler can delay any call.
const MIN_HANG_NANOS: u64 = 50_000_000;
/// With no recent success, a call has hung after the timeout divided by this, at the latest.
const TIMEOUT_DIVISOR: u64 = 4;
/// A new sample's weight in the moving mean is the reciprocal of this.
const SAMPLE_WEIGHT_DIVISOR: u64 = 8;
/// The number of initial successes that are all sampled, so that a first call that had to connect
/// no longer skews the mean.
const INITIAL_SAMPLE_COUNT: u64 = 32;
const UNKNOWN_MEAN: u64 = u64::MAX;

pub(super) struct Baseline {
    mean_nanos: AtomicU64,
    sampled_at: AtomicU64,
    pending_sample_count: AtomicU64,
    has_seen_caller_deadline: AtomicBool,
}

impl Baseline {
    pub(super) fn new() -> Self {
        Self {
            mean_nanos: AtomicU64::new(UNKNOWN_MEAN),
            sampled_at: AtomicU64::new(0),
            pending_sample_count: AtomicU64::new(INITIAL_SAMPLE_COUNT),
            has_seen_caller_deadline: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    pub(super) fn needs_sample(&self) -> bool {
        self.pending_sample_count.load(Relaxed) > 0
    }

    /// Returns whether the next call's latency must be measured.
    #[inline(always)]
    pub(super) fn needs_timing(&self) -> bool {
        self.needs_sample() | self.has_seen_caller_deadline.load(Relaxed)
    }

    /// Adds a success that ended at `now` to the mean. If `latency_nanos` is `None`, requests that
    /// the next call be timed instead.
    #[cold]
    pub(super) fn record_sample(&self, latency_nanos: Option<u64>, now: u64) {
        let Some(latency_nanos) = latency_nanos else {
            self.pending_sample_count.fetch_max(1, Relaxed);
            return;
        };
        let mean_nanos = match self.mean_nanos.load(Relaxed) {
            UNKNOWN_MEAN => latency_nanos,
            mean_nanos => {
                mean_nanos - mean_nanos / SAMPLE_WEIGHT_DIVISOR
                    + latency_nanos / SAMPLE_WEIGHT_DIVISOR
            }
        };
        self.mean_nanos.store(mean_nanos, Relaxed);
        self.sampled_at.store(now, Relaxed);
        let _ = self
            .pending_sample_count
            .try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }

    /// Returns the mean latency of earlier successes, or 0 if there were none.
    pub(super) fn get_mean_latency(&self) -> u64 {
        match self.mean_nanos.load(Relaxed) {
            UNKNOWN_MEAN => 0,
            mean_nanos => mean_nanos,
        }
    }

    /// Returns the latency in nanoseconds after which a call has hung, or 0 if no success has been
    /// sampled.
    pub(super) fn get_hang_threshold(&self) -> u64 {
        self.get_mean_latency().saturating_mul(HANG_LATENCY_FACTOR)
    }

    /// Returns whether a call had hung when its caller's deadline ended it after `latency_nanos`. A
    /// sample is recent if it was taken at or after `window_start`.
    pub(super) fn has_hung(
        &self,
        latency_nanos: Option<u64>,
        timeout_nanos: u64,
        window_start: u64,
    ) -> bool {
        if !self.has_seen_caller_deadline.load(Relaxed) {
            self.has_seen_caller_deadline.store(true, Relaxed);
        }
        let mean_nanos = self.mean_nanos.load(Relaxed);
        let mut threshold_nanos = mean_nanos.saturating_mul(HANG_LATENCY_FACTOR);
        if mean_nanos == UNKNOWN_MEAN || self.sampled_at.load(Relaxed) < window_start {
            threshold_nanos = threshold_nanos.min(timeout_nanos / TIMEOUT_DIVISOR);
        }
        latency_nanos >= Some(threshold_nanos.max(MIN_HANG_NANOS.min(timeout_nanos / 2)))
    }
}

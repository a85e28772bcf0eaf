//! Distinguishes a bulkhead that is full of hung calls from one that is only busy.
//!
//! If a bulkhead is full and no call has started for a full timeout, every call in it has outlasted
//! that timeout. Only then does a rejection indicate that the dependency is unhealthy.
//!
//! **Invariant.** A call is recorded here before it takes its permit with release ordering. A
//! rejection has read the bulkhead with an acquire, so it sees the record of every call that fills
//! it.
//!
//! **Progress.** Lock-free. Most calls only read.

use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

/// A start is recorded only if it is this much later than the last, which saves a busy guard a
/// contended write.
const RESOLUTION_NANOS: u64 = 50_000;

pub(super) struct StallDetector {
    last_started_at: AtomicU64,
    /// Calls that hold a permit and have not started, because they are waiting for a limit.
    reserved_count: AtomicU64,
}

impl StallDetector {
    pub(super) fn new() -> Self {
        Self {
            last_started_at: AtomicU64::new(0),
            reserved_count: AtomicU64::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn record_start(&self, now: u64) {
        if now >= self.last_started_at.load(Relaxed) + RESOLUTION_NANOS {
            self.last_started_at.fetch_max(now, Relaxed);
        }
    }

    pub(super) fn add_reservation(&self) {
        self.reserved_count.fetch_add(1, Relaxed);
    }

    /// Removes a call from `reserved_count`. If the call is starting, `record_start` must be called
    /// first. The release ordering pairs with the acquire in `is_stalled`.
    pub(super) fn remove_reservation(&self) {
        self.reserved_count.fetch_sub(1, Release);
    }

    /// Returns whether every holder of a permit had run for `threshold_nanos` at the time `now`.
    pub(super) fn is_stalled(&self, now: u64, threshold_nanos: u64) -> bool {
        self.reserved_count.load(Acquire) == 0
            && now.saturating_sub(self.last_started_at.load(Relaxed)) >= threshold_nanos
    }
}

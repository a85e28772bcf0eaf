//! Keeps calls that hold a permit for very long, such as long polls and slow uploads, from using up
//! the limit.
//!
//! Under contention, time is divided into *epochs*. A call that has held its permit for a whole epoch
//! is *long*. If other calls have come and gone in that epoch, the server is working, and each long
//! call adds a permit until it ends. If none has, the server may have hung, so only one permit is
//! added, for a call that shows which is the case.
//!
//! The latency of a long call is measured only while most calls are long. Otherwise a few of them
//! would raise the mean latency, and with it the length of an epoch, until none counted as long.
//!
//! The counts are statistics, so all accesses are relaxed. The next epoch corrects an error that a
//! race has caused.

use crate::sync::Relaxed;
use crate::sync::hint::AtomicU64;

const MAX_EXTRA_PERMITS: u64 = 4096;
/// Long calls are typical once this many more of them than of other calls have recently ended.
const TYPICAL_SURPLUS: u64 = 8;

#[derive(Default)]
pub(super) struct LongCalls {
    epoch_started_at: AtomicU64,
    previous_epoch_started_at: AtomicU64,
    /// The calls in flight that started before this epoch.
    old_count: AtomicU64,
    /// The shedder's count of admitted calls at the start of this epoch.
    admitted_count: AtomicU64,
    extra_permits: AtomicU64,
    /// The end of a long call adds one, up to `TYPICAL_SURPLUS`, and that of another subtracts one.
    long_call_surplus: AtomicU64,
}

#[inline(always)]
fn decrement(count: &AtomicU64) {
    let _ = count.try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
}

impl LongCalls {
    #[inline(always)]
    pub(super) fn get_extra_permits(&self) -> u32 {
        self.extra_permits.load(Relaxed) as u32
    }

    /// Records the end of a call that was admitted at `started_at`.
    #[inline(always)]
    pub(super) fn record_release(&self, started_at: u64) {
        if started_at < self.epoch_started_at.load(Relaxed) {
            decrement(&self.old_count);
            if started_at < self.previous_epoch_started_at.load(Relaxed) {
                decrement(&self.extra_permits);
            }
        }
    }

    /// Records whether a call that has ended `is_long`, and returns whether its latency is typical.
    #[inline(always)]
    pub(super) fn record_duration(&self, is_long: bool) -> bool {
        if !is_long {
            decrement(&self.long_call_surplus);
            return true;
        }
        let increment = |surplus| (surplus < TYPICAL_SURPLUS).then_some(surplus + 1);
        (self.long_call_surplus)
            .try_update(Relaxed, Relaxed, increment)
            .is_err()
    }

    /// Starts the next epoch if this one has lasted for `epoch_nanos` at `now`, and returns whether it
    /// did. `get_counts` returns the shedder's calls in flight and its count of admitted calls.
    pub(super) fn advance_epoch(
        &self,
        now: u64,
        epoch_nanos: u64,
        get_counts: impl FnOnce() -> (u64, u64),
    ) -> bool {
        // A call that was admitted at `now` belongs to the epoch that ends.
        let start_next = |started_at: u64| {
            (started_at == 0 || now.saturating_sub(started_at) >= epoch_nanos).then_some(now + 1)
        };
        let Ok(started_at) = (self.epoch_started_at).try_update(Relaxed, Relaxed, start_next)
        else {
            return false;
        };
        self.previous_epoch_started_at.store(started_at, Relaxed);
        let (in_flight, admitted_count) = get_counts();
        let long_count = self.old_count.swap(in_flight, Relaxed).min(in_flight);
        let new_count =
            admitted_count.saturating_sub(self.admitted_count.swap(admitted_count, Relaxed));
        let has_finished_new_call = new_count > in_flight - long_count;
        let extra_permits = if has_finished_new_call {
            long_count
        } else {
            long_count.min(self.extra_permits.load(Relaxed) + 1)
        };
        self.extra_permits
            .store(extra_permits.min(MAX_EXTRA_PERMITS), Relaxed);
        true
    }
}

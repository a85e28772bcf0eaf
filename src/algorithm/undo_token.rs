//! The data about an admission that a later settlement needs in order to undo it.

use super::level::QueuePoint;

/// The position of an admission in its key's queue. The default is an unknown position.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueuePosition {
    /// The `scale_id` of the meter under which `start_level` was measured, or 0.
    pub(super) scale_id: u64,
    pub(super) decided_at: u64,
    /// The units that the key had in use before the admission, minus one if its value was marked as
    /// having reservations.
    pub(super) start_level: u64,
    /// The nanoseconds from the decision to the scheduled time.
    pub(super) delay: u64,
    /// With `end`, the part of the queue that the admission occupies. Both are set only if `delay`
    /// is above 0.
    pub(super) start: QueuePoint,
    pub(super) end: QueuePoint,
}

impl QueuePosition {
    /// Returns the nanoseconds from the decision to the scheduled time.
    #[inline(always)]
    pub(crate) fn delay(&self) -> u64 {
        self.delay
    }
}

/// The denial that starts a lock-out.
#[derive(Clone, Copy, Default)]
pub(crate) struct LockoutCause {
    /// The maximum number of tokens that any rate rule lacked.
    pub(crate) shortfall: u64,
    /// Identifies the first counter that lacked tokens, or is 0 if the plan has no other rate rule.
    pub(crate) counter_id: u64,
    /// The number of the key's last reset under that counter, or 0.
    pub(crate) reset_number: u64,
}

/// A request to refund part or all of an admission to one counter.
#[derive(Clone, Copy)]
pub(crate) struct Settlement {
    /// The tokens that were charged.
    pub(crate) cost: u64,
    /// The tokens to refund, up to `cost`.
    pub(crate) amount: u64,
    pub(crate) charged_at: u64,
    /// The last reset number that had been allocated before the charge. A reset with a higher
    /// number invalidates the settlement.
    pub(crate) reset_number: u64,
    /// Whether the key had an excess when it was charged.
    pub(crate) had_excess: bool,
    pub(crate) position: QueuePosition,
}

impl Settlement {
    pub(crate) fn get_scheduled_time(&self) -> u64 {
        self.charged_at.saturating_add(self.position.delay)
    }
}

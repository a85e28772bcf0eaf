//! The inputs and results of a call on a plan.

use crate::algorithm::{QueuePosition, Settlement};
use crate::rule::MAX_RULES;
use crate::store::Lease;
use crate::{Decision, Headers};

/// How a call consumes its cost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Consumes now, or with a leaky bucket's delay.
    Check,
    /// Consumes now or with a leaky bucket's delay, and acquires a permit under an in-flight rule.
    Enter,
    /// Consumes at the earliest available time, if that is at most `max_wait_nanos` ahead.
    Reserve { max_wait_nanos: u64 },
}

/// A set of a plan's counters, with a bit for each index.
pub(crate) type CounterMask = u16;
const _: () = assert!(MAX_RULES <= CounterMask::BITS as usize);

/// The data for returning an admission's tokens to its counters. An undo token owns no resources.
#[derive(Clone, Copy, Default)]
pub(crate) struct UndoToken {
    pub(crate) cost: u64,
    /// The time of the earliest charge, as the counters' meters count time.
    pub(super) charged_at: u64,
    pub(super) reset_number: u64,
    /// The counters that have been charged and not settled yet.
    pub(super) charged: CounterMask,
    /// The counters that were charged in an overflow bucket.
    pub(super) in_overflow: CounterMask,
    /// The charged counters that had an excess.
    pub(super) with_excess: CounterMask,
    /// The counter whose queue `position` is in: the one with the longest delay, or else the first.
    pub(super) queue_index: u8,
    pub(super) position: QueuePosition,
}

impl UndoToken {
    /// Returns a token for `cost` that has been charged to no counter.
    #[inline(always)]
    pub(crate) fn new(cost: u64) -> Self {
        Self {
            cost,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(super) fn set_charges(&mut self, charges: PartialCharges) {
        self.charged_at = charges.charged_at;
        self.reset_number = charges.reset_number;
        self.charged = charges.charged;
    }

    /// Returns the request to return `amount` to the counter with that `index`.
    pub(super) fn to_settlement(self, index: usize, amount: u64) -> Settlement {
        Settlement {
            cost: self.cost,
            amount,
            charged_at: self.charged_at,
            reset_number: self.reset_number,
            had_excess: self.with_excess & 1 << index != 0,
            position: if index == usize::from(self.queue_index) {
                self.position
            } else {
                QueuePosition::default()
            },
        }
    }
}

/// The charges that the fast path had made when it was interrupted.
#[derive(Clone, Copy)]
pub(crate) struct PartialCharges {
    pub(crate) charged_at: u64,
    pub(crate) reset_number: u64,
    pub(crate) charged: CounterMask,
}

impl PartialCharges {
    /// Returns the token that undoes these charges of `cost`.
    pub(crate) fn to_undo_token(self, cost: u64) -> UndoToken {
        let Self {
            charged_at,
            reset_number,
            charged,
        } = self;
        UndoToken {
            charged_at,
            reset_number,
            charged,
            ..UndoToken::new(cost)
        }
    }
}

/// A plan's result for a call that consumes, which may be a denial.
#[derive(Clone, Copy)]
pub(crate) struct Admission {
    pub(crate) decision: Decision,
    /// The header values, which are set only if the caller requested them.
    pub(crate) headers: Headers,
    pub(crate) undo: UndoToken,
    /// The permit that the call holds under an in-flight rule.
    pub(crate) permit: Option<Lease>,
    /// For a denial under [`Mode::Reserve`]: whether to try again after its wait, which is within
    /// the maximum.
    pub(crate) should_retry: bool,
}

impl Admission {
    /// Returns a result with `decision` that has charged nothing of `cost`.
    #[inline(always)]
    pub(crate) fn new(decision: Decision, cost: u64) -> Self {
        Self {
            decision,
            headers: Headers::default(),
            undo: UndoToken::new(cost),
            permit: None,
            should_retry: false,
        }
    }
}

//! The operations of the decision script.

use std::sync::Arc;

use super::sync::{FallbackSettlement, SyncRecord};

/// An operation that the script performs on one key. Waits are in nanoseconds.
#[derive(Clone)]
pub(in crate::redis) enum ScriptOperation {
    Check(u64),
    /// A check whose delay can be cancelled.
    Admit(u64),
    /// An `Admit` that also takes an in-flight permit, with the ID `lease`.
    Enter {
        cost: u64,
        lease: u64,
    },
    /// Takes an in-flight permit with the ID `lease`, if there is capacity. Ignores the rate rules
    /// and the lock-out.
    Acquire {
        lease: u64,
    },
    /// Extends the lease with this ID, or stores it if Redis lacks it.
    Renew(u64),
    /// Releases the lease with this ID.
    Release(u64),
    /// An `Admit` that is one of several. If they reach the script together and any would be
    /// denied, none is consumed.
    Claim(u64),
    Peek(u64),
    /// Reads the key's usage. The reply's payload is for `RuleList::parse_usage`.
    GetUsage,
    TakeUpTo(u64),
    Charge(u64),
    /// A charge that settles a reservation.
    Overrun {
        amount: u64,
        /// A bit for each rate rule that is not charged, because its debt has expired.
        expired_mask: u16,
    },
    Reserve {
        cost: u64,
        max_wait: u64,
    },
    Wait {
        cost: u64,
        max_wait: u64,
    },
    Refund(u64),
    Reset,
    Pause(PauseRequest),
    /// Removes a waiter from its queue before its scheduled time. The payload is an undo token and
    /// a queue entry.
    Cancel(ScriptPayload),
    /// Removes a waiter that starts at its scheduled time. The payload is its queue entry.
    Start(ScriptPayload),
    /// Refunds an admission that no caller will use. An undo is sent before the queued requests.
    Undo(u64, ScriptPayload),
    /// Refunds this amount of a reservation. A settlement keeps its order among the other requests.
    Settle(u64, ScriptPayload),
    /// Charges the key's usage in the ledger, and reports any lock-out that the fallback has
    /// started.
    Sync(Arc<SyncRecord>),
    /// Settles a reservation of the fallback, whose cost the request with that record has charged.
    SettleSynced(Box<FallbackSettlement>, Arc<SyncRecord>),
    /// A reset that the fallback made at `made_at` on the store's clock.
    SyncReset {
        made_at: u64,
    },
    /// A pause that the fallback has started.
    SyncPause(PauseRequest),
    /// A refund that the fallback made at `made_at` on the store's clock.
    SyncRefund {
        amount: u64,
        made_at: u64,
    },
}

/// The times of a pause, on the store's clock. Sending it late or twice does not lengthen it.
#[derive(Clone, Copy)]
pub(in crate::redis) struct PauseRequest {
    pub(in crate::redis) made_at: u64,
    pub(in crate::redis) ends_at: u64,
}

impl ScriptOperation {
    /// Returns the tokens that this operation consumes if it is admitted.
    pub(in crate::redis) fn get_cost(&self) -> u64 {
        match *self {
            Self::Check(cost)
            | Self::Admit(cost)
            | Self::Claim(cost)
            | Self::Charge(cost)
            | Self::Overrun { amount: cost, .. } => cost,
            Self::Enter { cost, .. } | Self::Wait { cost, .. } | Self::Reserve { cost, .. } => cost,
            _ => 0,
        }
    }

    /// Returns whether the call completes only after any delay, and returns header values.
    pub(in crate::redis) fn returns_headers(&self) -> bool {
        matches!(self, Self::Admit(_) | Self::Enter { .. })
    }

    /// Returns the cost, if a denial of this operation can be cached.
    pub(in crate::redis) fn get_cacheable_cost(&self) -> Option<u64> {
        (self.returns_headers() || matches!(self, Self::Check(_) | Self::Claim(_)))
            .then(|| self.get_cost())
    }

    pub(in crate::redis) fn is_lease_update(&self) -> bool {
        matches!(self, Self::Renew(_) | Self::Release(_))
    }

    pub(in crate::redis) fn is_charge(&self) -> bool {
        matches!(self, Self::Charge(_) | Self::Overrun { .. })
    }

    /// Returns whether an admission of this operation becomes a reservation.
    pub(in crate::redis) fn creates_reservation(&self) -> bool {
        matches!(self, Self::Claim(_) | Self::Reserve { .. })
    }

    /// Returns whether this operation follows from an earlier result, so that no caller waits for
    /// it.
    pub(in crate::redis) fn is_correction(&self) -> bool {
        matches!(
            self,
            Self::Cancel(_)
                | Self::Start(_)
                | Self::Undo(..)
                | Self::Settle(..)
                | Self::Overrun { .. }
                | Self::Sync(_)
                | Self::SettleSynced(..)
                | Self::SyncReset { .. }
                | Self::SyncPause(_)
                | Self::SyncRefund { .. }
        ) || self.is_lease_update()
    }

    /// Returns whether this operation must reach Redis, whatever Redis would have decided.
    pub(in crate::redis) fn is_unconditional(&self) -> bool {
        self.is_correction()
            || matches!(
                self,
                Self::Charge(_) | Self::Refund(_) | Self::Reset | Self::Pause(_)
            )
    }
}

/// Opaque bytes to or from the script, such as an undo token or a queue entry. A queue entry has a
/// reservation's index in its queue, and the key's value before and after it.
pub(in crate::redis) type ScriptPayload = Box<[u8]>;

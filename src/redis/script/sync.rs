//! The arguments of the requests that report to Redis what the fallback has done.

use std::sync::{Arc, Mutex};

use super::charge::{ChargeState, FallbackCharge};
use crate::sync::hint::AtomicBool;
use crate::sync::{Relaxed, lock};

/// Whether Redis has been charged with some usage that the fallback admitted.
#[derive(Clone, Copy, Default)]
enum SyncState {
    /// The usage is in the ledger.
    #[default]
    Unsent,
    /// The usage was sent at `sent_at` on the store's clock. `charge_state` is known once Redis has
    /// replied.
    Sent {
        sent_at: u64,
        charge_state: Option<ChargeState>,
    },
    /// Redis may never have been charged, so its reservations return nothing there.
    Void,
}

/// Shared by the request that charges Redis with usage of the fallback, and by the reservations in
/// that usage.
#[derive(Default)]
pub(in crate::redis) struct SyncRecord {
    state: Mutex<SyncState>,
    /// Whether the fallback has locked the key out too. The lock of the unsynced queue orders its
    /// accesses.
    has_lockout: AtomicBool,
}

impl SyncRecord {
    pub(in crate::redis) fn for_completed_request(
        sent_at: u64,
        charge_state: ChargeState,
    ) -> Arc<Self> {
        let state = Mutex::new(SyncState::Sent {
            sent_at,
            charge_state: Some(charge_state),
        });
        Arc::new(Self {
            state,
            ..Self::default()
        })
    }

    pub(in crate::redis) fn is_void(&self) -> bool {
        matches!(*lock(&self.state), SyncState::Void)
    }

    pub(in crate::redis) fn mark_void(&self) {
        *lock(&self.state) = SyncState::Void;
    }

    pub(in crate::redis) fn is_unsent(&self) -> bool {
        matches!(*lock(&self.state), SyncState::Unsent)
    }

    pub(in crate::redis) fn mark_unsent(&self) {
        *lock(&self.state) = SyncState::Unsent;
    }

    pub(in crate::redis) fn mark_sent(&self, sent_at: u64, charge_state: Option<ChargeState>) {
        *lock(&self.state) = SyncState::Sent {
            sent_at,
            charge_state,
        };
    }

    pub(in crate::redis) fn has_lockout(&self) -> bool {
        self.has_lockout.load(Relaxed)
    }

    pub(in crate::redis) fn add_lockout(&self) {
        self.has_lockout.store(true, Relaxed);
    }
}

/// The settlement of a reservation that the fallback admitted.
#[derive(Clone, Copy)]
pub(in crate::redis) struct FallbackSettlement {
    pub(in crate::redis) charge: FallbackCharge,
    pub(in crate::redis) cost: u64,
    /// The part of `cost` to return.
    pub(in crate::redis) amount: u64,
}

impl FallbackSettlement {
    /// Returns the bytes that the script's `settle_synced` reads. Times are ages at `now`, so this
    /// machine's clock need not agree with Redis's. `sync` has charged Redis with the reservation.
    pub(super) fn encode(&self, sync: &SyncRecord, now: u64) -> Vec<u8> {
        let (sent_at, charge_state) = match *lock(&sync.state) {
            SyncState::Sent {
                sent_at,
                charge_state,
            } => (sent_at, charge_state),
            SyncState::Unsent | SyncState::Void => (now, None),
        };
        let ages = [self.charge.charges.charged_at, sent_at]
            .map(|time| ((now.saturating_sub(time) / 1000) as f64).to_le_bytes());
        ages.iter()
            .chain(charge_state.iter().flatten())
            .flatten()
            .copied()
            .collect()
    }
}

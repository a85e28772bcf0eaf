//! The changes that a process has yet to send to Redis. On a reload, the backlog passes to the
//! replacement store.

use std::sync::Arc;

use super::fence::DoubtfulCalls;
use crate::redis::fallback::UnsyncedQueue;
use crate::sync::hint::{AtomicU64, AtomicUsize};
use crate::sync::{AcqRel, Acquire, Relaxed};

/// How long after this node's recovery the other nodes have reconnected too, and sent their
/// backlogs.
const FLEET_SYNC_NANOS: u64 = 3_000_000_000;

pub(in crate::redis::store) struct Backlog {
    pub(in crate::redis::store) unsynced: Arc<UnsyncedQueue>,
    pub(super) doubtful_calls: DoubtfulCalls,
    /// The number of open clients that send this backlog.
    client_count: AtomicUsize,
    /// The time on the store's clock at which a link last came up. It guards no memory.
    recovered_at: AtomicU64,
}

impl Backlog {
    pub(in crate::redis::store) fn new() -> Self {
        let unsynced = Arc::new(UnsyncedQueue::new());
        Self {
            unsynced,
            doubtful_calls: DoubtfulCalls::default(),
            client_count: 0.into(),
            recovered_at: 0.into(),
        }
    }

    pub(super) fn record_recovery(&self, now: u64) {
        self.recovered_at.store(now, Relaxed);
    }

    /// Returns whether Redis may still lack other nodes' backlogs at `now`.
    pub(super) fn is_fleet_syncing(&self, now: u64) -> bool {
        now.saturating_sub(self.recovered_at.load(Relaxed)) < FLEET_SYNC_NANOS
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsynced.len() == 0 && self.doubtful_calls.is_empty()
    }

    pub(in crate::redis::store) fn add_client(&self) {
        self.client_count.fetch_add(1, AcqRel);
    }

    pub(in crate::redis::store) fn remove_client(&self) {
        self.client_count.fetch_sub(1, AcqRel);
    }

    pub(in crate::redis::store) fn has_clients(&self) -> bool {
        self.client_count.load(Acquire) > 0
    }
}

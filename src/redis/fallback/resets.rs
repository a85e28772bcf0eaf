//! The resets that Redis has not confirmed, whether they are queued, in flight or in doubt.
//!
//! A change that is later found not to have run is dropped if one of these has overtaken it. It would
//! otherwise be applied after that reset.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Included};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// A key's stored name, and the sequence number of its reset.
type ResetId = (Vec<u8>, u64);

#[derive(Default)]
pub(super) struct PendingResets(Arc<Mutex<BTreeSet<ResetId>>>);

/// Keeps one reset among the pending ones, until it is dropped.
pub(super) struct PendingReset {
    resets: Arc<Mutex<BTreeSet<ResetId>>>,
    id: ResetId,
}

impl PendingResets {
    pub(super) fn add(&self, stored_key: &[u8], sequence: u64) -> PendingReset {
        let id = (stored_key.to_vec(), sequence);
        lock(&self.0).insert(id.clone());
        PendingReset {
            resets: self.0.clone(),
            id,
        }
    }

    /// Returns whether `stored_key` has a reset that was made after the change with that `sequence`
    /// number.
    pub(super) fn has_later_reset(&self, stored_key: &[u8], sequence: u64) -> bool {
        let [first, last] = [sequence, u64::MAX].map(|sequence| (stored_key.to_vec(), sequence));
        lock(&self.0)
            .range((Excluded(first), Included(last)))
            .next()
            .is_some()
    }
}

impl Drop for PendingReset {
    fn drop(&mut self) {
        lock(&self.resets).remove(&self.id);
    }
}

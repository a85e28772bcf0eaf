//! A request in a link's queue or batch, with its retry state.

use std::sync::Arc;

use redis::ServerError;

use crate::redis::fallback::{Cause, SharedRequest, UnsyncedQueue, UnsyncedUsage};
use crate::redis::script::{Batch, ScriptOperation, SyncRecord};

/// Keeps a script call to about a millisecond, during which Redis serves no other client.
pub(super) const MAX_BATCH_SIZE: usize = 256;

/// A request, and how to send it.
pub(in crate::redis::store) struct OutgoingRequest {
    pub(in crate::redis::store) request: Arc<SharedRequest>,
    /// Whether the server is importing the key's slot, so that `ASKING` must precede the call.
    pub(in crate::redis::store) needs_asking: bool,
    /// Claims with the same nonzero group ID are evaluated together. Their keys must be able to
    /// share a script call.
    pub(in crate::redis::store) group: u64,
    pub(super) attempt_count: u8,
    /// Whether the key's server has replied `NOSCRIPT`, so that the script's source must be sent.
    pub(super) needs_source: bool,
    /// Whether the key's slot is migrating. A server then rejects a call with several keys unless
    /// it has them all.
    pub(super) needs_single_key: bool,
    /// Whether the request overtakes changes of its key that are still in the unsynced queue.
    overtakes_changes: bool,
    /// The fallback's usage of the key, which is charged with this request.
    unsynced_usage: UnsyncedUsage,
}

impl From<Arc<SharedRequest>> for OutgoingRequest {
    fn from(request: Arc<SharedRequest>) -> Self {
        Self {
            request,
            needs_asking: false,
            group: 0,
            attempt_count: 0,
            needs_source: false,
            needs_single_key: false,
            overtakes_changes: false,
            unsynced_usage: UnsyncedUsage::new(),
        }
    }
}

impl OutgoingRequest {
    pub(super) fn is_undo(&self) -> bool {
        matches!(self.request.operation, ScriptOperation::Undo(..))
    }

    pub(super) fn get_sort_key(&self) -> (u64, u16, &[u8]) {
        (self.group, self.request.slot, &self.request.stored_key)
    }

    fn get_sync_record(&self) -> Option<&SyncRecord> {
        if let ScriptOperation::Sync(record) = &self.request.operation {
            Some(record)
        } else {
            None
        }
    }

    /// Marks the request as sent and attaches any unsynced usage. Returns false if it no longer
    /// needs to be sent.
    pub(super) fn prepare(&mut self) -> bool {
        let request = &self.request;
        if let ScriptOperation::SettleSynced(settlement, record) = &request.operation
            && request
                .plan
                .settle_unsynced_usage(request.key, **settlement, record)
        {
            // The request that carried the reservation's cost has failed, and has returned the cost
            // to the ledger.
            return false;
        }
        if !request.mark_sent() {
            return false;
        }
        // Usage with no `Sync` is from a local limit, or found the queue full. It is sent with a
        // caller's request, after any queued reset.
        let record = self.get_sync_record();
        if record.is_some() || !request.operation.is_correction() && !self.overtakes_changes {
            self.unsynced_usage = request.plan.take_unsynced_usage(request.key, record);
        }
        true
    }

    pub(super) fn restore_unsynced_usage(&mut self) {
        let usage = std::mem::take(&mut self.unsynced_usage);
        let request = &self.request;
        if !usage.is_empty() || self.get_sync_record().is_some() {
            request
                .plan
                .restore_unsynced_usage(request.key, &usage, self.get_sync_record());
        }
    }

    /// Ends a request that has not run, and never will.
    pub(in crate::redis::store) fn fail(mut self, cause: Cause, queue: &UnsyncedQueue) {
        if self.request.void_if_reset(queue) {
            return;
        }
        self.restore_unsynced_usage();
        self.request.fail(cause, queue);
    }

    pub(super) fn is_unconditional(&self) -> bool {
        self.request.operation.is_unconditional()
            || self.unsynced_usage.iter().any(|&amount| amount > 0)
    }

    pub(super) fn add_charges<'a>(&'a self, batch: &mut Batch<'a>) {
        for (rule_index, &amount) in self.unsynced_usage.iter().enumerate() {
            if amount > 0 {
                batch.add_charge(
                    rule_index,
                    amount,
                    self.request.plan.tables.may_charge_debt(),
                );
            }
        }
    }

    pub(super) fn has_same_key(&self, other: &Self) -> bool {
        self.request.stored_key == other.request.stored_key
    }

    pub(super) fn can_share_call(&self, other: &Self, can_mix_keys: bool) -> bool {
        (self.needs_asking, self.group == 0) == (other.needs_asking, other.group == 0)
            && self.needs_single_key == other.needs_single_key
            && if self.has_same_key(other) {
                self.request.plan.id == other.request.plan.id
            } else {
                can_mix_keys
            }
    }
}

/// Returns `requests`, each preceded by up to [`MAX_BATCH_SIZE`] changes of its key from `queue`.
pub(super) fn add_unsynced_changes(
    requests: Vec<OutgoingRequest>,
    queue: &UnsyncedQueue,
) -> Vec<OutgoingRequest> {
    if queue.len() == 0 {
        return requests;
    }
    let mut ordered = Vec::with_capacity(requests.len());
    let mut changes = Vec::new();
    for mut outgoing in requests {
        let max_count = (2 * MAX_BATCH_SIZE)
            .saturating_sub(ordered.len())
            .min(MAX_BATCH_SIZE);
        outgoing.overtakes_changes =
            !queue.take_for_key(&outgoing.request, &mut changes, max_count);
        ordered.extend(changes.drain(..).map(OutgoingRequest::from));
        if outgoing.overtakes_changes && outgoing.request.operation.is_correction() {
            queue.push(outgoing.request);
        } else {
            ordered.push(outgoing);
        }
    }
    ordered
}

/// A request that must be sent because of a reply.
pub(in crate::redis::store) enum FollowUp {
    /// The request did not run because of this error.
    Retry(OutgoingRequest, ServerError),
    /// Corrects a decision whose caller had stopped waiting.
    Correction(Arc<SharedRequest>),
}

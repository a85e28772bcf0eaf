//! A permit in Redis. A lease expires after its rule's hold time, so the permits of a node that
//! dies are released.
//!
//! A lease has a random ID, so releasing it late or twice releases no other. A renewal also stores
//! a lease that Redis lacks, as after an outage.

use std::sync::Arc;

use super::node::Node;
use super::renewal::Renewal;
use crate::redis::fallback::{NodePermit, SharedRequest};
use crate::redis::script::{ScriptOperation, generate_random};
use crate::{Decision, Source};

pub(super) struct Lease {
    node: Arc<Node>,
    request: Arc<SharedRequest>,
    id: u64,
    is_denied_by_redis: bool,
    renewal: Option<Renewal>,
    _node_permit: Option<NodePermit>,
}

/// Returns a random ID that a double holds exactly, and that is larger than any time in
/// microseconds.
pub(super) fn generate_lease_id() -> u64 {
    generate_random() >> 12 | 1 << 52
}

impl Lease {
    /// Returns the lease that `request` acquires, if it acquires one.
    pub(super) fn for_request(node: &Arc<Node>, request: &Arc<SharedRequest>) -> Option<Self> {
        let (ScriptOperation::Enter { lease: id, .. } | ScriptOperation::Acquire { lease: id }) =
            request.operation
        else {
            return None;
        };
        Some(Self {
            node: node.clone(),
            request: request.clone(),
            id,
            is_denied_by_redis: false,
            renewal: None,
            _node_permit: request.plan.count_permit(request.key),
        })
    }

    /// Returns the lease, which is renewed from now on, if its request's `decision` is an
    /// admission.
    pub(super) fn activate(mut self, decision: Decision) -> Option<Self> {
        if !decision.is_allowed() {
            self.is_denied_by_redis = decision.source() == Source::Redis;
            return None;
        }
        let node = self.node.clone();
        let request = self.request.clone();
        let id = self.id;
        let is_stored = decision.source() == Source::Redis;
        let hold_nanos = request
            .plan
            .rule_list
            .in_flight
            .map_or(0, |(_, rule)| rule.period);
        // A flush waits for this ticket, and then for that of the first renewal, which stores the
        // lease.
        let mut ticket = (!is_stored).then(|| node.store.get_unsynced_queue().open_ticket());
        self.renewal = Some(Renewal::start(hold_nanos, is_stored, move || {
            // A store that a reload has closed passes its corrections to the one that replaces it.
            let can_submit =
                node.store.get_down_cause(request.slot).is_none() || node.store.is_closed();
            if can_submit {
                node.store
                    .submit_correction(&request, ScriptOperation::Renew(id));
                drop(ticket.take());
            }
            can_submit
        }));
        Some(self)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked child does not release its parent's lease.
        let Some(was_renewed) = self.renewal.as_ref().map_or(Some(false), Renewal::stop) else {
            return;
        };
        if was_renewed || (self.request.has_been_sent() && !self.is_denied_by_redis) {
            self.node
                .store
                .submit_correction(&self.request, ScriptOperation::Release(self.id));
        }
    }
}

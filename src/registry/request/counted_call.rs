//! A named limit's pending call, which is counted when it ends.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;

use crate::key::KeyHash;
use crate::limiter::query::{Batches, PendingCall, Progress};
use crate::memory::pin;
use crate::registry::state::entry::Entry;
use crate::registry::state::outcome_counters::CallOutcome;
use crate::registry::state::stored_key::StoredKey;
use crate::{Decision, Headers, Query};

/// A pending call on a named limit. The call ends early if its key is blocked when it is polled.
pub(crate) struct CountedCall {
    /// `None` once the call has ended.
    pub(crate) query: Option<Query>,
    pub(crate) entry: Arc<Entry>,
    pub(crate) plan_number: usize,
    /// In shadow mode: the tokens that the caller is granted.
    pub(crate) shadow_grant: Option<u64>,
    pub(crate) key_hash: KeyHash,
    pub(crate) counted_key: StoredKey,
    /// The key as the caller gave it, if it is an address.
    pub(crate) address: Option<IpAddr>,
}

pub(crate) fn create_blocked_query() -> Query {
    Query::with_headers(Decision::BLOCKED, Headers::BLOCKED)
}

impl CountedCall {
    fn count_outcome(&self, outcome: CallOutcome) {
        let entry = &self.entry;
        let pin = pin();
        let current = entry.current.get(&pin);
        entry.count_unknown_plan(current, self.plan_number, &pin);
        entry.count_outcome(
            current.get_plan_entry(self.plan_number),
            outcome,
            self.key_hash,
            || self.counted_key.clone(),
            &pin,
        );
    }
}

impl PendingCall<'static> for CountedCall {
    fn step(&mut self, waker: &Waker, may_block: bool) -> Progress<'static> {
        if self.entry.is_blocked(self.key_hash, self.address) {
            self.query = None;
            self.count_outcome(CallOutcome::Blocked);
            return Progress::Break(create_blocked_query());
        }
        let decision = self
            .query
            .as_mut()
            .expect("a ready query takes no more steps")
            .step(waker, may_block);
        decision.map_break(|decision| {
            self.count_outcome(CallOutcome::from_decision(
                decision,
                self.shadow_grant.is_some(),
            ));
            let mut query = self
                .query
                .take()
                .expect("the query was present for this step");
            query.notify_on_remote_release(&self.entry.permit_waiters, self.key_hash);
            match self.shadow_grant {
                Some(granted) => query.into_shadow(granted),
                None => query,
            }
        })
    }

    fn add_to_batch(&mut self, batches: &mut Batches) {
        if let Some(query) = &mut self.query {
            query.add_to_batch(batches);
        }
    }
}

impl Drop for CountedCall {
    fn drop(&mut self) {
        if self.query.is_some() {
            self.count_outcome(CallOutcome::Cancelled);
        }
    }
}

//! A reservation that Redis or the fallback has admitted.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::call::{CallOptions, SharedCall};
use super::node::NodePlan;
use crate::Query;
use crate::engine::general::has_debt_expired;
use crate::key::KeyHash;
use crate::limiter::reservation::RemoteReservation;
use crate::redis::fallback::SharedRequest;
use crate::redis::script::{CallResult, FallbackSettlement, ScriptOperation};

pub(super) struct SharedReservation {
    /// An overrun is charged under this plan's current rules.
    node_plan: NodePlan,
    /// The request's plan identifies the counters that were charged, so unused tokens are refunded
    /// under that plan.
    request: Arc<SharedRequest>,
    /// Has a payload for as long as Redis counts the reservation among the key's waiters.
    result: CallResult,
    /// When the delay ends on the store's clock, or 0 if there is none.
    ready_at: u64,
    /// The time from which the tokens may be used, on the store's clock.
    scheduled_at: u64,
    /// The key as the caller gave it, if it is an address.
    address: Option<IpAddr>,
}

impl SharedReservation {
    pub(super) fn new(
        node_plan: NodePlan,
        request: Arc<SharedRequest>,
        result: CallResult,
        address: Option<IpAddr>,
    ) -> Self {
        let clock = node_plan.node.store.get_clock();
        let (ready_at, scheduled_at) = match result.decision.wait {
            0 => (0, clock.now()),
            wait => {
                let ready_at = clock.exact_now().saturating_add(wait);
                (ready_at, ready_at)
            }
        };
        Self {
            node_plan,
            request,
            result,
            ready_at,
            scheduled_at,
            address,
        }
    }

    /// If `actual` exceeds the reserved cost, makes the overrun use the plan that `find_plan`
    /// returns for the key and address.
    pub(super) fn select_overrun_plan(
        &mut self,
        actual: u64,
        find_plan: impl FnOnce(KeyHash, Option<IpAddr>) -> Option<NodePlan>,
    ) {
        if actual > self.result.consumed
            && let Some(node_plan) = find_plan(self.request.key, self.address)
            // The request's stored key has the prefix of the limit that made it.
            && node_plan.node.prefix == self.node_plan.node.prefix
        {
            self.leave_queue();
            self.node_plan = node_plan;
        }
    }

    fn send_correction(&self, correction: ScriptOperation) {
        self.node_plan
            .node
            .send_correction(&self.request, correction);
    }

    /// Notifies Redis that the reservation is no longer waiting. Its tokens stay consumed.
    fn leave_queue(&mut self) {
        if let Some(payload) = self.result.payload.take() {
            self.send_correction(ScriptOperation::Start(payload));
        }
    }

    fn charge_overrun(&self, amount: u64) {
        let node = &self.node_plan.node;
        let plan = self.node_plan.get_plan();
        let has_expired =
            |rule| has_debt_expired(rule, self.scheduled_at, || node.store.get_clock().now());
        let rate_rules = plan.rules.iter().filter(|rule| rule.is_rate());
        let expired_mask =
            rate_rules.rfold(0, |mask, &rule| mask << 1 | u16::from(has_expired(rule)));
        let overrun = ScriptOperation::Overrun {
            amount,
            expired_mask,
        };
        let request = self.request.create_follow_up(plan, overrun.clone());
        match node.store.get_down_cause(request.slot) {
            Some(cause) => _ = node.fall_back(&request, &overrun, cause),
            None => node.send_correction(&request, overrun),
        }
    }

    fn return_tokens(&self, amount: u64) {
        let Some(charge) = self.result.fallback_charge else {
            return self.send_correction(self.result.create_settlement(amount));
        };
        let settlement = FallbackSettlement {
            charge,
            cost: self.result.consumed,
            amount,
        };
        if let Some(correction) = self.request.settle_fallback_admission(settlement) {
            self.send_correction(correction);
        }
    }
}

impl RemoteReservation for SharedReservation {
    fn poll(&mut self) -> Option<Duration> {
        let clock = self.node_plan.node.store.get_clock();
        let remaining_nanos = self.ready_at.saturating_sub(clock.exact_now());
        if remaining_nanos > 0 {
            return Some(clock.get_sleep_duration(remaining_nanos));
        }
        self.leave_queue();
        None
    }

    fn start_usage(&self) -> Query {
        let request = self
            .request
            .create_follow_up(self.node_plan.get_plan(), ScriptOperation::GetUsage);
        SharedCall::start(&self.node_plan, request, CallOptions::default())
    }

    fn settle(mut self: Box<Self>, actual: u64) {
        // A reservation may be settled long after its scheduled time, when Redis has no record of
        // it as a waiter.
        let is_overdue = matches!(self.request.operation, ScriptOperation::Reserve { .. })
            && self.node_plan.node.store.get_clock().exact_now() >= self.ready_at;
        if actual == 0
            && !is_overdue
            && let Some(cancellation) = self.result.take_cancellation()
        {
            return self.send_correction(cancellation);
        }
        self.leave_queue();
        let cost = self.result.consumed;
        if actual > cost {
            self.charge_overrun(actual - cost);
        } else if actual < cost {
            self.return_tokens(cost - actual);
        }
    }
}

impl Drop for SharedReservation {
    fn drop(&mut self) {
        self.leave_queue();
    }
}

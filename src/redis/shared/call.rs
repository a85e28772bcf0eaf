//! A call to Redis, which sends its request, waits for the result or the deadline, and then waits
//! out any delay.

use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::lease::Lease;
use super::node::NodePlan;
use super::reservation::SharedReservation;
use crate::limiter::Permit;
use crate::limiter::query::{Batches, Holdings, PendingCall, Progress};
use crate::redis::fallback::{Cause, RequestOutcome, SharedRequest};
use crate::redis::script::{CallResult, ScriptOperation};
use crate::redis::store::StoreBatch;
use crate::{Decision, Headers, Query, Reservation, RuleUsage};

/// A waiter that the fallback has denied checks at least this often whether Redis has recovered.
const MAX_RETRY_NANOS: u64 = 1_000_000_000;

/// What a call needs besides its request.
#[derive(Clone, Copy, Default)]
pub(super) struct CallOptions {
    /// The key as the caller gave it, if it is an address.
    pub(super) address: Option<IpAddr>,
    /// Whether an admission's query keeps its reservation and permit after any delay.
    pub(super) is_entering: bool,
}

pub(super) struct SharedCall {
    node_plan: NodePlan,
    request: Arc<SharedRequest>,
    options: CallOptions,
    stage: Stage,
    /// The call's in-flight lease, until the call has its decision.
    lease: Option<Lease>,
    /// The clock's time after which a wait is denied.
    wait_deadline: u64,
}

enum Stage {
    Unsent,
    Sent {
        deadline: Instant,
    },
    /// The call has reserved nothing, and retries at `retry_at` on the store's clock.
    Retrying {
        retry_at: u64,
    },
    /// The call is admitted, and this query waits out its delay.
    Delayed(Box<Query>),
    Finished,
}

impl SharedCall {
    /// Returns the query for `request`, which sends nothing until it is polled.
    pub(super) fn start(
        node_plan: &NodePlan,
        request: Arc<SharedRequest>,
        options: CallOptions,
    ) -> Query {
        let node = &node_plan.node;
        let wait_deadline = match request.operation {
            ScriptOperation::Wait { max_wait, .. } => {
                node.store.get_clock().exact_now().saturating_add(max_wait)
            }
            _ => 0,
        };
        let mut call = Self {
            node_plan: node_plan.clone(),
            lease: Lease::for_request(node, &request),
            request,
            options,
            stage: Stage::Unsent,
            wait_deadline,
        };
        // A claim must consume nothing until the other claims have been evaluated.
        if !matches!(call.request.operation, ScriptOperation::Claim(_))
            && let Some(cause) = node.store.get_down_cause(call.request.slot)
            && let Some(ready) =
                call.handle_result(node.fall_back(&call.request, &call.request.operation, cause))
        {
            return ready;
        }
        Query::pending(call)
    }

    /// Returns the ready query, unless the call has to sleep first.
    fn handle_result(&mut self, result: CallResult) -> Option<Query> {
        if result.should_retry && matches!(self.request.operation, ScriptOperation::Wait { .. }) {
            let now = self.node_plan.node.store.get_clock().exact_now();
            let retry_at = now.saturating_add(result.decision.wait.min(MAX_RETRY_NANOS));
            self.stage = Stage::Retrying { retry_at };
            return None;
        }
        let query = self.create_query(result);
        if query.decision().is_none() {
            self.stage = Stage::Delayed(Box::new(query));
            return None;
        }
        self.stage = Stage::Finished;
        Some(query)
    }

    fn create_query(&mut self, result: CallResult) -> Query {
        let operation = &self.request.operation;
        let decision = result.decision;
        let lease = self.lease.take().and_then(|lease| lease.activate(decision));
        let headers = if operation.returns_headers() {
            self.request.plan.get_headers(decision)
        } else {
            Headers::default()
        };
        let create_holdings = |result| {
            let node_plan = self.node_plan.clone();
            let request = self.request.clone();
            let remote = SharedReservation::new(node_plan, request, result, self.options.address);
            Holdings {
                permit: lease.map_or(Permit::None, |lease| Permit::Remote(Box::new(lease))),
                ..Holdings::new(Reservation::remote(decision, remote))
            }
        };
        match operation {
            ScriptOperation::GetUsage => {
                let rule_list = &self.request.plan.rule_list;
                let parse = |payload| rule_list.parse_usage(payload, result.time * 1000);
                match result.payload.as_deref().and_then(parse) {
                    Some(mut usage) => {
                        if result.pause_nanos > 0 {
                            RuleUsage::add_pause(&mut usage, result.pause_nanos);
                        }
                        Query::from_usage(usage, decision.source())
                    }
                    None => Query::ready(decision),
                }
            }
            ScriptOperation::TakeUpTo(_) => Query::from_grant(decision, result.consumed),
            _ if !decision.is_allowed() => Query::with_headers(decision, headers),
            ScriptOperation::Claim(_)
            | ScriptOperation::Reserve { .. }
            | ScriptOperation::Acquire { .. } => {
                Query::from_holdings(create_holdings(result), headers)
            }
            ScriptOperation::Wait { .. }
            | ScriptOperation::Admit(_)
            | ScriptOperation::Enter { .. } => {
                Query::from_reservation(create_holdings(result), headers, self.options.is_entering)
            }
            _ => Query::ready(decision),
        }
    }

    /// Starts the store's timeout, and returns its deadline.
    fn start_timeout(&mut self) -> Instant {
        let deadline = Instant::now() + self.node_plan.node.store.get_timeout();
        self.stage = Stage::Sent { deadline };
        deadline
    }
}

impl PendingCall<'static> for SharedCall {
    fn step(&mut self, waker: &Waker, may_block: bool) -> Progress<'static> {
        loop {
            let node = &self.node_plan.node;
            let request = &self.request;
            let result = match self.stage {
                Stage::Unsent => {
                    let deadline = self.start_timeout();
                    let store = &self.node_plan.node.store;
                    store.submit(self.request.clone(), may_block.then_some(deadline));
                    continue;
                }
                Stage::Sent { deadline } => {
                    let outcome = match request.poll(waker) {
                        Some(outcome) => outcome,
                        None => match deadline.saturating_duration_since(Instant::now()) {
                            remaining if remaining.is_zero() => request.abandon(),
                            remaining => return Progress::Continue(remaining),
                        },
                    };
                    match outcome {
                        RequestOutcome::Completed(result) => result,
                        RequestOutcome::Failed(cause) => {
                            node.store.record_failure(cause, request.slot);
                            node.fall_back(request, &request.operation, cause)
                        }
                    }
                }
                Stage::Retrying { retry_at } => {
                    let now = node.store.get_clock().exact_now();
                    if now < retry_at {
                        return Progress::Continue(
                            node.store.get_clock().get_sleep_duration(retry_at - now),
                        );
                    }
                    let max_wait = self.wait_deadline.saturating_sub(now);
                    let operation = ScriptOperation::Wait {
                        cost: request.operation.get_cost(),
                        max_wait,
                    };
                    // While Redis may have counted the request, only the fallback is tried again.
                    if !request.may_have_run() {
                        self.request =
                            request.create_follow_up(self.node_plan.get_plan(), operation);
                        self.stage = Stage::Unsent;
                        continue;
                    }
                    node.fall_back(request, &operation, Cause::Deadline)
                }
                Stage::Delayed(ref mut query) => {
                    return query
                        .step(waker, may_block)
                        .map_break(|decision| mem::replace(&mut **query, Query::ready(decision)));
                }
                Stage::Finished => unreachable!("a ready query takes no more steps"),
            };
            if let Some(ready) = self.handle_result(result) {
                return Progress::Break(ready);
            }
        }
    }

    fn add_to_batch(&mut self, batches: &mut Batches) {
        if let Stage::Unsent = self.stage {
            self.start_timeout();
            batches
                .get_batch::<StoreBatch>()
                .add(&self.node_plan.node.store, self.request.clone());
        }
    }
}

impl Drop for SharedCall {
    fn drop(&mut self) {
        let request = &self.request;
        match (&self.stage, &request.operation) {
            // A pause takes effect when it is started, as it does in the other backends.
            (Stage::Sent { .. }, _) | (Stage::Unsent, ScriptOperation::Pause(_)) => {}
            _ => return,
        }
        match (request.abandon(), &request.operation) {
            // A charge is for a cost that has been incurred, so it is not cancelled.
            (RequestOutcome::Failed(_), &ScriptOperation::Charge(amount)) => {
                let result = CallResult {
                    consumed: amount,
                    ..Decision::UNLIMITED.into()
                };
                request.record_fallback_result(
                    &result,
                    &self.node_plan.node.store.get_unsynced_queue(),
                );
            }
            // The reason for a pause does not end with its caller's wait.
            (RequestOutcome::Failed(_), ScriptOperation::Pause(_)) => {
                let queue = self.node_plan.node.store.get_unsynced_queue();
                request.record_fallback_result(&Decision::UNLIMITED.into(), &queue);
            }
            (RequestOutcome::Failed(_), _) | (_, ScriptOperation::Charge(_)) => {}
            (RequestOutcome::Completed(result), _) => {
                if let Some(rollback) = SharedRequest::create_rollback(result) {
                    self.node_plan.node.send_correction(request, rollback);
                }
            }
        }
    }
}

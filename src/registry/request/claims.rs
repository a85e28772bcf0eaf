//! Implements a named limit's claims, for [`check_all`](crate::check_all) and batches.

use crate::engine;
use crate::limiter::query::Holdings;
use crate::limiter::{LimitHandle, Permit, PreparedClaim};
use crate::memory::pin;
use crate::registry::state::outcome_counters::CallOutcome;
use crate::registry::state::plan::with_local_counters;
use crate::{Decision, Headers, Key, Limit, Operation, Query, Reason, Reservation};

impl LimitHandle for Limit {
    fn start_operation(&self, key: Key<'_>, operation: Operation) -> Query {
        self.start(key, operation)
    }

    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    fn prepare_claim(&self, key: Key<'_>, cost: u64) -> PreparedClaim {
        let pin = pin();
        let request = self.resolve_request(key, &pin);
        if !request.current.policy.settings.is_defined {
            return PreparedClaim::Bypassed(Decision::UNKNOWN_LIMIT);
        }
        if !request.is_enforced() {
            let is_blocked = request.bypass == Some(CallOutcome::Blocked);
            return PreparedClaim::Bypassed(if is_blocked {
                Decision::BLOCKED
            } else {
                Decision::UNLIMITED
            });
        }
        #[cfg(feature = "redis")]
        if let Some(limiter) = request.plan.as_shared() {
            return PreparedClaim::Remote(limiter.start_claim(
                request.counted_key,
                request.key_hash,
                cost,
            ));
        }
        PreparedClaim::Local
    }

    fn find_claim_denial(&self, key: Key<'_>, cost: u64) -> Option<Decision> {
        let pin = pin();
        let request = self.resolve_request(key, &pin);
        if let Some(denial) = request.find_pause_denial(Operation::Check(cost)) {
            return Some(denial.decision);
        }
        with_local_counters!(request.plan, counters => {
            engine::find_claim_denial(counters, request.key_hash, cost)
        })?
    }

    fn commit_claim(
        &self,
        key: Key<'_>,
        cost: u64,
        takes_permit: bool,
    ) -> Option<Holdings<'static>> {
        let pin = pin();
        let request = self.resolve_request(key, &pin);
        if !request.plan.is_local() && !request.plan.is_unlimited() {
            // A reload has moved the limit to Redis since the claim was prepared. Admitting it
            // would count nothing.
            return Some(Holdings::new(Reservation::empty(
                Decision::denied(0, Some(1)).with_reason(Reason::Unavailable),
            )));
        }
        let admission = request
            .find_pause_denial(Operation::Check(cost))
            .or_else(|| {
                with_local_counters!(request.plan, counters => {
                    engine::consume_claim(counters, request.key_hash, cost, takes_permit)
                })
            })?;
        Some(Holdings {
            reservation: self.to_reservation(&request.to_key_result(admission), key, 0),
            owner: Some(self.get_shared_owner()),
            permit: Permit::from_owner(admission.permit, request.key_hash, || {
                self.get_shared_owner()
            }),
        })
    }

    #[cfg(feature = "redis")]
    fn start_remote_permit(&self, key: Key<'_>) -> Option<Query> {
        let pin = pin();
        let request = self.resolve_request(key, &pin);
        let limiter = request
            .plan
            .as_shared()
            .filter(|_| request.plan.has_in_flight_rule)?;
        Some(limiter.start_lease(request.counted_key, request.key_hash))
    }

    fn count_claim(&self, key: Key<'_>, decision: Decision) {
        self.count_outcome(key, CallOutcome::from_decision(decision, false));
    }

    fn has_plain_headers(&self) -> bool {
        Limit::has_plain_headers(self)
    }

    fn is_blocked(&self, key: Key<'_>) -> bool {
        self.resolve_request(key, &pin()).bypass == Some(CallOutcome::Blocked)
    }

    fn get_headers(&self, key: Key<'_>, decision: Decision) -> Headers {
        if decision.reason() == Some(Reason::Blocked) {
            return Headers::BLOCKED;
        }
        self.resolve_request(key, &pin()).plan.get_headers(decision)
    }
}

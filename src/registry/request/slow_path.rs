//! A named limit's slow path. A call is resolved once, to a key hash and a plan, and then run in
//! any mode.

use std::borrow::Cow;
use std::net::IpAddr;

use super::counted_call::{CountedCall, create_blocked_query};
use super::fast_path::PlanMiss;
use crate::engine::fast::Miss;
use crate::engine::pause::deny_paused;
use crate::engine::{self, Admission, FastCall};
use crate::key::KeyHash;
use crate::limiter::reservation::{Backing, LocalReservation, Route};
use crate::memory::{Pin, pin};
use crate::registry::fork_lock::run_without_forks;
use crate::registry::state::backend::Backend;
use crate::registry::state::entry::{ActivePolicy, PlanEntry};
use crate::registry::state::layouts::NO_LAYOUT;
use crate::registry::state::outcome_counters::CallOutcome;
use crate::registry::state::plan::{Plan, PlanCounters, with_local_counters};
use crate::registry::state::stored_key::StoredKey;
use crate::sync::{Relaxed, lock};
use crate::{Decision, Key, Limit, Mode, Operation, Query, Reservation, RuleUsage, Source};

/// A call on one key, resolved under the active policy.
pub(crate) struct Request<'a> {
    limit: &'a Limit,
    pin: &'a Pin,
    pub(crate) current: &'a ActivePolicy,
    plan_entry: &'a PlanEntry,
    /// The key's override, or the plan that the caller has selected.
    pub(crate) plan: Cow<'a, Plan>,
    pub(crate) counted_key: Key<'a>,
    pub(crate) key_hash: KeyHash,
    /// The key as the caller gave it, if it is an address.
    address: Option<IpAddr>,
    /// How the call is counted, if the mode or a list decides it.
    pub(crate) bypass: Option<CallOutcome>,
}

/// The engine's result for one key.
#[derive(Clone, Copy)]
pub(crate) struct KeyResult {
    pub(crate) admission: Admission,
    pub(crate) key_hash: KeyHash,
    /// The layout of the counters that were evaluated, or [`NO_LAYOUT`].
    pub(crate) layout_id: u32,
}

impl KeyResult {
    /// Returns the result of a plan with no counters, which is unlimited.
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self {
            admission: Admission::new(Decision::UNLIMITED, 0),
            key_hash: KeyHash::default(),
            layout_id: NO_LAYOUT,
        }
    }
}

/// Returns whether the outcome of `operation` is in the limit's statistics.
#[inline(always)]
pub(crate) fn is_counted(operation: Operation) -> bool {
    !matches!(
        operation,
        Operation::Peek(_)
            | Operation::Charge(_)
            | Operation::Refund(_)
            | Operation::Reset
            | Operation::Usage
    )
}

impl Request<'_> {
    /// Returns whether the rules decide this call, and their decision is enforced.
    pub(crate) fn is_enforced(&self) -> bool {
        self.bypass.is_none() && self.current.policy.settings.mode == Mode::Enforce
    }

    pub(crate) fn count_outcome(&self, outcome: CallOutcome) {
        let entry = &self.limit.entry;
        entry.count_unknown_plan(self.current, self.limit.plan_number, self.pin);
        entry.count_outcome(
            self.plan_entry,
            outcome,
            self.key_hash,
            || StoredKey::new(self.counted_key),
            self.pin,
        );
    }

    /// Returns the denial of `operation` if the key is paused on this machine.
    pub(crate) fn find_pause_denial(&self, operation: Operation) -> Option<Admission> {
        let pause_nanos = self.current.pauses.get_pause_nanos(self.key_hash)?;
        with_local_counters!(self.plan, counters => {
            deny_paused(counters, self.key_hash, operation, pause_nanos)
        })?
    }

    /// Runs `operation` after the fast path's `miss`, if the plan has counters on this machine.
    pub(crate) fn run_locally(&self, operation: Operation, miss: Miss) -> Option<KeyResult> {
        if let Some(denial) = self.find_pause_denial(operation) {
            return Some(self.to_key_result(denial));
        }
        let admission = with_local_counters!(self.plan, counters => {
            engine::run_after_miss(counters, self.key_hash, operation, miss)
        })?;
        if let Backend::Process(tables) = &self.current.policy.backend {
            tables.run_maintenance();
        }
        Some(self.to_key_result(admission))
    }

    pub(crate) fn to_key_result(&self, mut admission: Admission) -> KeyResult {
        admission.decision = admission.decision.with_default_index();
        KeyResult {
            admission,
            key_hash: self.key_hash,
            layout_id: self.plan.layout_id,
        }
    }

    /// Starts `operation` under the plan's rules, whatever the mode.
    fn start_under_rules(&self, key: Key<'_>, operation: Operation, miss: Miss) -> Query {
        #[cfg(feature = "redis")]
        if let Some(limiter) = self.plan.as_shared() {
            return limiter.start_hashed(self.counted_key, self.key_hash, self.address, operation);
        }
        if operation == Operation::Usage {
            let mut usage = self.plan.get_local_usage(self.key_hash);
            if let Some(pause_nanos) = self.current.pauses.get_pause_nanos(self.key_hash)
                && !usage.is_empty()
            {
                RuleUsage::add_pause(&mut usage, pause_nanos);
            }
            return Query::from_usage(usage, Source::Local);
        }
        match self.run_locally(operation, miss) {
            Some(result) => self.limit.to_query(&result, key, operation),
            None => Query::from_grant(Decision::UNLIMITED, get_max_grant(operation)),
        }
    }

    /// Returns a plan of `limit` for an operation that applies to the key under all of them.
    #[cfg(feature = "redis")]
    pub(super) fn find_any_shared_plan(
        &self,
        limit: &crate::redis::SharedLimit,
    ) -> crate::SharedLimiter {
        let plans = [&*self.plan]
            .into_iter()
            .chain(self.current.policy.get_plans());
        let limiter = plans.filter_map(Plan::as_shared).next().cloned();
        // With only custom rules, the limit has no plan in Redis.
        limiter.unwrap_or_else(|| limit.with_unused_rule())
    }

    /// Starts a reset of the key under every plan.
    fn start_reset(&self, key: Key<'_>) -> Query {
        let policy = &self.current.policy;
        #[cfg(feature = "redis")]
        if let Backend::Redis(limit) = &policy.backend {
            return self.find_any_shared_plan(limit).start_hashed(
                self.counted_key,
                self.key_hash,
                self.address,
                Operation::Reset,
            );
        }
        policy.reset_local_counters(self.key_hash);
        self.current.pauses.clear_pause(self.key_hash);
        if let Backend::Host(_) = policy.backend
            && self.limit.entry.has_custom_layouts.load(Relaxed)
        {
            for plan in run_without_forks(|| lock(&self.limit.entry.custom_layouts).list_plans()) {
                plan.reset_local_key(self.key_hash);
            }
        }
        self.start_under_rules(key, Operation::Reset, Miss::General)
    }
}

/// Returns the tokens that `operation` is granted if no rule applies.
fn get_max_grant(operation: Operation) -> u64 {
    if let Operation::TakeUpTo(max_cost) = operation {
        max_cost
    } else {
        0
    }
}

impl Limit {
    /// Returns the override for a key, or else this handle's plan. Returns `None` if there is no
    /// space for the template of its custom rules.
    #[inline(always)]
    pub(super) fn find_key_plan<'a>(
        &self,
        current: &'a ActivePolicy,
        key_hash: KeyHash,
        address: Option<IpAddr>,
    ) -> Option<Cow<'a, Plan>> {
        match (
            current.policy.find_override(key_hash, address),
            &self.custom_rules,
        ) {
            (Some(plan), _) => Some(Cow::Borrowed(plan)),
            (None, None) => Some(Cow::Borrowed(
                &current.get_plan_entry(self.plan_number).plan,
            )),
            (None, Some(rules)) => self.create_custom_plan(current, rules).map(Cow::Owned),
        }
    }

    pub(crate) fn resolve_request<'a>(&'a self, key: Key<'a>, pin: &'a Pin) -> Request<'a> {
        let current = self.get_current(pin);
        let policy = &current.policy;
        let plan_entry = current.get_plan_entry(self.plan_number);
        let address = key.address();
        let (counted_key, key_hash) = policy.hash_key(key);
        let mut bypass = policy.find_bypass(key_hash, address);
        let plan = self
            .find_key_plan(current, key_hash, address)
            .unwrap_or_else(|| {
                bypass = bypass.or(Some(CallOutcome::Blocked));
                Cow::Owned(Plan::new(&[], PlanCounters::Unlimited))
            });
        Request {
            limit: self,
            pin,
            current,
            plan_entry,
            plan,
            counted_key,
            key_hash,
            address,
            bypass,
        }
    }

    /// Starts `operation` for `key`, after the fast path's `miss`.
    #[inline(never)]
    pub(crate) fn start_after_miss(
        &self,
        key: Key<'_>,
        operation: Operation,
        miss: PlanMiss,
    ) -> Query {
        let cost = FastCall::new(operation).map_or(0, |call| call.cost);
        let miss = self.roll_back_miss(key, cost, miss);
        let pin = pin();
        let request = self.resolve_request(key, &pin);
        let settings = &request.current.policy.settings;
        let max_grant = get_max_grant(operation);
        let is_shadow = settings.mode == Mode::Shadow;
        if let Some(outcome) = request.bypass.filter(|_| is_counted(operation)) {
            request.count_outcome(outcome);
        }
        let operation = match (operation, request.bypass) {
            _ if !settings.is_defined => return Query::ready(Decision::UNKNOWN_LIMIT),
            (Operation::Reset, _) => return request.start_reset(key),
            (Operation::Refund(_) | Operation::Usage, _)
            | (Operation::Charge(_), Some(CallOutcome::Blocked)) => operation,
            (_, Some(CallOutcome::WouldRefuse)) => {
                return Query::from_grant(Decision::BLOCKED.to_shadow(), max_grant);
            }
            (_, Some(CallOutcome::Blocked)) => return create_blocked_query(),
            (_, Some(_)) => return Query::from_grant(Decision::UNLIMITED, max_grant),
            (Operation::Peek(_), _) if is_shadow => return Query::ready(Decision::UNLIMITED),
            // In shadow mode no call is delayed.
            (Operation::Enter(cost), _) if is_shadow && request.plan.can_delay => {
                Operation::Check(cost)
            }
            (Operation::Admit(cost) | Operation::Wait { cost, .. }, _) if is_shadow => {
                Operation::Check(cost)
            }
            _ => operation,
        };

        let mut query = request.start_under_rules(key, operation, miss);
        query.notify_on_remote_release(&self.entry.permit_waiters, request.key_hash);
        match query.decision() {
            _ if !is_counted(operation) => query,
            Some(decision) => {
                request.count_outcome(CallOutcome::from_decision(decision, is_shadow));
                if is_shadow {
                    query.into_shadow(max_grant)
                } else {
                    query
                }
            }
            None => Query::pending(CountedCall {
                query: Some(query),
                entry: self.entry.clone(),
                plan_number: self.plan_number,
                shadow_grant: is_shadow.then_some(max_grant),
                key_hash: request.key_hash,
                counted_key: StoredKey::new(request.counted_key),
                address: request.address,
            }),
        }
    }

    #[inline(always)]
    fn get_route(&self, result: &KeyResult, key: Key<'_>) -> Route {
        Route {
            plan_number: self.plan_number as u32,
            layout_id: result.layout_id,
            address: key.address(),
        }
    }

    /// Returns the reservation for a `result` on `key` that has no delay, and is not retried.
    #[inline(always)]
    pub(crate) fn to_final_reservation(&self, result: &KeyResult, key: Key<'_>) -> Reservation {
        let Admission { decision, undo, .. } = result.admission;
        if !decision.is_allowed() || result.layout_id == NO_LAYOUT {
            return Reservation::empty(decision);
        }
        let local = LocalReservation::new(
            self.entry.owner_id,
            result.key_hash,
            self.get_route(result, key),
            undo,
        );
        Reservation {
            decision,
            backing: Backing::Local(local),
        }
    }

    /// Returns the reservation for any `result` on `key`. A denial retries for up to
    /// `max_wait_nanos`.
    #[inline(always)]
    pub(crate) fn to_reservation(
        &self,
        result: &KeyResult,
        key: Key<'_>,
        max_wait_nanos: u64,
    ) -> Reservation {
        if result.admission.decision.wait == 0 {
            return self.to_final_reservation(result, key);
        }
        let entry = &self.entry;
        let route = self.get_route(result, key);
        Reservation::local(
            &result.admission,
            entry.owner_id,
            result.key_hash,
            route,
            max_wait_nanos,
            &entry.clock,
        )
    }

    #[inline(always)]
    pub(crate) fn to_query(&self, result: &KeyResult, key: Key<'_>, operation: Operation) -> Query {
        let get_reservation = |max_wait_nanos| self.to_reservation(result, key, max_wait_nanos);
        Query::from_admission(
            &result.admission,
            operation,
            result.key_hash,
            get_reservation,
            || self.get_shared_owner(),
        )
    }
}

//! Settles, polls and releases what a named limit has admitted, under the policy that is active at
//! that time.
//!
//! Unused tokens are refunded to the counters that were charged. An overrun or a retry uses the
//! key's current plan.

use std::borrow::Cow;
use std::net::IpAddr;
use std::time::Duration;

use crate::engine::pause::deny_paused_cost;
use crate::engine::{self, Admission, general};
use crate::key::KeyHash;
#[cfg(feature = "redis")]
use crate::limiter::reservation::RemoteReservation;
use crate::limiter::reservation::{LocalReservation, ReservationOwner, Route};
use crate::memory::pin;
use crate::registry::fork_lock::run_without_forks;
use crate::registry::state::custom_layouts::is_custom_layout;
use crate::registry::state::entry::{ActivePolicy, Entry};
use crate::registry::state::outcome_counters::CallOutcome;
use crate::registry::state::plan::{Plan, with_local_counters};
use crate::store::Lease;
use crate::store::table::release_permit;
use crate::sync::lock;
use crate::{Decision, Limit, RuleUsage};

impl ActivePolicy {
    /// Returns `custom_plan`, or else the plan that `route` has selected.
    #[inline(always)]
    fn get_selected_plan<'a>(&'a self, route: &Route, custom_plan: Option<&'a Plan>) -> &'a Plan {
        custom_plan.unwrap_or_else(|| &self.get_plan_entry(route.plan_number as usize).plan)
    }
}

impl Entry {
    pub(crate) fn is_blocked(&self, key_hash: KeyHash, address: Option<IpAddr>) -> bool {
        self.current
            .get(&pin())
            .policy
            .find_bypass(key_hash, address)
            == Some(CallOutcome::Blocked)
    }

    /// Returns a plan with the counters that a reservation with that `route` was charged to, unless
    /// it can return nothing. In each function here, `custom_plan` is the custom rules of the handle
    /// that the reservation was given to, if that has any.
    #[inline(always)]
    fn find_charged_plan<'a>(
        &self,
        current: &'a ActivePolicy,
        route: &Route,
        custom_plan: Option<&'a Plan>,
    ) -> Option<Cow<'a, Plan>> {
        let selected_plan = current.get_selected_plan(route, custom_plan);
        if selected_plan.layout_id == route.layout_id {
            return Some(Cow::Borrowed(selected_plan));
        }
        self.find_layout(current, route.layout_id)
    }

    #[cold]
    fn find_layout<'a>(&self, current: &'a ActivePolicy, layout_id: u32) -> Option<Cow<'a, Plan>> {
        if is_custom_layout(layout_id) {
            run_without_forks(|| lock(&self.custom_layouts).get_plan(layout_id)).map(Cow::Owned)
        } else {
            current
                .policy
                .layouts
                .get_plan(layout_id)
                .map(Cow::Borrowed)
        }
    }

    /// Returns the active plan for the key of `reservation`. Only the key's hash is known, so if
    /// the limit has moved to Redis, returns the plan that was charged.
    fn find_current_plan<'a>(
        &self,
        current: &'a ActivePolicy,
        reservation: &LocalReservation,
        custom_plan: Option<&'a Plan>,
    ) -> Option<Cow<'a, Plan>> {
        let route = &reservation.route;
        let selected_plan = current.get_selected_plan(route, custom_plan);
        let plan = current
            .policy
            .find_plan(reservation.key, route.address, selected_plan);
        if plan.is_local() || plan.is_unlimited() {
            Some(Cow::Borrowed(plan))
        } else {
            self.find_charged_plan(current, route, custom_plan)
        }
    }

    fn settle_under(
        &self,
        custom_plan: Option<&Plan>,
        reservation: &mut LocalReservation,
        actual: u64,
    ) {
        let key = reservation.key;
        let pin = pin();
        let current = self.current.get(&pin);
        if let Some(amount @ 1..) = reservation.get_unused(self.owner_id, actual) {
            // This is `find_charged_plan` without its copy of a `Cow`.
            let other_plan;
            let mut plan = current.get_selected_plan(&reservation.route, custom_plan);
            if plan.layout_id != reservation.route.layout_id {
                other_plan = self.find_layout(current, reservation.route.layout_id);
                let Some(other_plan) = &other_plan else {
                    return;
                };
                plan = other_plan;
            }
            let undo = &mut reservation.undo;
            match current
                .policy
                .find_other_lockout_plan(plan)
                .filter(|plan| plan.is_local())
            {
                None => {
                    with_local_counters!(plan, counters => {
                        engine::return_unused(counters, key, undo, amount, &pin)
                    });
                }
                Some(lockout_plan) => {
                    with_local_counters!(plan, counters => with_local_counters!(lockout_plan, others => {
                        engine::settle_with_lockout(counters, others, key, undo, amount);
                    }));
                }
            }
        } else if let Some(overrun) = reservation.get_overrun(self.owner_id, actual)
            && let Some(plan) = self.find_current_plan(current, reservation, custom_plan)
        {
            let _ = with_local_counters!(plan, counters => {
                general::charge_overrun(counters, key, overrun, &reservation.undo)
            });
        }
    }

    fn get_usage_under(
        &self,
        custom_plan: Option<&Plan>,
        reservation: &LocalReservation,
    ) -> Vec<RuleUsage> {
        let pin = pin();
        self.find_current_plan(self.current.get(&pin), reservation, custom_plan)
            .filter(|_| reservation.owner_id == self.owner_id)
            .map(|plan| plan.get_local_usage(reservation.key))
            .unwrap_or_default()
    }

    fn poll_under(
        &self,
        custom_plan: Option<&Plan>,
        reservation: &mut LocalReservation,
        decision: &mut Decision,
    ) -> Option<Duration> {
        let pin = pin();
        let current = self.current.get(&pin);
        let plan = self.find_current_plan(current, reservation, custom_plan);
        let plan = plan.as_deref();
        let denial = if reservation.owner_id != self.owner_id
            || (plan.is_none() && !reservation.is_admitted)
        {
            Some(Decision::denied(0, None))
        } else {
            self.is_blocked(reservation.key, reservation.route.address)
                .then_some(Decision::BLOCKED)
        };
        if let Some(denial) = denial {
            self.settle_under(custom_plan, reservation, 0);
            reservation.abandon();
            *decision = denial;
            return None;
        }

        if let Some(plan) = plan.filter(|_| !reservation.is_admitted) {
            reservation.route.layout_id = plan.layout_id;
        }
        let sleep_duration = reservation.poll(decision, &self.clock, |key, cost, mode| {
            let admission = plan.and_then(|plan| {
                with_local_counters!(plan, counters => match current.pauses.get_pause_nanos(key) {
                    Some(pause_nanos) => deny_paused_cost(counters, key, cost, mode, pause_nanos),
                    None => general::consume(counters, key, cost, mode),
                })
            });
            admission.unwrap_or_else(|| Admission::new(Decision::UNLIMITED, cost))
        });
        *decision = decision.with_default_index();
        sleep_duration
    }
}

impl ReservationOwner for Entry {
    fn settle_local(&self, reservation: &mut LocalReservation, actual: u64) {
        self.settle_under(None, reservation, actual);
    }

    fn poll_local(
        &self,
        reservation: &mut LocalReservation,
        decision: &mut Decision,
    ) -> Option<Duration> {
        self.poll_under(None, reservation, decision)
    }

    fn get_settled_usage(&self, reservation: &LocalReservation) -> Vec<RuleUsage> {
        self.get_usage_under(None, reservation)
    }

    fn release_permit(&self, key: KeyHash, lease: Lease) {
        if lease == Lease::IN_PROCESS {
            if let Some(table) = self.permit_table.get() {
                release_permit(&**table, key);
            }
        } else if let Some(permits) = self.host_permits.get() {
            permits.release(key, lease);
        }
    }
}

impl Limit {
    /// Returns this handle's custom rules as a plan, if it has any.
    #[inline(always)]
    fn find_custom_plan(&self) -> Option<Plan> {
        let custom_rules = self.custom_rules.as_ref()?;
        self.create_custom_plan(self.entry.current.get(&pin()), custom_rules)
    }

    #[inline(never)]
    fn settle_under_custom_rules(&self, reservation: &mut LocalReservation, actual: u64) {
        // If there is no space for the handle's template, an overrun goes to the charged counters.
        let find_charged_plan = || {
            run_without_forks(|| {
                lock(&self.entry.custom_layouts).get_plan(reservation.route.layout_id)
            })
        };
        let plan = self.find_custom_plan().or_else(find_charged_plan);
        self.entry.settle_under(plan.as_ref(), reservation, actual);
    }
}

/// The handle that settles or polls a reservation determines the key's current plan.
impl ReservationOwner for Limit {
    #[inline(always)]
    fn settle_local(&self, reservation: &mut LocalReservation, actual: u64) {
        reservation.route.plan_number = self.plan_number as u32;
        if self.custom_rules.is_some() {
            self.settle_under_custom_rules(reservation, actual);
        } else {
            self.entry.settle_under(None, reservation, actual);
        }
    }

    #[cfg(feature = "redis")]
    fn settle_remote(&self, reservation: Box<dyn RemoteReservation>, actual: u64) {
        crate::redis::settle_remote(reservation, actual, |key_hash, address| {
            let pin = pin();
            let current = self.get_current(&pin);
            self.find_key_plan(current, key_hash, address)?
                .as_shared()
                .cloned()
        });
    }

    fn poll_local(
        &self,
        reservation: &mut LocalReservation,
        decision: &mut Decision,
    ) -> Option<Duration> {
        reservation.route.plan_number = self.plan_number as u32;
        self.entry
            .poll_under(self.find_custom_plan().as_ref(), reservation, decision)
    }

    fn get_settled_usage(&self, reservation: &LocalReservation) -> Vec<RuleUsage> {
        self.entry
            .get_usage_under(self.find_custom_plan().as_ref(), reservation)
    }

    fn release_permit(&self, key: KeyHash, lease: Lease) {
        self.entry.release_permit(key, lease);
    }
}

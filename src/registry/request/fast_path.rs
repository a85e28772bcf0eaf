//! A named limit's single attempt at the engine's fast path: finds the key's plan, and counts the
//! outcome.

use std::net::IpAddr;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::slow_path::{KeyResult, is_counted};
use crate::engine::fast::{
    FastRequest, Leaf, MAX_FAST_COUNTERS, Miss, Part, try_counters, try_plan, try_single_rate,
};
use crate::engine::{self, Admission, CounterList, FastCall, PlanCounter};
use crate::key::KeyHash;
use crate::limiter::reservation::{Backing, ReservationOwner};
use crate::limiter::{Permit, TablePermit};
use crate::memory::{Pin, pin, try_pin};
use crate::registry::state::custom_rules::CustomRules;
use crate::registry::state::entry::Lookup;
use crate::registry::state::layouts::NO_LAYOUT;
use crate::registry::state::outcome_counters::CallOutcome;
use crate::registry::state::plan::with_local_counters;
use crate::registry::state::plan::{Plan, PlanCounters};
use crate::registry::state::policy::{Policy, to_counted_key};
use crate::{
    AsKey, Decision, Headers, Key, Limit, LimitPermit, Operation, Reservation, Rollback, Rule,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Rust,
    /// A Go leaf call, which may run on a goroutine's stack. The attempt must not panic, allocate
    /// or call the OS.
    Leaf,
}

/// Why a fast-path attempt has no result.
#[derive(Clone, Copy)]
pub(crate) struct PlanMiss {
    miss: Miss,
    /// The layout of the counters that an interrupted attempt has charged.
    layout_id: u32,
}

impl PlanMiss {
    /// The engine has made no attempt.
    const NOT_ATTEMPTED: Self = Self {
        miss: Miss::NoContext,
        layout_id: NO_LAYOUT,
    };

    #[inline(always)]
    fn to_rollback(self) -> Option<Rollback> {
        if let Miss::Interrupted(charges) = self.miss {
            Some(Rollback::new(charges, self.layout_id))
        } else {
            None
        }
    }
}

/// Returns the key's override or else `selected_plan`. If the mode or a list bypasses the rules,
/// returns the call's outcome as `Err`.
#[inline(never)]
fn find_exception<'a>(
    policy: &'a Policy,
    key_hash: KeyHash,
    address: Option<IpAddr>,
    selected_plan: &'a Plan,
) -> Result<&'a Plan, CallOutcome> {
    match policy.find_bypass(key_hash, address) {
        Some(outcome) => Err(outcome),
        None => Ok(policy.find_plan(key_hash, address, selected_plan)),
    }
}

/// Makes the fast-path attempt on `counters` that are not in the process, and writes the admission
/// to `out`.
#[inline(never)]
fn attempt_outside_process(
    counters: &PlanCounters,
    key_hash: KeyHash,
    request: FastRequest,
    pin: &Pin,
    out: &mut Admission,
) -> Result<(), Miss> {
    // One `match` on all the variants would compile to an indirect jump, which Go's leaf functions
    // may not have.
    match counters {
        PlanCounters::Host(counters) if let Some(counter) = counters.get_single_rate() => {
            let part = Part {
                counter,
                key: key_hash,
                cost: out.undo.cost,
            };
            try_single_rate(part, request, Leaf(pin), out)
        }
        PlanCounters::Host(counters) => try_counters(counters, key_hash, request, Leaf(pin), out),
        PlanCounters::Unlimited => Ok(()),
        _ => Err(Miss::NoContext),
    }
}

/// Makes the fast-path attempt on the counters of `template` under a handle's `custom_rules`, and
/// writes the admission to `out`.
#[inline(never)]
fn attempt_template(
    template: &CounterList<PlanCounter>,
    custom_rules: &Option<CustomRules>,
    key: KeyHash,
    request: FastRequest,
    pin: &Pin,
    out: &mut Admission,
) -> Result<(), Miss> {
    let rules = &custom_rules.as_ref().ok_or(Miss::General)?.rules;
    // Each case is a call, so that a Go leaf's stack holds the frame of only one.
    match (template.get_single_rate(), rules) {
        (Some(counter), CounterList::One(rule)) => {
            attempt_custom_rate(counter, rule, key, request, pin, out)
        }
        _ => attempt_custom_rules(template, rules, key, request, pin, out),
    }
}

/// [`attempt_template`] for one rate `rule`, on the template's only `counter`.
#[inline(never)]
fn attempt_custom_rate(
    counter: &PlanCounter,
    rule: &Rule,
    key: KeyHash,
    request: FastRequest,
    pin: &Pin,
    out: &mut Admission,
) -> Result<(), Miss> {
    let counter = &counter.resize(rule).ok_or(Miss::General)?;
    let cost = out.undo.cost;
    try_single_rate(Part { counter, key, cost }, request, Leaf(pin), out)
}

/// [`attempt_template`] for any number of rules.
#[inline(never)]
fn attempt_custom_rules(
    template: &[PlanCounter],
    custom_rules: &[Rule],
    key: KeyHash,
    request: FastRequest,
    pin: &Pin,
    out: &mut Admission,
) -> Result<(), Miss> {
    let mut counters = ArrayVec::<_, MAX_FAST_COUNTERS>::new();
    for (index, counter) in template.iter().enumerate() {
        // The template's last rule may be the limit's lock-out.
        let rule = custom_rules.get(index).unwrap_or(counter.get_plan_rule());
        let resized = counter.resize(rule).ok_or(Miss::General)?;
        counters.try_push(resized).map_err(|_| Miss::General)?;
    }
    try_counters(&counters, key, request, Leaf(pin), out)
}

impl Limit {
    /// Attempts `operation` for `key` on the fast path, if `is_suitable` accepts the key's plan.
    /// Writes the result to `out`, which must come from [`KeyResult::new`]. The result is final,
    /// and has been counted.
    #[inline(always)]
    pub(crate) fn attempt_operation(
        &self,
        key: &impl AsKey,
        operation: Operation,
        caller: Caller,
        is_suitable: impl FnOnce(&Plan) -> bool,
        out: &mut KeyResult,
    ) -> Result<(), PlanMiss> {
        let call = FastCall::new(operation).ok_or(PlanMiss::NOT_ATTEMPTED)?;
        self.attempt_call(key, call, is_counted(operation), caller, is_suitable, out)
    }

    /// [`attempt_operation`](Self::attempt_operation) for any `call`. With `is_counted`, its
    /// outcome goes into the statistics.
    #[inline(always)]
    pub(crate) fn attempt_call(
        &self,
        key: &impl AsKey,
        call: FastCall,
        is_counted: bool,
        caller: Caller,
        is_suitable: impl FnOnce(&Plan) -> bool,
        out: &mut KeyResult,
    ) -> Result<(), PlanMiss> {
        let FastCall { request, cost } = call;
        let given_key = key.as_key();
        // This comes first, so that a forked child reads no policy from before its refresh.
        if !self.catalog.is_initialized_in_process() {
            return Err(PlanMiss::NOT_ATTEMPTED);
        }
        let pin = try_pin().ok_or(PlanMiss::NOT_ATTEMPTED)?;
        let current = self.entry.current.get(&pin);
        let counted_key = to_counted_key(given_key, current.ipv6_prefix);
        let key_hash = match caller {
            Caller::Rust => current.secret.hash_key(counted_key),
            Caller::Leaf => current
                .secret
                .hash_short_key(counted_key)
                .ok_or(PlanMiss::NOT_ATTEMPTED)?,
        };
        out.key_hash = key_hash;
        out.admission.undo.cost = cost;

        // This comes after the hash, which needs most of the registers.
        let plan_entry = match current.find_plan_entry(self.plan_number) {
            Some(plan_entry) => plan_entry,
            None => {
                std::hint::cold_path();
                let custom_rules = self.custom_rules.as_ref().ok_or(PlanMiss::NOT_ATTEMPTED)?;
                current
                    .find_template(custom_rules)
                    .ok_or(PlanMiss::NOT_ATTEMPTED)?
            }
        };
        let mut plan = &plan_entry.plan;
        if current.lookup != Lookup::Nothing {
            std::hint::cold_path();
            if current.lookup == Lookup::Unsupported
                || current.pauses.may_be_paused_in_process(key_hash, &pin)
            {
                return Err(PlanMiss::NOT_ATTEMPTED);
            }
            match find_exception(&current.policy, key_hash, given_key.address(), plan) {
                Ok(key_plan) => plan = key_plan,
                Err(outcome @ (CallOutcome::Exempt | CallOutcome::Unlimited)) => {
                    if is_counted {
                        plan_entry.counters.count_outcome(outcome, &pin);
                    }
                    return Ok(());
                }
                Err(_) => return Err(PlanMiss::NOT_ATTEMPTED),
            }
        }
        if !is_suitable(plan) {
            return Err(PlanMiss::NOT_ATTEMPTED);
        }
        let to_plan_miss = |miss| PlanMiss {
            miss,
            layout_id: plan.layout_id,
        };
        if let PlanCounters::Process(counters) = &plan.counters {
            try_plan(counters, key_hash, request, Leaf(&pin), &mut out.admission)
                .map_err(to_plan_miss)?;
        } else {
            std::hint::cold_path();
            if current.pauses.needs_general_path_in_host(key_hash, &pin) {
                return Err(PlanMiss::NOT_ATTEMPTED);
            }
            let mut copy = Admission::new(Decision::UNLIMITED, cost);
            let result = if let PlanCounters::Template(template) = &plan.counters {
                attempt_template(
                    template,
                    &self.custom_rules,
                    key_hash,
                    request,
                    &pin,
                    &mut copy,
                )
            } else {
                attempt_outside_process(&plan.counters, key_hash, request, &pin, &mut copy)
            };
            result.map_err(to_plan_miss)?;
            out.admission.copy_requested(&copy, request);
        }

        let decision = out.admission.decision.with_default_index();
        out.admission.decision = decision;
        out.layout_id = plan.layout_id;
        if !is_counted {
            return Ok(());
        }
        if decision.is_allowed() {
            plan_entry
                .counters
                .count_outcome(CallOutcome::Allowed, &pin);
        } else if plan_entry.counters.skip_denial(&pin) {
            plan_entry
                .counters
                .count_outcome(CallOutcome::from_decision(decision, false), &pin);
        } else if caller == Caller::Rust {
            self.count_outcome(key.as_key(), CallOutcome::from_decision(decision, false));
        } else {
            // Sampling a denial allocates. A denied call has consumed nothing, so the caller can
            // repeat it.
            return Err(PlanMiss::NOT_ATTEMPTED);
        }
        Ok(())
    }

    /// [`attempt_operation`](Self::attempt_operation) for the C interface.
    #[inline(always)]
    fn attempt_as_leaf(
        &self,
        key: &impl AsKey,
        operation: Operation,
        out: &mut KeyResult,
    ) -> Result<(), Option<Rollback>> {
        self.attempt_operation(key, operation, Caller::Leaf, |_| true, out)
            .map_err(PlanMiss::to_rollback)
    }

    /// Counts the final `outcome` of the rules on `key`.
    #[cold]
    #[inline(never)]
    pub(crate) fn count_outcome(&self, key: Key<'_>, outcome: CallOutcome) {
        self.resolve_request(key, &pin()).count_outcome(outcome);
    }

    /// Refunds `cost` if `plan_miss` is an interrupted attempt, and returns the miss from which the
    /// engine continues.
    pub(crate) fn roll_back_miss(&self, key: Key<'_>, cost: u64, plan_miss: PlanMiss) -> Miss {
        let Some(rollback) = plan_miss.to_rollback() else {
            return plan_miss.miss;
        };
        self.roll_back(key, cost, rollback);
        Miss::General
    }
}

/// The fast path alone, for the C interface.
impl Limit {
    /// See [`Limiter::try_operation`](crate::Limiter::try_operation).
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_operation(
        &self,
        key: impl AsKey,
        operation: Operation,
    ) -> Result<(Decision, Headers), Option<Rollback>> {
        let mut result = KeyResult::new();
        self.attempt_as_leaf(&key, operation, &mut result)?;
        Ok((result.admission.decision, result.admission.headers))
    }

    /// See [`Limiter::try_reserve`](crate::Limiter::try_reserve).
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_reserve(&self, key: impl AsKey, cost: u64) -> Result<Reservation, Option<Rollback>> {
        let operation = Operation::Reserve {
            cost,
            max_wait: Duration::ZERO,
        };
        let mut result = KeyResult::new();
        self.attempt_as_leaf(&key, operation, &mut result)?;
        Ok(self.to_final_reservation(&result, key.as_key()))
    }

    /// [`try_enter`](Self::try_enter) for middleware, with a reservation that owns nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_enter_reserved(
        &self,
        key: impl AsKey,
        cost: u64,
    ) -> Result<(Reservation, LimitPermit<'_>, Headers), Option<Rollback>> {
        let mut result = KeyResult::new();
        self.attempt_as_leaf(&key, Operation::Enter(cost), &mut result)?;
        let reservation = self.to_final_reservation(&result, key.as_key());
        Ok((
            reservation,
            self.to_borrowed_permit(&result),
            result.admission.headers,
        ))
    }

    /// See [`KeyedLimiter::try_enter`](crate::KeyedLimiter::try_enter).
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_enter(
        &self,
        key: impl AsKey,
        cost: u64,
    ) -> Result<(LimitPermit<'_>, Headers), Option<Rollback>> {
        let mut result = KeyResult::new();
        self.attempt_as_leaf(&key, Operation::Enter(cost), &mut result)?;
        Ok((self.to_borrowed_permit(&result), result.admission.headers))
    }

    /// Returns the permit of the fast path's `result`. On the fast path, only an in-process table
    /// grants permits.
    #[inline(always)]
    fn to_borrowed_permit(&self, result: &KeyResult) -> LimitPermit<'_> {
        let permit = match result.admission.permit.and(self.entry.permit_table.get()) {
            Some(table) => Permit::InTable(TablePermit {
                table,
                key: result.key_hash,
            }),
            None => Permit::None,
        };
        let mut permit = LimitPermit::new(result.admission.decision, permit);
        permit.set_waiters(&self.entry.permit_waiters);
        permit
    }

    /// See [`Limiter::try_settle`](crate::Limiter::try_settle).
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_settle(&self, reservation: &mut Reservation, actual: u64) -> bool {
        let Backing::Local(local) = &mut reservation.backing else {
            return !reservation.owns_memory();
        };
        let (amount, pin) = match (local.get_unused(self.entry.owner_id, actual), try_pin()) {
            (Some(0), _) => return true,
            (Some(amount), Some(pin)) => (amount, pin),
            _ => return false,
        };
        let current = self.entry.current.get(&pin);
        let template = self
            .custom_rules
            .as_ref()
            .and_then(|rules| current.find_template(rules));
        let selected_plan = &template
            .unwrap_or(current.get_plan_entry(local.route.plan_number as usize))
            .plan;
        selected_plan.layout_id == local.route.layout_id
            && current
                .policy
                .find_other_lockout_plan(selected_plan)
                .is_none()
            && with_local_counters!(selected_plan, counters => {
                engine::try_settle(counters, local.key, &mut local.undo, amount, Leaf(&pin))
            }) == Some(true)
    }

    /// See [`Limiter::roll_back`](crate::Limiter::roll_back).
    #[doc(hidden)]
    pub fn roll_back(&self, key: impl AsKey, cost: u64, rollback: Rollback) {
        let (_, key_hash) = self.entry.current.get(&pin()).policy.hash_key(key.as_key());
        self.settle_local(
            &mut rollback.to_reservation(self.entry.owner_id, key_hash, cost),
            0,
        );
    }
}

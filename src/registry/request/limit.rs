//! The public [`Limit`] handle, and the entry points of its operations.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use log::Level;

use super::fast_path::{Caller, PlanMiss};
use super::plan_handles::PlanHandles;
use super::slow_path::KeyResult;
use crate::engine::FastCall;
use crate::engine::fast::FastRequest;
use crate::limiter::Permit;
use crate::limiter::reservation::{Owner, ReservationOwner};
use crate::memory::{Pin, pin};
use crate::registry::fork_lock::log_message;
use crate::registry::reload::catalog::Catalog;
use crate::registry::reload::name_reference::NameReference;
use crate::registry::state::custom_rules::CustomRules;
use crate::registry::state::entry::{ActivePolicy, Entry};
use crate::registry::state::plan_numbers::{DEFAULT_PLAN_NUMBER, PlanLookup, UNNUMBERED_PLAN};
use crate::rule::quote;
use crate::sync::lock;
use crate::{AsKey, Decision, Key, LimitPermit, Mode, Operation, Query, Reservation};

/// A limit from a [`Registry`](crate::Registry). The handle uses the new rules after every reload,
/// so look it up once and keep it. Clones share one limit, and the handle is `Send` and `Sync`.
///
/// A limit in the process or in a host file decides without a lock. A limit in Redis behaves as a
/// `SharedLimiter`: its calls block for a round trip, so on tokio use the async methods. Refunds
/// and resets apply in every mode.
///
/// A call that no rule evaluated has a [`remaining`](Decision::remaining) of `u64::MAX`, and a
/// blocked call has the verdict [`Never`](crate::Verdict::Never). IPv6 addresses are counted by
/// prefix.
#[derive(Clone)]
pub struct Limit {
    pub(crate) entry: Arc<Entry>,
    pub(crate) catalog: Arc<Catalog>,
    pub(super) shared: Arc<SharedByClones>,
    pub(crate) plan_number: usize,
    /// Set if `plan_number` is that of custom rules.
    pub(super) custom_rules: Option<CustomRules>,
}

/// What one [`Limit`] shares with its clones.
pub(super) struct SharedByClones {
    _name_reference: NameReference,
    plans: PlanHandles<Limit>,
}

crate::limiter::operations!(Limit);

impl Limit {
    /// Returns a handle on the limit `name`, and registers this process as one of its Redis nodes.
    pub(crate) fn new_as_node(name: &str, catalog: &Arc<Catalog>) -> Self {
        let limit = Self::new(name, catalog);
        limit.entry.get_policy().backend.join_fleet();
        limit
    }

    /// Returns a handle on the limit `name`, without registering this process as one of its Redis
    /// nodes.
    pub(crate) fn new(name: &str, catalog: &Arc<Catalog>) -> Self {
        catalog.refresh();
        let (name_reference, entry) = NameReference::acquire(name, catalog);
        Self {
            entry,
            catalog: catalog.clone(),
            shared: Arc::new(SharedByClones {
                _name_reference: name_reference,
                plans: PlanHandles::new(),
            }),
            plan_number: DEFAULT_PLAN_NUMBER,
            custom_rules: None,
        }
    }

    /// Returns a handle on this limit under the rules of the plan `name`. Rules that differ only in
    /// their count, burst or queue share a key's usage across plans. The lookup is fast enough for
    /// each request.
    ///
    /// An undefined plan uses the limit's default rules, and is logged and counted. An empty `name`
    /// selects the default rules.
    #[inline]
    pub fn plan(&self, name: &str) -> &Self {
        if name.is_empty() && self.plan_number == DEFAULT_PLAN_NUMBER {
            return self;
        }
        let create_handle = |plan_number| Self {
            plan_number,
            ..Self::new_as_node(&self.entry.name, &self.catalog)
        };
        self.shared
            .plans
            .get_or_insert(name, || self.get_plan_number(name), create_handle)
    }

    /// Returns a handle on the plan `name`, which the rules define. Unlike [`plan`](Self::plan), it
    /// does not register this process as a Redis node.
    pub(crate) fn with_known_plan(&self, name: &str) -> Self {
        Self {
            plan_number: self.get_plan_number(name).unwrap_or(UNNUMBERED_PLAN),
            custom_rules: None,
            ..self.clone()
        }
    }

    /// Returns whether `other` is a handle on the same limit, under any plan or rules.
    pub fn is_same_limit(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.entry, &other.entry)
    }

    /// For the C interface: returns false for the handle that [`plan`](Self::plan) shares among all
    /// names that get no plan number. That handle ignores a reload that defines such a plan, so it
    /// must not be cached.
    #[doc(hidden)]
    pub fn is_plan_numbered(&self) -> bool {
        self.plan_number != UNNUMBERED_PLAN
    }

    #[cold]
    fn get_plan_number(&self, plan: &str) -> Option<usize> {
        if plan.is_empty() {
            return Some(DEFAULT_PLAN_NUMBER);
        }
        self.catalog.refresh();
        let PlanLookup { number, should_log } = lock(&self.entry.plans).get_or_assign_number(plan);
        if should_log {
            let limit = quote(&self.entry.name);
            let plan = quote(plan);
            log_message(
                Level::Warn,
                format!("the limit {limit} has no plan {plan}, so its default rules apply"),
            );
        }
        number
    }

    /// Returns the limit's current mode.
    pub fn mode(&self) -> Mode {
        self.get_current(&pin()).policy.settings.mode
    }

    /// Starts `operation` for `key`, without blocking. The query borrows nothing.
    #[inline(always)]
    pub fn start(&self, key: impl AsKey, operation: Operation) -> Query {
        let mut result = KeyResult::new();
        match self.attempt_operation(&key, operation, Caller::Rust, |_| true, &mut result) {
            Ok(()) => self.to_query(&result, key.as_key(), operation),
            Err(miss) => self.start_after_miss(key.as_key(), operation, miss),
        }
    }

    #[inline(always)]
    fn check_key(&self, key: &impl AsKey, cost: u64) -> Decision {
        let mut result = KeyResult::new();
        match self.attempt_operation(
            key,
            Operation::Check(cost),
            Caller::Rust,
            |_| true,
            &mut result,
        ) {
            Ok(()) => result.admission.decision,
            Err(miss) => self
                .check_after_miss(key.as_key(), cost, miss)
                .copy_to_registers(),
        }
    }

    #[cold]
    #[inline(never)]
    fn check_after_miss(&self, key: Key<'_>, cost: u64, miss: PlanMiss) -> Decision {
        self.start_after_miss(key, Operation::Check(cost), miss)
            .finish()
    }

    #[inline(always)]
    fn enter_key(&self, key: &impl AsKey, cost: u64) -> Result<LimitPermit<'static>, Decision> {
        let call = FastCall {
            request: FastRequest::TAKE_PERMIT,
            cost,
        };
        let mut result = KeyResult::new();
        match self.attempt_call(key, call, true, Caller::Rust, |_| true, &mut result) {
            Ok(()) => self.to_permit(&result).into_result(),
            Err(miss) => self
                .start_after_miss(key.as_key(), Operation::Enter(cost), miss)
                .permit(),
        }
    }

    /// Returns the permit of `result`. The permit of a denial holds nothing.
    #[inline(always)]
    pub(crate) fn to_permit(&self, result: &KeyResult) -> LimitPermit<'static> {
        let KeyResult {
            admission,
            key_hash,
            ..
        } = result;
        let get_owner = || Owner::Shared(self.entry.clone());
        let permit = Permit::from_owner(admission.permit, *key_hash, get_owner);
        LimitPermit::new(admission.decision, permit)
    }

    #[inline(always)]
    fn reserve_key(&self, key: &impl AsKey, cost: u64, max_wait: Duration) -> Reservation {
        let operation = Operation::Reserve { cost, max_wait };
        let mut result = KeyResult::new();
        match self.attempt_operation(key, operation, Caller::Rust, |_| true, &mut result) {
            Ok(()) => self.to_final_reservation(&result, key.as_key()),
            Err(miss) => self.reserve_after_miss(key.as_key(), cost, max_wait, miss),
        }
    }

    #[cold]
    #[inline(never)]
    fn reserve_after_miss(
        &self,
        key: Key<'_>,
        cost: u64,
        max_wait: Duration,
        miss: PlanMiss,
    ) -> Reservation {
        let mut query = self.start_after_miss(key, Operation::Reserve { cost, max_wait }, miss);
        let _ = query.finish();
        query.reservation()
    }

    #[inline(always)]
    fn get_reservation_owner(&self) -> Option<&dyn ReservationOwner> {
        Some(self)
    }

    #[inline(always)]
    pub(crate) fn get_shared_owner(&self) -> Owner<'static> {
        if self.custom_rules.is_some() {
            return Owner::Shared(self.clone_into_arc());
        }
        Owner::Shared(self.entry.clone())
    }

    /// [Refreshes](Catalog::refresh) the registry, and returns the limit's active policy.
    #[inline(always)]
    pub(crate) fn get_current<'a>(&'a self, pin: &'a Pin) -> &'a ActivePolicy {
        self.catalog.refresh();
        self.entry.current.get(pin)
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("name", &self.entry.name)
            .field("mode", &self.mode())
            .finish()
    }
}

//! One limit for each key, across a fleet.

use std::any::Any;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::call::{CallOptions, SharedCall};
use super::lease::generate_lease_id;
use super::node::{Node, NodePlan, PlanSelection};
use super::reservation::SharedReservation;
use crate::clock::to_nanos;
use crate::key::KeyHash;
use crate::limiter::reservation::{RemoteReservation, ReservationOwner};
use crate::limiter::{LimitHandle, PreparedClaim};
use crate::memory::pin;
use crate::redis::fallback::SharedRequest;
use crate::redis::script::{PauseRequest, ScriptOperation, get_stored_key};
use crate::store::table::DEFAULT_MAX_KEYS;
use crate::{
    AsKey, Decision, Headers, Key, LimitPermit, Operation, Query, Reservation, Rule, RuleError,
    Store,
};

/// Rules that apply to each key separately, all or nothing, and that every process with the same
/// name on the same [`Store`] shares. Clones are one limiter, and it is `Send` and `Sync`.
///
/// A call is one round trip, and never fails. If Redis has not replied by the store's deadline, the
/// store's [`Fallback`](crate::Fallback) decides, and [`Decision::source`] says so.
///
/// ```
/// # let url = &std::env::var("REDIS_URL")?;
/// let store = limitry::Store::new(url)?;
/// let rules = ["sliding-window 2/5s".parse()?, "fixed-window 1000/day".parse()?];
/// let users = limitry::SharedLimiter::new(&store, "search", &rules)?;
/// assert!(users.check("alice").is_allowed());
/// assert_eq!(users.check_n("alice", 2).refused_by(), Some(0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct SharedLimiter {
    pub(super) plan: NodePlan,
}

/// Settles `remote` at its `actual` cost. If it is in Redis, an overrun is charged under the
/// limiter that `find_limiter` returns for its key and address, or with none, under the limiter
/// that made it.
pub(crate) fn settle_remote(
    mut remote: Box<dyn RemoteReservation>,
    actual: u64,
    find_limiter: impl FnOnce(KeyHash, Option<IpAddr>) -> Option<SharedLimiter>,
) {
    if let Some(shared) = (&mut *remote as &mut dyn Any).downcast_mut::<SharedReservation>() {
        shared.select_overrun_plan(actual, |key, address| {
            Some(find_limiter(key, address)?.plan)
        });
    }
    remote.settle(actual);
}

crate::limiter::operations!(SharedLimiter);

impl SharedLimiter {
    /// Creates a limiter with 1 to 16 `rules`, without calling Redis. Limiters that are created on
    /// one `store` with the same `name` and `rules` are one limiter.
    pub fn new(store: &Store, name: &str, rules: &[Rule]) -> Result<Self, RuleError> {
        Rule::check_list(rules)?;
        let state = store.get_cache().get_or_create(
            name,
            &[rules.into()],
            store.get_clock(),
            DEFAULT_MAX_KEYS,
        );
        let node = Arc::new(Node::new(store, name, state, None));
        node.join_fleet();
        Ok(Self {
            plan: NodePlan {
                node,
                selection: PlanSelection::Index(0),
            },
        })
    }

    /// Returns the rules in force on this node.
    pub fn rules(&self) -> Vec<Rule> {
        self.plan.get_plan().rules.clone()
    }

    /// Replaces this node's rules, while calls go on. A rule keeps the usage of the old rule with
    /// its algorithm and period, or else of the removed rule with its algorithm and the nearest
    /// period. Any other rule starts with a full balance. Each key is converted at its next
    /// charging call.
    pub fn set_rules(&self, rules: &[Rule]) -> Result<(), RuleError> {
        Rule::check_list(rules)?;
        let plans = [rules.into()];
        self.plan.node.state.replace(|old| {
            old.create_for_this_process()
                .reload(&plans, DEFAULT_MAX_KEYS)
        });
        Ok(())
    }

    /// Starts `operation` on `key`, without blocking. The query borrows nothing.
    #[inline]
    pub fn start(&self, key: impl AsKey, operation: Operation) -> Query {
        self.start_operation(key.as_key(), operation)
    }

    /// Starts `operation` on the counted `key`. A reservation keeps `address`, the caller's
    /// unmasked address, for [`settle_remote`](super::settle_remote).
    pub(crate) fn start_hashed(
        &self,
        key: Key<'_>,
        key_hash: KeyHash,
        address: Option<IpAddr>,
        operation: Operation,
    ) -> Query {
        let script_operation = match operation {
            Operation::Check(cost) => ScriptOperation::Check(cost),
            Operation::Enter(cost) if self.has_in_flight_rule() => ScriptOperation::Enter {
                cost,
                lease: generate_lease_id(),
            },
            Operation::Admit(cost) | Operation::Enter(cost) => ScriptOperation::Admit(cost),
            Operation::Peek(cost) => ScriptOperation::Peek(cost),
            Operation::TakeUpTo(max_cost) => ScriptOperation::TakeUpTo(max_cost),
            Operation::Wait { cost, max_wait } => ScriptOperation::Wait {
                cost,
                max_wait: to_nanos(max_wait),
            },
            Operation::Reserve { cost, max_wait } => ScriptOperation::Reserve {
                cost,
                max_wait: to_nanos(max_wait),
            },
            Operation::Charge(amount) => ScriptOperation::Charge(amount),
            Operation::Refund(amount) => ScriptOperation::Refund(amount),
            Operation::Reset => ScriptOperation::Reset,
            Operation::Usage => ScriptOperation::GetUsage,
        };
        let is_entering = matches!(operation, Operation::Enter(_));
        self.start_call(
            key,
            key_hash,
            script_operation,
            CallOptions {
                address,
                is_entering,
            },
        )
    }

    /// Starts a pause of the counted `key` for `duration_nanos`.
    pub(crate) fn start_pause(
        &self,
        key: Key<'_>,
        key_hash: KeyHash,
        duration_nanos: u64,
    ) -> Query {
        let made_at = self.plan.node.store.get_clock().exact_now();
        let operation = ScriptOperation::Pause(PauseRequest {
            made_at,
            ends_at: made_at.saturating_add(duration_nanos),
        });
        // The key's next call must not get an earlier denial, whose retry time is too short.
        self.plan.get_plan().tables.remove_denial(key_hash);
        self.start_call(key, key_hash, operation, CallOptions::default())
    }

    /// Returns the query for a [`PreparedClaim::Remote`].
    pub(crate) fn start_claim(&self, key: Key<'_>, key_hash: KeyHash, cost: u64) -> Query {
        self.start_call(
            key,
            key_hash,
            ScriptOperation::Claim(cost),
            CallOptions::default(),
        )
    }

    /// Takes an in-flight lease for `key`, and ignores the other rules. The limiter must have an
    /// in-flight rule.
    pub(crate) fn start_lease(&self, key: Key<'_>, key_hash: KeyHash) -> Query {
        let operation = ScriptOperation::Acquire {
            lease: generate_lease_id(),
        };
        self.start_call(key, key_hash, operation, CallOptions::default())
    }

    /// Returns a limiter on the same limit under custom `rules`.
    pub(crate) fn with_custom_rules(&self, rules: Arc<[Rule]>) -> Self {
        let plan = NodePlan {
            node: self.plan.node.clone(),
            selection: PlanSelection::Custom(rules),
        };
        Self { plan }
    }

    /// Returns the header values for a `decision` under this limiter's rules.
    pub(crate) fn get_plan_headers(&self, decision: Decision) -> Headers {
        self.plan.get_plan().get_headers(decision)
    }

    fn has_in_flight_rule(&self) -> bool {
        match &self.plan.selection {
            PlanSelection::Index(_) => self
                .plan
                .get_plan_under(&pin())
                .rule_list
                .in_flight
                .is_some(),
            PlanSelection::Custom(rules) => rules.iter().any(|rule| rule.is_in_flight()),
        }
    }

    #[inline]
    fn start_call(
        &self,
        key: Key<'_>,
        key_hash: KeyHash,
        operation: ScriptOperation,
        options: CallOptions,
    ) -> Query {
        let node = &self.plan.node;
        let pin = pin();
        let plan = self.plan.get_plan_under(&pin);
        if let Some(cost) = operation.get_cacheable_cost()
            && let Some(denial) = plan.get_cached_denial(key_hash, cost)
        {
            let headers = if operation.returns_headers() {
                plan.get_headers(denial)
            } else {
                Headers::default()
            };
            return Query::with_headers(denial, headers);
        }
        let plan = plan.into_owned();
        drop(pin);
        // A tool that only reads usage takes no share of the limit.
        if !matches!(operation, ScriptOperation::GetUsage) {
            node.join_fleet();
        }
        let request =
            SharedRequest::new(plan, key_hash, get_stored_key(&node.prefix, key), operation);
        if let ScriptOperation::Reset = request.operation {
            request.start_reset(&node.store.get_unsynced_queue());
        }
        SharedCall::start(&self.plan, request, options)
    }

    fn check_key(&self, key: &impl AsKey, cost: u64) -> Decision {
        self.start_operation(key.as_key(), Operation::Check(cost))
            .finish()
    }

    fn enter_key(&self, key: &impl AsKey, cost: u64) -> Result<LimitPermit<'static>, Decision> {
        self.start_operation(key.as_key(), Operation::Enter(cost))
            .permit()
    }

    fn reserve_key(&self, key: &impl AsKey, cost: u64, max_wait: Duration) -> Reservation {
        let mut query = self.start_operation(key.as_key(), Operation::Reserve { cost, max_wait });
        let _ = query.finish();
        query.reservation()
    }

    /// A reservation in Redis settles itself.
    fn get_reservation_owner(&self) -> Option<&dyn ReservationOwner> {
        None
    }
}

impl LimitHandle for SharedLimiter {
    fn start_operation(&self, key: Key<'_>, operation: Operation) -> Query {
        self.start_hashed(key, self.plan.node.secret.hash_key(key), None, operation)
    }

    fn prepare_claim(&self, key: Key<'_>, cost: u64) -> PreparedClaim {
        PreparedClaim::Remote(self.start_claim(key, self.plan.node.secret.hash_key(key), cost))
    }

    fn start_remote_permit(&self, key: Key<'_>) -> Option<Query> {
        self.has_in_flight_rule()
            .then(|| self.start_lease(key, self.plan.node.secret.hash_key(key)))
    }

    fn get_headers(&self, _: Key<'_>, decision: Decision) -> Headers {
        self.get_plan_headers(decision)
    }
}

impl fmt::Debug for SharedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedLimiter")
            .field("rules", &self.rules())
            .finish()
    }
}

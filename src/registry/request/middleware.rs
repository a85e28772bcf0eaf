//! The methods of a named limit that server middleware uses: client addresses, admission and nested
//! charges.

use std::net::IpAddr;
use std::sync::atomic::AtomicU32;

use super::fast_path::{Caller, PlanMiss};
use super::slow_path::KeyResult;
use crate::key::KeyHash;
use crate::memory::pin;
use crate::registry::state::custom_rules::CustomRules;
use crate::registry::state::outcome_counters::CallOutcome;
use crate::registry::state::plan::Plan;
use crate::registry::state::policy::to_counted_key;
use crate::rule::is_as_strict_as;
use crate::{ClientHeader, Headers, Key, Limit, Mode, Operation, Reservation};

/// Identifies a limit, a plan and a key, so that nested middleware can detect what a request has
/// been charged to.
#[doc(hidden)]
#[derive(Clone, PartialEq)]
pub struct ChargeTarget {
    owner_id: u64,
    plan_number: usize,
    custom_rules: Option<Box<CustomRules>>,
    key_hash: KeyHash,
    /// The key as the caller gave it, if it is an address. Lists and overrides match those by
    /// range.
    address: Option<IpAddr>,
}

impl Limit {
    /// For middleware: returns a value that is equal for the same `key`, under any handle on this
    /// limit and plan.
    #[doc(hidden)]
    #[inline]
    pub fn get_charge_target(&self, key: Key<'_>) -> ChargeTarget {
        let (_, key_hash) = self.get_current(&pin()).policy.hash_key(key);
        ChargeTarget {
            owner_id: self.entry.owner_id,
            plan_number: self.plan_number,
            custom_rules: self.custom_rules.clone().map(Box::new),
            key_hash,
            address: key.address(),
        }
    }

    /// For middleware: returns whether a charge to `target`, which is of this limit, makes one to
    /// `other` redundant. That is so if they have the same limit and key, and the plan of `target`
    /// has each rule of the other's, or a stricter one on its counter.
    #[doc(hidden)]
    pub fn covers_target(&self, target: &ChargeTarget, other: &ChargeTarget) -> bool {
        let get_identity =
            |target: &ChargeTarget| (target.owner_id, target.key_hash, target.address);
        if get_identity(target) != get_identity(other) {
            return false;
        }
        let pin = pin();
        let current = self.get_current(&pin);
        let find_plan = |target: &ChargeTarget| {
            self.with_plan_of(target)
                .find_key_plan(current, target.key_hash, target.address)
        };
        let Some((plan, other_plan)) = find_plan(target).zip(find_plan(other)) else {
            return false;
        };
        let (rules, other_rules) = (&plan.rules, &other_plan.rules);
        // A cost under an unlimited plan is not to be charged under another.
        rules == other_rules || !other_rules.is_empty() && is_as_strict_as(rules, other_rules)
    }

    /// Returns a handle on the plan or the custom rules of `target`, which is of this limit.
    pub(crate) fn with_plan_of(&self, target: &ChargeTarget) -> Self {
        Self {
            plan_number: target.plan_number,
            custom_rules: target.custom_rules.as_deref().cloned(),
            ..self.clone()
        }
    }

    /// Returns whether `target` is of this limit, under any plan or rules.
    #[cfg(feature = "tower")]
    pub(crate) fn owns_target(&self, target: &ChargeTarget) -> bool {
        target.owner_id == self.entry.owner_id
    }

    /// For middleware that has refunded an admitted request on `target`: counts the request as
    /// cancelled instead of allowed, or with `is_replaced`, as neither. Does nothing unless the
    /// rules are enforced for that key, since only then is an admission certain to have been
    /// counted as allowed.
    #[doc(hidden)]
    #[cold]
    pub fn count_refund(&self, target: &ChargeTarget, is_replaced: bool) {
        let pin = pin();
        let current = self.get_current(&pin);
        if current.policy.settings.mode == Mode::Enforce
            && current
                .policy
                .find_bypass(target.key_hash, target.address)
                .is_none()
        {
            let outcome = if is_replaced {
                CallOutcome::Replaced
            } else {
                CallOutcome::Refunded
            };
            current
                .get_plan_entry(target.plan_number)
                .counters
                .count_outcome(outcome, &pin);
        }
    }

    /// Returns the client behind a connection from `peer`, which is `None` for a Unix socket.
    /// `lines` are the values of the request's [`client_header`](Self::client_header). If `peer` is
    /// one of the rules file's `trusted_proxies`, the client is the rightmost address in `lines`
    /// that is not a trusted proxy.
    pub fn client_address<'a>(
        &self,
        peer: Option<IpAddr>,
        lines: impl IntoIterator<Item = &'a [u8], IntoIter: DoubleEndedIterator>,
    ) -> Option<IpAddr> {
        self.find_client_address(peer, |_| lines.into_iter())
    }

    /// Like [`client_address`](Self::client_address), but calls `get_header_values` with the
    /// header's name, and only for a trusted `peer`.
    #[inline]
    pub(crate) fn find_client_address<'a, L: DoubleEndedIterator<Item = &'a [u8]>>(
        &self,
        peer: Option<IpAddr>,
        get_header_values: impl FnOnce(&str) -> L,
    ) -> Option<IpAddr> {
        self.catalog.refresh_rules();
        self.catalog.proxies.find_client(peer, get_header_values)
    }

    /// Returns the rules file's current `client_header`, or `None` if no proxy is trusted.
    pub fn client_header(&self) -> Option<ClientHeader> {
        self.catalog.refresh_rules();
        self.catalog.proxies.get_client_header()
    }

    /// For the C interface: returns a counter that is incremented after each possible change of the
    /// client header.
    #[doc(hidden)]
    pub fn client_header_version(&self) -> &AtomicU32 {
        &self.catalog.proxies.version
    }

    /// Runs [`Operation::Enter`] without a query, if `key` is on this machine and the call needs no
    /// permit or delay. The reservation owns nothing, and is for [`settle`](Self::settle). A call
    /// that returns `None` has consumed nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn enter_at_once(&self, key: Key<'_>, cost: u64) -> Option<(Reservation, Headers)> {
        let takes_no_permit = |plan: &Plan| !plan.has_in_flight_rule;
        let mut result = KeyResult::new();
        match self.attempt_operation(
            &key,
            Operation::Enter(cost),
            Caller::Rust,
            takes_no_permit,
            &mut result,
        ) {
            Ok(()) => Some((
                self.to_final_reservation(&result, key),
                result.admission.headers,
            )),
            Err(miss) => self.enter_at_once_after_miss(key, cost, miss),
        }
    }

    /// Runs [`Operation::Enter`] on the fast path, or if that has no result, returns a query as
    /// `Err`. The reservation owns nothing.
    #[cfg(feature = "tower")]
    #[expect(clippy::result_large_err, reason = "a ready query must not allocate")]
    #[inline(always)]
    pub(crate) fn enter_or_start(
        &self,
        key: Key<'_>,
        cost: u64,
    ) -> Result<(Reservation, crate::LimitPermit<'static>, Headers), crate::Query> {
        let operation = Operation::Enter(cost);
        let mut result = KeyResult::new();
        if let Err(miss) =
            self.attempt_operation(&key, operation, Caller::Rust, |_| true, &mut result)
        {
            return Err(self.start_after_miss(key, operation, miss));
        }
        let reservation = self.to_final_reservation(&result, key);
        Ok((
            reservation,
            self.to_permit(&result),
            result.admission.headers,
        ))
    }

    #[cold]
    #[inline(never)]
    fn enter_at_once_after_miss(
        &self,
        key: Key<'_>,
        cost: u64,
        miss: PlanMiss,
    ) -> Option<(Reservation, Headers)> {
        let miss = self.roll_back_miss(key, cost, miss);
        let pin = pin();
        let request = self.resolve_request(key, &pin);
        if !request.is_enforced() || request.plan.can_delay || request.plan.has_in_flight_rule {
            return None;
        }
        let result = request.run_locally(Operation::Enter(cost), miss)?;
        request.count_outcome(CallOutcome::from_decision(result.admission.decision, false));
        Some((
            self.to_final_reservation(&result, key),
            result.admission.headers,
        ))
    }

    /// For the command: returns the key under which `address` is counted, which for IPv6 is its
    /// prefix.
    #[doc(hidden)]
    pub fn get_counted_address(&self, address: IpAddr) -> IpAddr {
        let key = to_counted_key(Key::Address(address), self.get_current(&pin()).ipv6_prefix);
        key.address().unwrap_or(address)
    }
}

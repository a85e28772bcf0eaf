//! One limit's settings, plans and lists, which are immutable between reloads.

use std::net::IpAddr;
use std::sync::Arc;

use super::backend::{Backend, LoadedBackend};
use super::layouts::Layouts;
use super::outcome_counters::CallOutcome;
use super::plan::{Plan, PlanCounters};
use crate::Key;
use crate::engine::general;
use crate::engine::update::Request;
use crate::key::{KeyHash, Secret};
use crate::registry::config::{LimitSettings, Mode};
use crate::registry::keys::network::Network;
use crate::registry::keys::pattern::KeyMap;

/// The list that a key is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyList {
    Exempt,
    Blocked,
}

/// Returns the key that is counted, which for an IPv6 address is its prefix.
#[inline(always)]
pub(crate) fn to_counted_key(key: Key<'_>, ipv6_prefix: u8) -> Key<'_> {
    match key {
        Key::Address(address @ IpAddr::V6(_)) => {
            Key::Address(Network::to_client_address(address, ipv6_prefix))
        }
        key => key,
    }
}

pub(crate) struct Policy {
    pub(crate) settings: Arc<LimitSettings>,
    pub(crate) backend: Backend,
    /// In the order of [`LimitSettings::list_plans`].
    plans: Vec<Plan>,
    /// The index of the first plan that has a lock-out.
    lockout_plan_index: Option<usize>,
    pub(crate) layouts: Layouts,
    lists: KeyMap<KeyList>,
    /// Indexes into `plans`.
    overrides: KeyMap<usize>,
    pub(crate) secret: Arc<Secret>,
}

/// The policy of a limit that the rules do not define.
impl Default for Policy {
    fn default() -> Self {
        let plans = vec![Plan::new(&[], PlanCounters::Unlimited)];
        Self::new(
            Arc::default(),
            Backend::default(),
            plans,
            Layouts::default(),
            Secret::get_global(),
        )
    }
}

impl Policy {
    fn new(
        settings: Arc<LimitSettings>,
        backend: Backend,
        plans: Vec<Plan>,
        layouts: Layouts,
        secret: &Arc<Secret>,
    ) -> Self {
        let exempt = settings
            .exempt
            .iter()
            .map(|pattern| (pattern, KeyList::Exempt));
        let blocked = settings
            .blocked
            .iter()
            .map(|pattern| (pattern, KeyList::Blocked));
        Self {
            lists: KeyMap::new(exempt.chain(blocked), secret),
            overrides: KeyMap::new(
                settings.overrides.keys().zip(1 + settings.plans.len()..),
                secret,
            ),
            secret: secret.clone(),
            lockout_plan_index: plans.iter().position(|plan| plan.has_lockout),
            settings,
            backend,
            plans,
            layouts,
        }
    }

    /// Returns the next policy, for `settings` that have been `loaded` after this one's.
    pub(crate) fn reload(
        &self,
        settings: Arc<LimitSettings>,
        loaded: LoadedBackend,
        secret: &Arc<Secret>,
        now: u64,
    ) -> Self {
        let rules = settings.list_plans();
        debug_assert_eq!(rules.len(), loaded.plan_counters.len());
        let mut plans: Vec<_> = rules
            .iter()
            .zip(loaded.plan_counters)
            .map(|(rules, counters)| Plan::new(rules, counters))
            .collect();
        let is_same_backend = self.backend.get_id() == loaded.backend.get_id();
        let layouts = self
            .layouts
            .reload(&mut plans, &rules, is_same_backend, now);
        let secret = match &loaded.backend {
            Backend::Host(limit) => limit.secret.as_ref().unwrap_or(secret).clone(),
            _ => secret.clone(),
        };
        Self::new(settings, loaded.backend, plans, layouts, &secret)
    }

    pub(crate) fn get_default_plan(&self) -> &Plan {
        &self.plans[0]
    }

    pub(crate) fn iter_named_plans(&self) -> impl Iterator<Item = (&str, &Plan)> {
        self.settings
            .plans
            .keys()
            .map(String::as_str)
            .zip(&self.plans[1..])
    }

    /// Returns the default plan, the named plans and the overrides.
    pub(crate) fn get_plans(&self) -> &[Plan] {
        &self.plans
    }

    /// Returns a plan with the limit's lock-out, if there is one and `plan` lacks it.
    #[inline(always)]
    pub(crate) fn find_other_lockout_plan(&self, plan: &Plan) -> Option<&Plan> {
        self.plans
            .get(self.lockout_plan_index.filter(|_| !plan.has_lockout)?)
    }

    /// Returns the key that is [counted](to_counted_key), and its hash.
    #[inline(always)]
    pub(crate) fn hash_key<'a>(&self, key: Key<'a>) -> (Key<'a>, KeyHash) {
        let key = to_counted_key(key, self.settings.ipv6_prefix);
        (key, self.secret.hash_key(key))
    }

    /// Returns the list that contains a key. `address` is the key as the caller gave it, if that is
    /// an address.
    #[inline(always)]
    pub(crate) fn find_list(&self, key_hash: KeyHash, address: Option<IpAddr>) -> Option<KeyList> {
        self.lists.get(key_hash, address)
    }

    /// Returns how a key's call is counted, if the mode or a list decides it and the rules do not.
    #[inline(always)]
    pub(crate) fn find_bypass(
        &self,
        key_hash: KeyHash,
        address: Option<IpAddr>,
    ) -> Option<CallOutcome> {
        // One `match` on the mode would compile to an indirect jump, which Go's leaf functions may
        // not have.
        let mode = self.settings.mode;
        if mode == Mode::Off {
            return Some(CallOutcome::Unlimited);
        }
        if mode == Mode::Block {
            return Some(CallOutcome::Blocked);
        }
        Some(match self.find_list(key_hash, address)? {
            KeyList::Exempt => CallOutcome::Exempt,
            KeyList::Blocked if mode == Mode::Shadow => CallOutcome::WouldRefuse,
            KeyList::Blocked => CallOutcome::Blocked,
        })
    }

    /// Returns the override for `key_hash` or `address`, or if there is none, `selected_plan`.
    #[inline(always)]
    pub(crate) fn find_plan<'a>(
        &'a self,
        key_hash: KeyHash,
        address: Option<IpAddr>,
        selected_plan: &'a Plan,
    ) -> &'a Plan {
        self.find_override(key_hash, address)
            .unwrap_or(selected_plan)
    }

    #[inline(always)]
    pub(crate) fn find_override(
        &self,
        key_hash: KeyHash,
        address: Option<IpAddr>,
    ) -> Option<&Plan> {
        self.plans.get(self.overrides.get(key_hash, address)?)
    }

    /// Resets `key_hash` on every counter that the limit has on this machine.
    pub(crate) fn reset_local_counters(&self, key_hash: KeyHash) {
        if let Backend::Process(tables) = &self.backend {
            for counter in tables.iter_counters() {
                let _ =
                    general::apply_to_all(std::slice::from_ref(counter), key_hash, Request::Reset);
            }
            return;
        }
        for plan in self.layouts.iter_active_plans() {
            plan.reset_local_key(key_hash);
        }
    }
}

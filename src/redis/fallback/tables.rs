//! The part of a limit's fallback that all of its plans share.

use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam_utils::CachePadded;

use super::denials::DenialCache;
use super::share::get_overrun_rules;
use crate::clock::Clock;
use crate::engine::pause::{self, PauseTable};
use crate::engine::update::{Request, apply};
use crate::engine::{PlanCounter, TableSet};
use crate::key::KeyHash;
use crate::memory::get_fork_count;
use crate::redis::script::RuleList;
use crate::store::table::Table;
use crate::store::{FastCounter, Role};
use crate::sync::hint::{AtomicBool, AtomicU64};
use crate::sync::{Relaxed, lock};
use crate::{Decision, Rule};

const STRIPE_COUNT: usize = 32;

#[derive(Default)]
pub(super) struct Stripe {
    pub(super) denials: DenialCache,
    /// When the fallback last decided a call for one of the stripe's keys.
    pub(super) last_fallback_at: Option<u64>,
}

/// One limit's tables, as of one load of its rules.
pub(in crate::redis) struct FallbackTables {
    pub(in crate::redis) mirror: TableSet,
    pub(super) overruns: TableSet,
    pub(super) unscaled: TableSet,
    pub(super) ledger: TableSet,
    /// The pauses that Redis has reported or the fallback has started. Every load has the same table.
    pauses: Arc<PauseTable>,
    pub(super) has_permit_sets: bool,
    /// The number of nodes at the fallback's last decision, which sets the ledger's rate. It guards
    /// no memory.
    pub(super) node_count: AtomicU64,
    /// Whether the ledger may have usage from when the limit was local. It guards no memory.
    has_local_usage: AtomicBool,
    /// Every load of the limit in one process has the same stripes.
    stripes: Arc<[CachePadded<Mutex<Stripe>>; STRIPE_COUNT]>,
    pub(super) clock: Clock,
    pub(super) max_keys: usize,
    /// The fork count of the process that the stripes, the ledger and the permits belong to.
    pub(super) fork_count: u64,
}

pub(super) fn get_rate_rules(rules: &[Rule]) -> Vec<Rule> {
    rules
        .iter()
        .copied()
        .filter(|rule| rule.is_rate())
        .collect()
}

/// Returns the rules of a plan that have unscaled counters.
pub(super) fn get_unscaled_rules(rules: &[Rule]) -> Vec<Rule> {
    let has_lockout = rules.iter().any(|rule| rule.is_lockout());
    if has_lockout {
        get_rate_rules(rules)
    } else {
        Vec::new()
    }
}

pub(super) fn has_keys(counter: &PlanCounter) -> bool {
    counter.0.table.len() > 0
}

/// Returns the successor of `old` for the rules that `select_rules` takes from each of `plans`.
fn reload_selected(
    old: &TableSet,
    plans: &[Vec<Rule>],
    select_rules: fn(&[Rule]) -> Vec<Rule>,
    clock: &Clock,
    max_keys: usize,
) -> TableSet {
    let plans: Vec<_> = plans.iter().map(|rules| select_rules(rules)).collect();
    old.reload(&plans, clock, max_keys, |_| None)
}

impl FallbackTables {
    /// Returns the first tables for `plans`. The ledger takes over `local_tables`, so that Redis is
    /// charged with their usage.
    pub(super) fn new(
        local_tables: Option<&TableSet>,
        plans: &[Vec<Rule>],
        clock: &Clock,
        max_keys: usize,
    ) -> Self {
        let empty = TableSet::default();
        let old_ledger = local_tables.unwrap_or(&empty);
        let tables = Self {
            mirror: empty.reload(plans, clock, max_keys, |_| None),
            overruns: reload_selected(&empty, plans, get_overrun_rules, clock, max_keys),
            unscaled: reload_selected(&empty, plans, get_unscaled_rules, clock, max_keys),
            has_permit_sets: RuleList::needs_permit_set(plans.iter().flatten()),
            ledger: reload_selected(old_ledger, plans, get_rate_rules, clock, max_keys),
            node_count: AtomicU64::new(1),
            has_local_usage: AtomicBool::new(local_tables.is_some()),
            pauses: Arc::default(),
            stripes: Arc::default(),
            clock: clock.clone(),
            max_keys,
            fork_count: get_fork_count(),
        };
        tables.update_has_local_usage();
        tables
    }

    /// Returns the tables for `plans`, which keep the usage in these.
    pub(super) fn reload(&self, plans: &[Vec<Rule>], max_keys: usize) -> Self {
        let clock = &self.clock;
        Self {
            mirror: self.mirror.reload(plans, clock, max_keys, |_| None),
            overruns: reload_selected(&self.overruns, plans, get_overrun_rules, clock, max_keys),
            unscaled: reload_selected(&self.unscaled, plans, get_unscaled_rules, clock, max_keys),
            has_permit_sets: RuleList::needs_permit_set(plans.iter().flatten()),
            ledger: reload_selected(&self.ledger, plans, get_rate_rules, clock, max_keys),
            node_count: AtomicU64::new(self.node_count.load(Relaxed)),
            has_local_usage: AtomicBool::new(self.has_local_usage.load(Relaxed)),
            pauses: self.pauses.clone(),
            stripes: self.stripes.clone(),
            clock: clock.clone(),
            max_keys,
            fork_count: self.fork_count,
        }
    }

    /// Returns a forked child's tables for the same `plans`. It keeps the mirror's balances. The
    /// ledger and the permits are the parent's, and a thread that the child does not have may hold
    /// a stripe's lock.
    pub(super) fn create_for_child(&self, plans: &[Vec<Rule>]) -> Self {
        // A stripe that was left half updated must not even be dropped.
        std::mem::forget(self.stripes.clone());
        let clock = &self.clock;
        let max_keys = self.max_keys;
        let create_permit_table = |rule| Some(Table::new_shared(rule, clock, max_keys));
        Self {
            mirror: self
                .mirror
                .reload(plans, clock, max_keys, create_permit_table),
            unscaled: reload_selected(&self.unscaled, plans, get_unscaled_rules, clock, max_keys),
            pauses: self.pauses.clone(),
            ..Self::new(None, plans, clock, max_keys)
        }
    }

    pub(super) fn lock_stripe(&self, key: KeyHash) -> MutexGuard<'_, Stripe> {
        lock(&self.stripes[key.shard() % STRIPE_COUNT])
    }

    /// Removes the cached denial of `key`, under whichever plan it was made.
    pub(in crate::redis) fn remove_denial(&self, key: KeyHash) {
        self.lock_stripe(key).denials.remove(key);
    }

    /// Resets `key` under every plan. Its permits stay.
    pub(in crate::redis) fn reset_key(&self, key: KeyHash) {
        let mut stripe = self.lock_stripe(key);
        stripe.denials.remove(key);
        for counter in self.iter_sets().flat_map(TableSet::iter_counters) {
            apply(counter, key, Request::Reset);
        }
        self.set_pause(key, 0);
    }

    pub(super) fn get_pause_nanos(&self, key: KeyHash) -> u64 {
        let counter = self.pauses.get();
        counter.map_or(0, |counter| pause::get_pause_nanos(counter, key))
    }

    /// See [`pause::extend_pause`]. The caller must hold the lock of the key's stripe.
    pub(super) fn extend_pause(&self, key: KeyHash, duration_nanos: u64) -> Decision {
        let counter = self.pauses.get_or_create(&self.clock, self.max_keys);
        pause::extend_pause(counter, key, duration_nanos)
    }

    /// Makes the pause of `key` end in `duration_nanos`. The caller must hold the lock of its stripe.
    pub(super) fn set_pause(&self, key: KeyHash, duration_nanos: u64) {
        if let Some(counter) = self.pauses.get() {
            pause::clear_pause(counter, key);
        }
        if duration_nanos > 0 {
            let _ = self.extend_pause(key, duration_nanos);
        }
    }

    /// Returns false once the ledger has nothing to charge Redis with.
    pub(super) fn has_unsynced_usage(&self) -> bool {
        self.ledger
            .iter_counters()
            .any(|counter| counter.get_role() == Role::Rate && has_keys(counter))
    }

    /// Returns whether the ledger's usage may leave a debt in Redis. Usage from a local limit may
    /// not, because each node had the whole limit.
    pub(in crate::redis) fn may_charge_debt(&self) -> bool {
        !self.has_local_usage.load(Relaxed)
    }

    /// Does a step of maintenance on tables that may get no calls.
    pub(super) fn run_maintenance(&self) {
        self.iter_sets().for_each(TableSet::run_maintenance);
    }

    /// Lets the ledger's usage leave a debt again, if it has none from a local limit any more.
    pub(super) fn update_has_local_usage(&self) {
        if self.has_local_usage.load(Relaxed) && !self.has_unsynced_usage() {
            self.has_local_usage.store(false, Relaxed);
        }
    }

    pub(in crate::redis) fn get_memory_bytes(&self) -> usize {
        self.iter_sets().map(TableSet::get_memory_bytes).sum()
    }

    fn iter_sets(&self) -> impl Iterator<Item = &TableSet> {
        [&self.mirror, &self.overruns, &self.unscaled, &self.ledger].into_iter()
    }
}

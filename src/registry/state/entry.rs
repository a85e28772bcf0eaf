//! The state of one limit name in a registry: its active policy, wait queues and statistics.

use std::sync::{Arc, Mutex, OnceLock};

use super::backend::Backend;
use super::custom_layouts::CustomLayouts;
use super::custom_rules::CustomRules;
use super::denial_sample::DenialSample;
use super::outcome_counters::{CallOutcome, OutcomeCounters};
use super::pauses::Pauses;
use super::plan::{Plan, PlanCounters};
use super::plan_numbers::{CUSTOM_PLAN_NUMBER, DEFAULT_PLAN_NUMBER, PlanNumbers};
use super::policy::Policy;
use super::statistics::{DEFAULT_PLAN_NAME, LimitStatistics};
use super::stored_key::StoredKey;
use crate::append_map::AppendMap;
use crate::clock::Clock;
use crate::engine::pause::PauseTable;
use crate::key::{KeyHash, Secret};
use crate::limiter::reservation::allocate_owner_id;
use crate::memory::{Live, Pin, pin};
use crate::registry::config::Mode;
use crate::store::host::{Host, HostCounter, HostPermits};
use crate::store::table::Table;
use crate::sync::hint::AtomicBool;
use crate::sync::lock;
use crate::wait_queue::WaitQueue;

pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) current: Live<ActivePolicy>,
    /// Identifies this limit's reservations.
    pub(crate) owner_id: u64,
    pub(crate) clock: Clock,
    /// Set before the first in-flight rule in the process becomes active, and used by every later
    /// one. So a permit is released where it was acquired, after any reload.
    pub(crate) permit_table: OnceLock<Arc<Table>>,
    /// Set before the first in-flight rule in a host file becomes active, and used by every later
    /// one.
    pub(crate) host_permits: OnceLock<HostPermits>,
    /// The pauses while the limit is in the process. It is created under the lock of `custom_layouts`.
    pub(crate) pause_table: PauseTable,
    /// Outgoing calls that wait for a permit, or for tokens that cannot be reserved.
    pub(crate) permit_waiters: Arc<WaitQueue<KeyHash>>,
    /// Outgoing calls that wait for a guard's bulkhead first. Only their costs are used.
    pub(crate) guard_waiters: Arc<WaitQueue<KeyHash>>,
    pub(crate) plans: Mutex<PlanNumbers>,
    /// Also held to create a template, and from loading a policy until it is active. So no table is
    /// added to a backend that has a successor.
    pub(crate) custom_layouts: Mutex<CustomLayouts>,
    /// Whether the limit has ever had custom rules. The flag guards no memory.
    pub(crate) has_custom_layouts: AtomicBool,
    /// The registry's host file, which has the statistics of every defined limit, even one in Redis.
    host: Option<Arc<Host>>,
    pub(crate) statistics: Mutex<LimitStatistics>,
}

/// What the fast path must look up before it can use the plan that the caller has selected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lookup {
    Nothing,
    /// The mode, the lists, the overrides and the pauses in the process.
    Exceptions,
    /// No call has a fast path.
    Unsupported,
}

/// A policy, with copies of the fields that the fast path reads, which save that path three loads.
pub(crate) struct ActivePolicy {
    pub(crate) default_plan: PlanEntry,
    /// Indexed by plan number minus 1. `None` for a plan that the rules do not define.
    plans: Vec<Option<PlanEntry>>,
    pub(crate) secret: Arc<Secret>,
    pub(crate) ipv6_prefix: u8,
    pub(crate) lookup: Lookup,
    pub(crate) policy: Arc<Policy>,
    pub(crate) pauses: Pauses,
    pub(crate) denial_sample: Arc<DenialSample>,
    /// The [templates](super::custom_rules) of custom rules, which count their calls as the default
    /// plan does.
    templates: AppendMap<PlanEntry>,
    /// Guards no memory, so accesses are relaxed.
    pub(crate) has_logged_template_error: AtomicBool,
}

/// A plan that a caller can select, and the outcome counters of its calls.
pub(crate) struct PlanEntry {
    pub(crate) plan: Plan,
    pub(crate) counters: Arc<OutcomeCounters>,
}

impl ActivePolicy {
    fn new(
        policy: Arc<Policy>,
        statistics: &mut LimitStatistics,
        plan_numbers: &mut PlanNumbers,
        pause_table: &PauseTable,
    ) -> Self {
        let mut plans = Vec::new();
        for (name, plan) in policy.iter_named_plans() {
            let number = plan_numbers.define_plan(name);
            plans.resize_with(plans.len().max(number), || None);
            plans[number - 1] = Some(PlanEntry {
                plan: plan.clone(),
                counters: statistics.get_or_create_counters(name),
            });
        }
        let settings = &policy.settings;
        let has_no_lists = settings.exempt.is_empty()
            && settings.blocked.is_empty()
            && settings.overrides.is_empty();
        let mut pauses = Pauses::default();
        match &policy.backend {
            Backend::Process(_) => pauses.in_process = pause_table.get().cloned(),
            Backend::Host(limit) => pauses.in_host = limit.pauses.clone(),
            #[cfg(feature = "redis")]
            Backend::Redis(_) => {}
        }
        let lookup = match settings.mode {
            Mode::Enforce if !policy.backend.is_local() => Lookup::Unsupported,
            Mode::Enforce if has_no_lists && pauses.in_process.is_none() => Lookup::Nothing,
            Mode::Enforce | Mode::Off => Lookup::Exceptions,
            Mode::Shadow | Mode::Block => Lookup::Unsupported,
        };
        Self {
            default_plan: PlanEntry {
                plan: policy.get_default_plan().clone(),
                counters: statistics.get_or_create_counters(DEFAULT_PLAN_NAME),
            },
            plans,
            secret: policy.secret.clone(),
            ipv6_prefix: settings.ipv6_prefix,
            lookup,
            policy,
            pauses,
            denial_sample: statistics.denial_sample.clone(),
            templates: AppendMap::new(),
            has_logged_template_error: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    fn get_template_hash(&self, custom_rules: &CustomRules) -> u64 {
        if let Backend::Host(_) = self.policy.backend {
            custom_rules.rules_hash
        } else {
            custom_rules.layout_hash
        }
    }

    #[inline(always)]
    pub(crate) fn find_template(&self, custom_rules: &CustomRules) -> Option<&PlanEntry> {
        self.templates
            .find(self.get_template_hash(custom_rules), |_| true)
    }

    pub(crate) fn insert_template(&self, custom_rules: &CustomRules, plan: Plan) {
        let counters = self.default_plan.counters.clone();
        let hash = self.get_template_hash(custom_rules);
        self.templates
            .get_or_insert(hash, |_| true, PlanEntry { plan, counters });
    }

    /// Returns the plan with `plan_number`, or `None` if the rules do not define it.
    #[inline(always)]
    pub(crate) fn find_plan_entry(&self, plan_number: usize) -> Option<&PlanEntry> {
        if plan_number == DEFAULT_PLAN_NUMBER {
            Some(&self.default_plan)
        } else {
            self.plans.get(plan_number - 1)?.as_ref()
        }
    }

    /// Returns the plan with `plan_number`, or the default plan if the rules do not define it.
    #[inline(always)]
    pub(crate) fn get_plan_entry(&self, plan_number: usize) -> &PlanEntry {
        self.find_plan_entry(plan_number)
            .unwrap_or(&self.default_plan)
    }
}

impl Entry {
    pub(crate) fn new(name: &str, clock: &Clock, host: Option<Arc<Host>>) -> Arc<Self> {
        let mut statistics = LimitStatistics::new(name, clock);
        let mut plans = PlanNumbers::default();
        let pause_table = PauseTable::default();
        Arc::new(Self {
            name: name.into(),
            current: Live::new(ActivePolicy::new(
                Arc::default(),
                &mut statistics,
                &mut plans,
                &pause_table,
            )),
            owner_id: allocate_owner_id(),
            clock: clock.clone(),
            permit_table: OnceLock::new(),
            host_permits: OnceLock::new(),
            pause_table,
            permit_waiters: WaitQueue::new(),
            guard_waiters: WaitQueue::new(),
            plans: Mutex::new(plans),
            custom_layouts: Mutex::default(),
            has_custom_layouts: AtomicBool::new(false),
            host,
            statistics: Mutex::new(statistics),
        })
    }

    pub(crate) fn get_policy(&self) -> Arc<Policy> {
        self.current.get(&pin()).policy.clone()
    }

    /// Lets the limit release the permits of `plan`, if that has an in-flight rule in a host file.
    /// The caller must hold the lock of `custom_layouts`.
    pub(crate) fn register_host_permits(&self, plan: &Plan) {
        if let PlanCounters::Host(counters) = &plan.counters
            && let Some(host_permits) = counters.iter().find_map(HostCounter::get_permit_store)
        {
            match self.host_permits.get() {
                Some(earlier_permits) => earlier_permits.append(host_permits),
                None => _ = self.host_permits.set(host_permits),
            }
        }
    }

    /// Makes `policy` active. The caller must hold the lock of `custom_layouts`.
    pub(crate) fn set_policy(&self, policy: Arc<Policy>) {
        if let Some(plan) = policy
            .get_plans()
            .iter()
            .find(|plan| plan.has_in_flight_rule)
        {
            self.register_host_permits(plan);
        }
        let file = self.host.as_ref().map(|host| host.get_file());
        let mut statistics = lock(&self.statistics);
        // An undefined name may come from a request, and must take no space in the file.
        if let Some(file) =
            file.filter(|file| file.shares_statistics() && policy.settings.is_defined)
        {
            statistics.move_to_file(file, &self.clock);
        }
        self.current.replace(|_| {
            ActivePolicy::new(
                policy,
                &mut statistics,
                &mut lock(&self.plans),
                &self.pause_table,
            )
        });
        drop(statistics);
        self.permit_waiters.notify_all();
    }

    /// Counts `outcome` under `plan_entry`. `get_key` returns the counted key, and is called only
    /// for a denial that is sampled.
    #[inline(always)]
    pub(crate) fn count_outcome(
        &self,
        plan_entry: &PlanEntry,
        outcome: CallOutcome,
        key_hash: KeyHash,
        get_key: impl FnOnce() -> StoredKey,
        pin: &Pin,
    ) {
        plan_entry.counters.count_outcome(outcome, pin);
        if outcome.is_denial() && !plan_entry.counters.skip_denial(pin) {
            let skip_count = self
                .current
                .get(pin)
                .denial_sample
                .record_denial(key_hash, get_key());
            plan_entry.counters.set_skip_count(skip_count, pin);
        }
    }

    /// Counts a call as having an unknown plan, if `current` does not define `plan_number`.
    pub(crate) fn count_unknown_plan(&self, current: &ActivePolicy, plan_number: usize, pin: &Pin) {
        if plan_number != CUSTOM_PLAN_NUMBER && current.find_plan_entry(plan_number).is_none() {
            current.default_plan.counters.count_unknown_plan(pin);
        }
    }
}

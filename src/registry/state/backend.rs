//! Where one limit keeps its counters: in the process, in a host file or in Redis.

use std::mem::{Discriminant, discriminant};
use std::sync::{Arc, OnceLock};

use super::plan::PlanCounters;
#[cfg(feature = "redis")]
use crate::Store;
use crate::clock::Clock;
use crate::engine::TableSet;
#[cfg(feature = "redis")]
use crate::redis::SharedLimit;
use crate::registry::config::LimitSettings;
use crate::rule::quote;
use crate::store::host::{Host, HostLimit};
use crate::store::table::Table;
use crate::store::{FastCounter, Role};
use crate::{Rule, RuleError};

/// A limit's counters, as of one load of its rules.
pub(crate) enum Backend {
    Process(TableSet),
    Host(HostLimit),
    #[cfg(feature = "redis")]
    Redis(SharedLimit),
}

/// A backend that continues from the usage in its predecessor, with each plan's counters in it.
pub(crate) struct LoadedBackend {
    pub(crate) backend: Backend,
    /// In the order of [`LimitSettings::list_plans`].
    pub(crate) plan_counters: Vec<PlanCounters>,
}

/// Equal for two loads of a limit if the same rules have the same counters in both.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BackendId {
    kind: Discriminant<Backend>,
    reset_salt: u64,
}

impl Default for Backend {
    fn default() -> Self {
        Self::Process(TableSet::default())
    }
}

impl Backend {
    /// Loads `settings` into this process. `permit_table` is set for the first in-flight rule, and
    /// serves every later one.
    pub(crate) fn load_in_process(
        &self,
        settings: &LimitSettings,
        clock: &Clock,
        permit_table: &OnceLock<Arc<Table>>,
    ) -> LoadedBackend {
        let plans = settings.list_plans();
        let no_tables = TableSet::default();
        let old_tables = self.get_tables().unwrap_or(&no_tables);
        let create_permit_table = |rule| match old_tables
            .iter_counters()
            .find(|counter| counter.get_role() == Role::InFlight)
        {
            Some(old_counter) => old_counter.0.table.clone(),
            None => Table::new_shared(rule, clock, settings.max_keys),
        };
        let get_permit_table = |rule| {
            Some(
                permit_table
                    .get_or_init(|| create_permit_table(rule))
                    .clone(),
            )
        };
        let tables = old_tables.reload(&plans, clock, settings.max_keys, get_permit_table);
        let bind = |(index, rules): (usize, &Vec<_>)| {
            PlanCounters::Process(tables.bind_plan(rules, index == 0))
        };
        LoadedBackend {
            plan_counters: plans.iter().enumerate().map(bind).collect(),
            backend: Self::Process(tables),
        }
    }

    /// Loads `settings` as the limit `name` in the file of `host`. A failure leaves the active
    /// rules unchanged.
    pub(crate) fn load_in_host(
        &self,
        settings: &LimitSettings,
        host: &Host,
        name: &str,
    ) -> Result<LoadedBackend, String> {
        let old_limit = if let Self::Host(limit) = self {
            limit.clone()
        } else {
            HostLimit::default()
        };
        // Format 1 derives a counter's salt from the first rule that uses it, with overrides before
        // named plans.
        let mut plans = settings.list_plans();
        plans[1..].rotate_left(settings.plans.len());
        let loaded = host.load_limit(name, &old_limit, &plans);
        let (limit, mut plan_counters) = loaded.map_err(|_| {
            format!(
                "the host file has no capacity for the rules of limit {}; set a higher max_keys, \
                 and run `limitry resize`",
                quote(name)
            )
        })?;
        plan_counters[1..].rotate_right(settings.plans.len());
        let bind = |counters: Vec<_>| PlanCounters::Host(Arc::new(counters.into_iter().collect()));
        Ok(LoadedBackend {
            backend: Self::Host(limit),
            plan_counters: plan_counters.into_iter().map(bind).collect(),
        })
    }

    /// Loads `settings` as the limit `name` in `store`.
    #[cfg(feature = "redis")]
    pub(crate) fn load_in_redis(
        &self,
        settings: &LimitSettings,
        store: &Store,
        name: &str,
    ) -> LoadedBackend {
        let (old_limit, local_tables) = match self {
            Self::Redis(limit) => (Some(limit), None),
            _ => (None, self.get_tables()),
        };
        let plans = settings.list_plans();
        let (limit, limiters) = SharedLimit::load(
            old_limit,
            local_tables,
            store,
            name,
            &plans,
            settings.max_keys,
            settings.fallback,
        );
        LoadedBackend {
            backend: Self::Redis(limit),
            plan_counters: limiters.into_iter().map(PlanCounters::Redis).collect(),
        }
    }

    /// Returns the counters of a [template](super::custom_rules) for `rules`. `host` is the
    /// registry's host file, if it has one, with the limit's name.
    pub(crate) fn bind_template(
        &self,
        rules: &[Rule],
        max_keys: usize,
        clock: &Clock,
        permit_table: &OnceLock<Arc<Table>>,
        host: Option<(&Host, &str)>,
    ) -> Result<PlanCounters, RuleError> {
        match self {
            Self::Process(tables) => {
                let create_table = |rule: Rule| {
                    let create = || Table::new_shared(rule, clock, max_keys);
                    if rule.is_in_flight() {
                        permit_table.get_or_init(create).clone()
                    } else {
                        create()
                    }
                };
                Ok(PlanCounters::Template(
                    tables.bind_custom_plan(rules, create_table),
                ))
            }
            Self::Host(limit) => {
                let (host, name) = host.expect("a limit in a host file has a host");
                let counters = host.bind_custom_plan(name, limit, rules).map_err(|_| {
                    RuleError::for_capacity(format!(
                        "the host file has no space for more distinct rules, so the limit {} cannot \
                         use \"{}\"; set a higher max_keys, and run `limitry resize`", quote(name), rules[0]
                    ))
                })?;
                Ok(PlanCounters::Host(Arc::new(counters.into_iter().collect())))
            }
            #[cfg(feature = "redis")]
            Self::Redis(limit) => Ok(PlanCounters::Redis(limit.with_custom_rules(rules))),
        }
    }

    /// Returns the in-process tables: the counters themselves, or the local mirror of Redis. A host
    /// file has none.
    pub(crate) fn get_tables(&self) -> Option<&TableSet> {
        match self {
            Self::Process(tables) => Some(tables),
            Self::Host(_) => None,
            #[cfg(feature = "redis")]
            Self::Redis(limit) => Some(limit.get_mirror()),
        }
    }

    pub(crate) fn get_id(&self) -> BackendId {
        BackendId {
            kind: discriminant(self),
            reset_salt: match self {
                Self::Host(limit) => limit.reset_salt,
                _ => 0,
            },
        }
    }

    pub(crate) fn get_name(&self) -> &'static str {
        match self {
            Self::Process(_) => "process",
            Self::Host(_) => "host",
            #[cfg(feature = "redis")]
            Self::Redis(_) => "redis",
        }
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::Process(_) | Self::Host(_))
    }

    /// For a limit in Redis, registers this process as one of the nodes among which the fallback
    /// divides the limit.
    pub(crate) fn join_fleet(&self) {
        #[cfg(feature = "redis")]
        if let Self::Redis(limit) = self {
            limit.join_fleet();
        }
    }

    pub(crate) fn get_key_count(&self) -> usize {
        self.get_tables().map_or(0, TableSet::get_key_count)
    }

    pub(crate) fn get_memory_bytes(&self) -> usize {
        #[cfg(feature = "redis")]
        if let Self::Redis(limit) = self {
            return limit.get_memory_bytes();
        }
        self.get_tables().map_or(0, TableSet::get_memory_bytes)
    }
}

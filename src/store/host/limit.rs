//! Creates the counters for a limit's plans in a host file.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::counter::HostCounter;
use super::file::HostFile;
use super::pauses::HostPauses;
use super::placement::Placement;
use super::process_leases::ProcessLeases;
use crate::Rule;
use crate::append_map::AppendMap;
use crate::key::Secret;
use crate::memory::pin;
use crate::rule::{CounterKey, CounterSet, get_counter_keys};
use crate::store::CounterError;
use crate::sync::lock;

/// A host file as one registry uses it.
pub(crate) struct Host {
    /// Locked to load rules and to read metrics, and never for a decision.
    pub(crate) file: Mutex<OpenFile>,
    /// The secret of the first file that was opened.
    pub(crate) first_secret: Arc<Secret>,
    /// The same file as in `file`, for a decision to read without the lock.
    #[cfg(not(limitry_loom))]
    pub(crate) current_file: crate::memory::Live<Arc<HostFile>>,
}

/// The file that rules are loaded into, until another replaces it at its path.
pub(crate) struct OpenFile {
    pub(crate) file: Arc<HostFile>,
    /// Created when the first in-flight rule is loaded.
    leases: Option<Arc<ProcessLeases>>,
}

/// One process's state for one limit in a host file, as of one load of the limit's rules.
#[derive(Clone, Default)]
pub(crate) struct HostLimit {
    counters: CounterSet,
    placements: HashMap<CounterKey, Arc<Placement>>,
    /// The counters of this load or an earlier one that custom rules have used too.
    custom_counters: Arc<AppendMap<CounterKey>>,
    /// The file that the limit was loaded into.
    file: Option<Arc<HostFile>>,
    /// Changes with each [reset of the whole limit](super::limit_reset).
    pub(crate) reset_salt: u64,
    /// The secret of the file that the limit was loaded into.
    pub(crate) secret: Option<Arc<Secret>>,
    /// The limit's pauses in that file.
    pub(crate) pauses: Option<Arc<HostPauses>>,
}

impl HostLimit {
    /// Returns whether the limit `name` has been reset as a whole since this load.
    pub(crate) fn has_been_reset(&self, name: &str) -> bool {
        let file = self.file.as_ref();
        file.is_some_and(|file| file.read_reset_salt(name) != self.reset_salt)
    }
}

impl OpenFile {
    pub(crate) fn new(file: HostFile) -> Self {
        Self {
            file: Arc::new(file),
            leases: None,
        }
    }

    fn get_leases(&mut self, hold_nanos: u64) -> Arc<ProcessLeases> {
        let leases = self
            .leases
            .get_or_insert_with(|| Arc::new(ProcessLeases::new(self.file.clone())));
        leases.renewer.add_hold(hold_nanos);
        leases.clone()
    }
}

impl HostFile {
    /// Adds each rule of `plans` to the catalog.
    pub(super) fn register_rules(&self, plans: &[Vec<Rule>]) -> Result<(), CounterError> {
        let mut registered = HashSet::new();
        for &rule in plans.iter().flatten() {
            if !rule.is_in_flight() && registered.insert(rule) {
                self.get_or_create_generation(rule)?;
            }
        }
        Ok(())
    }
}

impl Host {
    pub(crate) fn new(file: HostFile) -> Self {
        let open_file = OpenFile::new(file);
        Self {
            first_secret: open_file.file.secret.clone(),
            #[cfg(not(limitry_loom))]
            current_file: crate::memory::Live::new(open_file.file.clone()),
            file: Mutex::new(open_file),
        }
    }

    pub(crate) fn get_file(&self) -> Arc<HostFile> {
        lock(&self.file).file.clone()
    }

    /// Makes later loads use `file`, and returns the one that they used before.
    pub(crate) fn replace_file(&self, file: OpenFile) -> OpenFile {
        #[cfg(not(limitry_loom))]
        self.current_file.replace(|_| file.file.clone());
        std::mem::replace(&mut lock(&self.file), file)
    }

    /// Loads the `plans` of the limit `name`, the default plan first, to replace those of `old`.
    /// Returns the counters of each plan, which continue from the usage that any process has stored
    /// under `name`. Fails if the file has no space for the rules.
    pub(crate) fn load_limit(
        &self,
        name: &str,
        old: &HostLimit,
        plans: &[Vec<Rule>],
    ) -> Result<(HostLimit, Vec<Vec<HostCounter>>), CounterError> {
        let file = self.get_file();
        // The rules are registered first, because that can fail, and changes nothing for the rules
        // in force.
        file.register_rules(plans)?;
        let counters = old
            .counters
            .reload_beside_custom_rules(plans, file.now(), |key| {
                old.custom_counters
                    .find(key.get_hash(), |&other| other == key)
                    .is_some()
            });
        let known_kinds = Arc::new(counters.iter_known_kinds().collect());
        let reset_salt = file.read_reset_salt(name);
        let placements: HashMap<_, _> = file
            .assign_placements(name, plans, &counters, &old.counters, &known_kinds)?
            .into_iter()
            .map(|(key, placement)| (key, placement.after_reset(reset_salt)))
            .collect();

        let mut plan_counters = Vec::new();
        for rules in plans {
            let mut rule_counters = Vec::new();
            for (&rule, key) in rules.iter().zip(get_counter_keys(rules)) {
                rule_counters.push(self.create_counter(&file, rule, placements[&key].clone())?);
            }
            plan_counters.push(rule_counters);
        }
        Ok((
            HostLimit {
                counters,
                placements,
                custom_counters: old.custom_counters.clone(),
                secret: Some(file.secret.clone()),
                pauses: Some(HostPauses::new(&file, name, Rule::for_pauses(), reset_salt).into()),
                reset_salt,
                file: Some(file),
            },
            plan_counters,
        ))
    }

    /// Returns the counters of custom `rules` for `limit`, whose name is `name`. Fails if the file
    /// has no space for the rules.
    #[cfg(not(limitry_loom))]
    pub(crate) fn bind_custom_plan(
        &self,
        name: &str,
        limit: &HostLimit,
        rules: &[Rule],
    ) -> Result<Vec<HostCounter>, CounterError> {
        let file = limit.file.as_ref().expect("the limit has been loaded");
        let bind = |(&rule, key): (&Rule, CounterKey)| {
            if !rule.is_in_flight() && !file.can_store_custom_rule(rule) {
                return Err(CounterError::NoCapacity);
            }
            let placement = match limit.placements.get(&key) {
                Some(placement) => {
                    limit
                        .custom_counters
                        .get_or_insert(key.get_hash(), |&other| other == key, key);
                    placement.clone()
                }
                None => file
                    .create_custom_placement(name, key)?
                    .after_reset(limit.reset_salt),
            };
            self.create_counter(file, rule, placement)
        };
        rules
            .iter()
            .zip(get_counter_keys(rules))
            .map(bind)
            .collect()
    }

    fn create_counter(
        &self,
        file: &Arc<HostFile>,
        rule: Rule,
        placement: Arc<Placement>,
    ) -> Result<HostCounter, CounterError> {
        let leases = rule
            .is_in_flight()
            .then(|| lock(&self.file).get_leases(rule.period));
        let counter = HostCounter::new(file.clone(), rule, placement, leases);
        if !rule.is_in_flight() {
            counter.get_generation(&pin())?;
        }
        Ok(counter)
    }

    /// Waits until the rules that have been loaded are on the disk.
    pub(crate) fn flush(&self) {
        self.get_file().flush_catalog();
    }
}

//! Tracks which limit names the rules define, which have handles, and which were recently removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::Catalog;
use crate::registry::config::RulesFile;
use crate::registry::state::policy::Policy;
use crate::rule::quote;
use crate::{RegistryError, RegistryErrorKind};

/// How many unknown names are logged between two reloads. A program may take its names from
/// requests.
const MAX_LOGGED_NAMES: usize = 32;
/// How long a limit that was removed from the rules keeps its usage, in case the removal was a
/// mistake.
const REMOVED_RETENTION_NANOS: u64 = 600 * 1_000_000_000;

#[derive(Default)]
pub(crate) struct Names {
    pub(crate) defined_names: Arc<BTreeSet<String>>,
    /// The catalog of each limit that was built in code, and that this registry reports on.
    pub(crate) registered_catalogs: BTreeMap<String, Arc<Catalog>>,
    /// How many `NameReference`s each name has.
    reference_counts: BTreeMap<String, usize>,
    /// The unknown names that have been logged, in quoted form.
    logged_names: BTreeSet<String>,
    /// For each removed limit: the time of its removal, and its last policy.
    removed_limits: BTreeMap<String, (u64, Arc<Policy>)>,
}

impl Names {
    /// Fails if `file` omits a defined limit on which the program holds a handle, or has the name of a
    /// registered limit.
    pub(crate) fn check_removals(&self, file: &RulesFile) -> Result<(), RegistryError> {
        if let Some(name) = self
            .registered_catalogs
            .keys()
            .find(|name| file.limits.contains_key(*name))
        {
            let message = format!(
                "the rules define the limit {}, which the program has built in code",
                quote(name)
            );
            return Err(RegistryError::new(RegistryErrorKind::InvalidRules, message));
        }
        let is_dropped =
            |name: &&String| self.defined_names.contains(*name) && !file.limits.contains_key(*name);
        let Some(name) = self.reference_counts.keys().find(is_dropped) else {
            return Ok(());
        };
        let message = format!(
            "the limit {} is in use, and the new rules omit it; to disable it, keep it with mode = \"off\"",
            quote(name)
        );
        Err(RegistryError::new(RegistryErrorKind::LimitInUse, message))
    }

    pub(crate) fn set_defined_names(&mut self, file: &RulesFile) {
        self.defined_names = Arc::new(file.limits.keys().cloned().collect());
        self.logged_names.clear();
    }

    /// Returns the names of the defined and the registered limits.
    pub(crate) fn list_reported_names(&self) -> BTreeSet<String> {
        self.defined_names
            .iter()
            .chain(self.registered_catalogs.keys())
            .cloned()
            .collect()
    }

    pub(super) fn add_reference(&mut self, name: &str) {
        *self.reference_counts.entry(name.into()).or_default() += 1;
    }

    pub(super) fn remove_reference(&mut self, name: &str) {
        match self.reference_counts.get_mut(name) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.reference_counts.remove(name),
        }
    }

    pub(crate) fn has_handle(&self, name: &str) -> bool {
        self.reference_counts.contains_key(name)
    }

    pub(crate) fn is_needed(&self, name: &str) -> bool {
        self.defined_names.contains(name) || self.has_handle(name)
    }

    /// Returns whether to log `name` as unknown, and if so, records it as logged.
    pub(crate) fn register_unknown_name(&mut self, name: &str) -> bool {
        if self.defined_names.contains(name) || self.is_log_quota_reached() {
            return false;
        }
        self.logged_names.insert(quote(name))
    }

    /// Returns whether no more unknown names are logged until the next reload.
    pub(crate) fn is_log_quota_reached(&self) -> bool {
        self.logged_names.len() >= MAX_LOGGED_NAMES
    }

    /// Returns the last policy of the removed limit `name`, whose usage continues if the limit is
    /// defined again.
    pub(crate) fn get_removed_policy(&self, name: &str) -> Option<Arc<Policy>> {
        self.removed_limits
            .get(name)
            .map(|(_, policy)| policy.clone())
    }

    /// Saves `current` if the limit `name` is being removed at `now`. Discards any saved policy if
    /// the limit is defined.
    pub(crate) fn update_removed_limit(&mut self, name: &str, current: &Arc<Policy>, now: u64) {
        if self.defined_names.contains(name) {
            self.removed_limits.remove(name);
        } else if current.settings.is_defined {
            self.removed_limits
                .insert(name.into(), (now, current.clone()));
        }
    }

    pub(crate) fn expire_removed_limits(&mut self, now: u64) {
        self.removed_limits
            .retain(|_, (removed_at, _)| now.saturating_sub(*removed_at) < REMOVED_RETENTION_NANOS);
    }
}

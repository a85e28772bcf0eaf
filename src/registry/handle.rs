//! The public [`Registry`] handle: loads rules, and looks up limits and guards by name.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use log::Level;

use super::config::RulesFile;
use super::error::create_unknown_limit_error;
use super::fork_lock::log_message;
use super::reload::catalog::{Catalog, Contents};
use super::reload::watcher::{self, Watcher};
#[cfg(feature = "redis")]
use crate::StoreHealth;
use crate::sync::lock;
use crate::{Guard, Limit, LoadShedder, ManualClock, RegistryError};

/// The limits and guards of one rules file. Clones share one registry, which lives as long as any
/// clone, limit or guard. Reloads and their failures are logged through the `log` crate.
///
/// ```
/// let registry = limitry::Registry::new("limit.search.rules = ['sliding-window 1/5s']")?;
/// let search = registry.limit("search");
/// assert!(search.check("alice").is_allowed() && !search.check("alice").is_allowed());
///
/// registry.reload("limit.search.rules = ['sliding-window 3/5s']")?;
/// assert_eq!(search.check("alice").remaining(), 1);
/// # Ok::<(), limitry::RegistryError>(())
/// ```
#[derive(Clone)]
pub struct Registry(pub(super) Arc<Catalog>);

impl Registry {
    /// The `Content-Type` of [`metrics`](Self::metrics).
    pub const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    /// Loads `rules`, which is text or the bytes of a file. With a `[redis]` section, the call
    /// tries to connect once, for at most 2 s. Rejected credentials are an error, but an
    /// unreachable Redis is not.
    pub fn new(rules: impl AsRef<[u8]>) -> Result<Self, RegistryError> {
        Self::from_rules_file(RulesFile::parse(rules.as_ref())?, None)
    }

    /// [`new`](Self::new), for tests that set the time. A `[redis]` or `[host]` section is checked,
    /// but every limit stays in the process and nothing is contacted.
    pub fn with_clock(rules: impl AsRef<[u8]>, clock: &ManualClock) -> Result<Self, RegistryError> {
        Self::from_rules_file(RulesFile::parse(rules.as_ref())?, Some(clock))
    }

    /// For tests: [`with_clock`](Self::with_clock), except that `[host]` and `[redis]` are used, at
    /// the time of `clock`.
    #[doc(hidden)]
    pub fn with_clock_and_backends(
        rules: impl AsRef<[u8]>,
        clock: &ManualClock,
    ) -> Result<Self, RegistryError> {
        let file = RulesFile::parse(rules.as_ref())?;
        let mut catalog = Catalog::new(Some(clock));
        catalog.allow_connections();
        let catalog = catalog.with_host(file.host.clone(), true)?;
        catalog.apply_rules(file)?;
        Ok(Self(Arc::new(catalog)))
    }

    /// Loads the file at `path`, and starts a thread that applies each change to it within 2 s. If
    /// the file later becomes invalid, empty or missing, the last valid rules stay active. A file
    /// that may be partially written is applied later: after 10 s if it looks like a truncation of
    /// the active rules, and on Linux after up to a minute while its writer has it open.
    pub fn watch(path: impl AsRef<Path>) -> Result<Self, RegistryError> {
        let path = path.as_ref();
        let load = || {
            // The process may change its working directory later.
            let path = std::path::absolute(path).map_err(watcher::to_read_error)?;
            let rules = watcher::read_rules_file(&path)?;
            let registry = Self::new(&rules)?;
            let watcher = Watcher::start(path, Some(rules), Arc::downgrade(&registry.0));
            *lock(&registry.0.watcher) = Some(watcher?);
            Ok(registry)
        };
        load().map_err(|error: RegistryError| error.with_path(path))
    }

    /// For the command: [`new`](Self::new) for one `limit` that other processes use. The registry
    /// does not register as a node in Redis, and creates no host file.
    #[doc(hidden)]
    pub fn open_for_inspection(rules: &[u8], limit: &str) -> Result<Self, RegistryError> {
        Self::from_rules_file(RulesFile::parse(rules)?.select_for_inspection(limit)?, None)
    }

    fn from_rules_file(
        file: RulesFile,
        clock: Option<&ManualClock>,
    ) -> Result<Self, RegistryError> {
        let catalog = Catalog::new(clock).with_host(file.host.clone(), clock.is_none())?;
        catalog.apply_rules(file)?;
        Ok(Self(Arc::new(catalog)))
    }

    /// Replaces the rules, concurrently with calls. On an error nothing changes. Usage is kept, and
    /// only a rule that is new, or changes its algorithm, starts with none. Removing a limit that
    /// has a handle is an error: set its `mode` to `"off"` instead.
    pub fn reload(&self, rules: impl AsRef<[u8]>) -> Result<(), RegistryError> {
        self.0
            .reload(RulesFile::parse_replacement(rules.as_ref()), None)
    }

    /// Returns the limit `name`. While the rules do not define it, every call on it
    /// [fails](crate::Decision::is_unknown_limit), and the log gives the most similar name. To get
    /// an error immediately, use [`require_limit`](Self::require_limit).
    pub fn limit(&self, name: &str) -> Limit {
        let registered_catalog = lock(&self.0.names).registered_catalogs.get(name).cloned();
        if let Some(catalog) = registered_catalog {
            return Limit::new_as_node(name, &catalog);
        }
        let limit = Limit::new_as_node(name, &self.0);
        let mut names = lock(&self.0.names);
        let should_log = names.register_unknown_name(name);
        let is_last_logged = names.is_log_quota_reached();
        let defined_names = names.defined_names.clone();
        drop(names);
        if should_log {
            let suffix = if is_last_logged {
                "; no more such names are logged until a reload"
            } else {
                ""
            };
            log_message(
                Level::Error,
                format!(
                    "{}; calls on it fail{suffix}",
                    create_unknown_limit_error(name, &defined_names)
                ),
            );
        }
        limit
    }

    /// Returns the limit `name`, or if the rules do not define it, an error with the most similar
    /// name.
    pub fn require_limit(&self, name: &str) -> Result<Limit, RegistryError> {
        self.find_limit(name)
            .inspect(|limit| limit.entry.get_policy().backend.join_fleet())
    }

    /// Returns the limit `name` if the rules define it, without registering this process as one of
    /// its Redis nodes.
    pub(super) fn find_limit(&self, name: &str) -> Result<Limit, RegistryError> {
        let registered_catalog = lock(&self.0.names).registered_catalogs.get(name).cloned();
        if let Some(catalog) = registered_catalog {
            return Ok(Limit::new(name, &catalog));
        }
        // The handle is created first, because no reload removes a limit that has one.
        let limit = Limit::new(name, &self.0);
        let defined_names = lock(&self.0.names).defined_names.clone();
        if defined_names.contains(name) && limit.entry.get_policy().settings.is_defined {
            Ok(limit)
        } else {
            Err(create_unknown_limit_error(name, &defined_names))
        }
    }

    /// Returns the guard `name`. While the rules do not define it, the guard has the default
    /// settings. Each reload replaces its settings, and its breaker's state changes are logged.
    pub fn guard(&self, name: &str) -> Guard {
        self.0.refresh();
        let mut contents = lock(&self.0.contents);
        let guard = contents
            .guards
            .entry(name.into())
            .or_insert_with(|| self.0.create_guard(name));
        guard.clone_with_source(self.0.clone())
    }

    /// Returns the load shedder `name`, which the registry's metrics report. It has no settings, so it
    /// works whether or not the rules define it, and keeps its limit through reloads.
    pub fn load_shedder(&self, name: &str) -> LoadShedder {
        self.0.refresh();
        lock(&self.0.contents).get_or_create_shedder(name, &self.0.clock)
    }

    /// Returns whether the rules now have the section `[shedder.NAME]` for `name`.
    pub fn has_load_shedder(&self, name: &str) -> bool {
        self.0.refresh();
        lock(&self.0.contents).defined_shedders.contains(name)
    }

    /// Returns the health of the Redis connection, or `None` if the rules have no `[redis]`
    /// section.
    #[cfg(feature = "redis")]
    pub fn store_health(&self) -> Option<StoreHealth> {
        let redis = lock(&self.0.contents).redis.clone();
        redis.map(|(_, store)| store.health())
    }

    /// Calls [`Store::flush`](crate::Store::flush) with `timeout`. Returns true immediately if the
    /// rules have no `[redis]` section.
    #[cfg(feature = "redis")]
    pub fn flush(&self, timeout: std::time::Duration) -> bool {
        let redis = lock(&self.0.contents).redis.clone();
        redis.is_none_or(|(_, store)| store.flush(timeout))
    }

    /// Stops watching, flushes and disconnects now, which otherwise happens when the last handle is
    /// dropped. Limits keep working under the last rules, and shared limits use their fallback.
    pub fn close(&self) {
        let watcher = lock(&self.0.watcher).take();
        drop(watcher);
        *lock(&self.0.reload_lock) = true;
        #[cfg(feature = "redis")]
        if let Some((_, store)) = { lock(&self.0.contents).redis.clone() } {
            store.close();
        }
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Contents { limits, guards, .. } = &*lock(&self.0.contents);
        f.debug_struct("Registry")
            .field("limits", &limits.keys())
            .field("guards", &guards.keys())
            .finish()
    }
}

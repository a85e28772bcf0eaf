//! The state that a registry's handles share, and how a reload applies new rules to it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use log::Level;

use super::names::Names;
use super::watcher::Watcher;
#[cfg(feature = "redis")]
use crate::Store;
use crate::clock::Clock;
use crate::key::Secret;
use crate::memory::get_fork_count;
#[cfg(feature = "redis")]
use crate::registry::config::RedisSettings;
use crate::registry::config::{LimitSettings, RulesFile};
use crate::registry::fork_lock::{log_message, run_without_forks};
use crate::registry::keys::proxies::LiveProxies;
use crate::registry::state::backend::{Backend, LoadedBackend};
use crate::registry::state::entry::Entry;
use crate::registry::state::outcome_counters::choose_first_stripe;
use crate::registry::state::policy::Policy;
use crate::store::host::{FileMonitor, Host, HostSettings, LimitPlans};
use crate::sync::hint::{AtomicBool, AtomicU64};
use crate::sync::{Acquire, lock};
use crate::{Event, Guard, LoadShedder, ManualClock, RegistryError, RegistryErrorKind};

pub(crate) struct Catalog {
    pub(crate) clock: Clock,
    /// Whether this catalog has one limit from a builder, and no rules file.
    pub(crate) is_built_in_code: bool,
    /// False under a manual clock, whose time must not reach Redis.
    #[cfg(feature = "redis")]
    may_connect: bool,
    /// The `[host]` section of the first rules. Under a manual clock, its file is not opened.
    host_settings: Option<HostSettings>,
    pub(crate) host: Option<Arc<Host>>,
    pub(crate) host_monitor: Option<FileMonitor>,
    /// Whether the last attempt to reopen the host file failed, and has been logged. The flag
    /// guards no memory, so accesses are relaxed.
    pub(crate) has_lost_host_file: AtomicBool,
    /// When to try again to apply a reset of a whole limit, after a failure. The time guards no memory.
    pub(crate) reset_retry_at: AtomicU64,
    pub(crate) proxies: LiveProxies,
    /// Held for an entire reload, which can take seconds. The value is whether the registry is
    /// closed.
    pub(crate) reload_lock: Mutex<bool>,
    /// Held briefly.
    pub(crate) contents: Mutex<Contents>,
    /// Held briefly. A thread that needs both locks takes `contents` first.
    pub(crate) names: Mutex<Names>,
    pub(crate) watcher: Mutex<Option<Watcher>>,
    /// The [fork count](get_fork_count) of the process that the watcher runs in. A child stores its
    /// own, with release ordering, after loading the current rules.
    pub(crate) fork_count: AtomicU64,
}

/// The limits, guards and shedders that the rules define, or that have a handle.
#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub(crate) limits: BTreeMap<String, Arc<Entry>>,
    pub(crate) guards: BTreeMap<String, Arc<Guard>>,
    pub(crate) shedders: BTreeMap<String, LoadShedder>,
    /// The names of the shedders that the rules define.
    pub(crate) defined_shedders: BTreeSet<String>,
    #[cfg(feature = "redis")]
    pub(crate) redis: Option<(Arc<RedisSettings>, Store)>,
    pub(crate) reloads: ReloadStatistics,
    /// The source text of the active rules.
    pub(crate) text: Arc<str>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ReloadStatistics {
    pub(crate) successes: u64,
    pub(crate) failures: u64,
    pub(crate) last_failed: bool,
    /// When the active rules were loaded, in nanoseconds since the Unix epoch.
    pub(crate) loaded_at_nanos: u64,
}

impl Contents {
    pub(crate) fn get_or_create_shedder(&mut self, name: &str, clock: &Clock) -> LoadShedder {
        let create_shedder = || LoadShedder::with_any_clock(clock.clone());
        let entry = self.shedders.entry(name.into());
        entry.or_insert_with(create_shedder).clone()
    }
}

impl Catalog {
    pub(crate) fn new(manual_clock: Option<&ManualClock>) -> Self {
        Self {
            clock: manual_clock.map_or_else(Clock::real, Clock::manual),
            #[cfg(feature = "redis")]
            may_connect: manual_clock.is_none(),
            is_built_in_code: false,
            host_settings: None,
            host: None,
            host_monitor: None,
            has_lost_host_file: AtomicBool::new(false),
            reset_retry_at: AtomicU64::new(0),
            proxies: LiveProxies::new(),
            reload_lock: Mutex::default(),
            contents: Mutex::default(),
            names: Mutex::default(),
            watcher: Mutex::default(),
            fork_count: AtomicU64::new(get_fork_count()),
        }
    }

    /// Lets a catalog with a manual clock connect to Redis.
    pub(crate) fn allow_connections(&mut self) {
        #[cfg(feature = "redis")]
        {
            self.may_connect = true;
        }
    }

    /// Returns the catalog with `host_settings`. With `may_open`, opens the host file, which then
    /// stores every limit that is not in Redis.
    pub(crate) fn with_host(
        mut self,
        host_settings: Option<HostSettings>,
        may_open: bool,
    ) -> Result<Self, RegistryError> {
        if let Some(settings) = host_settings.as_ref().filter(|_| may_open) {
            let opened = settings.open(&self.clock).map_err(|error| {
                RegistryError::new(RegistryErrorKind::System, error.to_string())
            })?;
            if opened.is_copied_on_write {
                let path = &settings.path;
                log_message(
                    Level::Warn,
                    format!(
                        "btrfs copies the host file {path:?} on write, so a full disk would raise SIGBUS; delete it while a process is using it, to have it restored with the No_COW attribute"
                    ),
                );
            }
            if !opened.has_expected_access {
                let path = &settings.path;
                let message = format!(
                    "the host file {path:?} keeps its group and mode, which differ from host.group and host.mode, because only its owner or root can change them"
                );
                log_message(Level::Warn, message);
            }
            let file = opened.file;
            choose_first_stripe(&file);
            if file.max_keys != settings.max_keys {
                let message = format!(
                    "the host file {:?} keeps its max_keys, {}, and ignores max_keys = {} until you run `limitry resize`",
                    settings.path, file.max_keys, settings.max_keys
                );
                log_message(Level::Warn, message);
            }
            self.host = Some(Arc::new(Host::new(file)));
            self.host_monitor = (!settings.is_inspection).then_some(opened.monitor);
        }
        Ok(Self {
            host_settings,
            ..self
        })
    }

    /// Returns the secret that hashes this registry's keys, except those in a host file that has
    /// replaced the first.
    pub(crate) fn get_secret(&self) -> &Arc<Secret> {
        self.host
            .as_ref()
            .map_or(Secret::get_global(), |host| &host.first_secret)
    }

    /// Returns the policy from whose usage the limit `name` continues at a reload.
    fn get_last_policy(&self, name: &str) -> Arc<Policy> {
        let removed_policy = lock(&self.names).get_removed_policy(name);
        let get_current_policy = || Some(lock(&self.contents).limits.get(name)?.get_policy());
        removed_policy
            .or_else(get_current_policy)
            .unwrap_or_default()
    }

    /// Fails unless `limits` fit in the host file, or if that is not open, in a new one with its
    /// settings. Changes nothing.
    pub(crate) fn check_host_capacity(&self, limits: &[LimitPlans<'_>]) -> Result<(), String> {
        match (&self.host, &self.host_settings) {
            (Some(host), _) => host.get_file().check_capacity(limits),
            (None, Some(settings)) => settings.check_capacity(limits),
            (None, None) => Ok(()),
        }
    }

    /// Loads each changed limit of `file` that belongs in the host file. The active rules are
    /// unaffected.
    fn load_host_limits(
        &self,
        file: &RulesFile,
    ) -> Result<BTreeMap<String, LoadedBackend>, RegistryError> {
        let mut loaded = BTreeMap::new();
        let local_limits = file
            .limits
            .iter()
            .filter(|(_, settings)| !settings.is_shared);
        let is_changed = |(name, settings): &(&String, &LimitSettings)| {
            let is_equal = |entry: &Arc<Entry>| *entry.get_policy().settings == **settings;
            !lock(&self.contents).limits.get(*name).is_some_and(is_equal)
        };
        let changed_limits: Vec<_> = local_limits.clone().filter(is_changed).collect();
        if self.host_settings.is_none() || changed_limits.is_empty() {
            return Ok(loaded);
        }
        // Unchanged limits count too, since the file has dropped those of their rules that are
        // idle.
        let all_plans: Vec<_> = local_limits
            .map(|(name, settings)| (name.as_str(), settings.list_plans()))
            .collect();
        let to_capacity_error =
            |message: String| RegistryError::new(RegistryErrorKind::HostCapacity, message);
        self.check_host_capacity(&all_plans)
            .map_err(to_capacity_error)?;
        let Some(host) = &self.host else {
            return Ok(loaded);
        };
        for (name, settings) in changed_limits {
            let backend = self
                .get_last_policy(name)
                .backend
                .load_in_host(settings, host, name);
            loaded.insert(name.clone(), backend.map_err(to_capacity_error)?);
        }
        host.flush();
        Ok(loaded)
    }

    /// Loads `settings` into the backend that the limit of `entry` has, and makes them active. The
    /// caller must hold the lock of the entry's `custom_layouts`. A failure changes nothing.
    pub(crate) fn apply_settings(
        &self,
        entry: &Entry,
        settings: Arc<LimitSettings>,
    ) -> Result<(), String> {
        let old = entry.get_policy();
        let loaded = match (&old.backend, &self.host) {
            #[cfg(feature = "redis")]
            (Backend::Redis(limit), _) => {
                old.backend
                    .load_in_redis(&settings, limit.get_store(), &entry.name)
            }
            (_, Some(host)) if settings.is_defined => {
                self.check_host_capacity(&[(&entry.name, settings.list_plans())])?;
                let loaded = old.backend.load_in_host(&settings, host, &entry.name)?;
                host.flush();
                loaded
            }
            _ => old
                .backend
                .load_in_process(&settings, &self.clock, &entry.permit_table),
        };
        self.activate_backend(entry, settings, loaded);
        Ok(())
    }

    /// Makes `settings` active for a limit that has a handle, with the backend that they have been
    /// `loaded` into.
    pub(crate) fn activate_backend(
        &self,
        entry: &Entry,
        settings: Arc<LimitSettings>,
        loaded: LoadedBackend,
    ) {
        let policy =
            entry
                .get_policy()
                .reload(settings, loaded, self.get_secret(), self.clock.now());
        policy.backend.join_fleet();
        entry.set_policy(Arc::new(policy));
    }

    pub(crate) fn create_guard(&self, name: &str) -> Arc<Guard> {
        let name = name.to_owned();
        let guard = Guard::with_any_clock(Default::default(), self.clock.clone())
            .expect("the defaults are in range");
        Arc::new(guard.with_host_listener(move |event, host| {
            if let Event::StateChanged { from, to } = event {
                let level = if to.is_open() {
                    Level::Warn
                } else {
                    Level::Info
                };
                let scope = host.map_or_else(String::new, |host| format!(" for the host {host:?}"));
                let from = from.as_str();
                let to = to.as_str();
                log_message(
                    level,
                    format!("the guard {name:?}{scope} was {from}, and is now {to}"),
                );
            }
        }))
    }

    /// Applies the parsed `file`, and counts and logs the result. `path` is the file's location, if
    /// it has one.
    pub(crate) fn reload(
        &self,
        file: Result<RulesFile, RegistryError>,
        path: Option<&Path>,
    ) -> Result<(), RegistryError> {
        let file = file.and_then(|file| {
            self.check_names(&file)?;
            if file.host != self.host_settings {
                let message = "[host] cannot change while the program runs, since usage would be \
                               lost; restart the program";
                return Err(RegistryError::new(RegistryErrorKind::HostChanged, message));
            }
            Ok(file)
        });
        #[cfg(feature = "redis")]
        let file = file.and_then(|file| self.connect_in_advance(file));
        let result = run_without_forks(|| {
            let is_closed = lock(&self.reload_lock);
            if *is_closed {
                return Err(RegistryError::new(
                    RegistryErrorKind::Closed,
                    "the registry is closed",
                ));
            }
            let result = file.and_then(|file| self.apply_rules(file));
            let reloads = &mut lock(&self.contents).reloads;
            reloads.last_failed = result.is_err();
            if result.is_ok() {
                reloads.successes += 1;
            } else {
                reloads.failures += 1;
            }
            result
        });
        match result.clone().map_err(RegistryError::into_loggable) {
            Ok(()) => log_message(Level::Info, "the rules have been reloaded".into()),
            Err(mut error) => {
                if let Some(path) = path {
                    error = error.with_path(path);
                }
                log_message(
                    Level::Error,
                    format!("reload failed, and the last valid rules stay active: {error}"),
                );
            }
        }
        result
    }

    /// Fails unless `file` defines every limit that is currently in use.
    pub(crate) fn check_names(&self, file: &RulesFile) -> Result<(), RegistryError> {
        run_without_forks(|| lock(&self.names).check_removals(file))
    }

    /// Connects to the Redis of `file` if its settings have changed. That can take seconds, so it
    /// happens before any lock is taken.
    #[cfg(feature = "redis")]
    fn connect_in_advance(&self, mut file: RulesFile) -> Result<RulesFile, RegistryError> {
        let old = run_without_forks(|| lock(&self.contents).redis.clone());
        if let Some(redis) = file
            .redis
            .as_ref()
            .filter(|&redis| old.as_ref().is_none_or(|old| *old.0 != *redis))
            && self.may_connect
        {
            file.store = Some(self.connect_to_redis(redis, old.as_ref())?);
        }
        Ok(file)
    }

    /// Makes `file` the active rules. The steps that can fail come first: connecting to Redis,
    /// allocating in the host file, and checking that no limit in use is removed.
    #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
    pub(crate) fn apply_rules(&self, mut file: RulesFile) -> Result<(), RegistryError> {
        #[cfg(feature = "redis")]
        let old_redis = lock(&self.contents).redis.clone();
        #[cfg(feature = "redis")]
        let redis = match (
            file.redis.take().filter(|_| self.may_connect),
            file.store.take(),
        ) {
            (None, _) => None,
            (Some(redis), _) if old_redis.as_ref().is_some_and(|old| *old.0 == redis) => {
                old_redis.clone()
            }
            (Some(redis), store) => {
                let store =
                    store.map_or_else(|| self.connect_to_redis(&redis, old_redis.as_ref()), Ok)?;
                Some((Arc::new(redis), store))
            }
        };
        let mut host_backends = self.load_host_limits(&file)?;
        let Contents { limits, guards, .. } = {
            let mut contents = lock(&self.contents);
            let mut names = lock(&self.names);
            names.check_removals(&file)?;
            names.set_defined_names(&file);
            for name in file.limits.keys() {
                contents
                    .limits
                    .entry(name.clone())
                    .or_insert_with(|| Entry::new(name, &self.clock, self.host.clone()));
            }
            for name in file.guards.keys() {
                contents
                    .guards
                    .entry(name.clone())
                    .or_insert_with(|| self.create_guard(name));
            }
            contents.clone()
        };
        let settings: BTreeMap<String, Arc<LimitSettings>> = file
            .limits
            .into_iter()
            .map(|(name, settings)| (name, settings.into()))
            .collect();

        let has_plain_headers = settings.values().all(|limit| limit.has_plain_headers());
        self.proxies.set(file.proxies, has_plain_headers);
        for (name, guard) in guards {
            let settings = file.guards.get(&name).copied().unwrap_or_default();
            guard
                .set_settings(settings)
                .expect("the file's settings have been checked");
        }
        for (name, entry) in limits {
            let custom_layouts = lock(&entry.custom_layouts);
            let current = entry.get_policy();
            let old = self.get_last_policy(&name);
            lock(&self.names).update_removed_limit(&name, &current, self.clock.now());
            let Some(settings) = settings.get(&name).cloned() else {
                entry.set_policy(Arc::default());
                continue;
            };
            if current.settings == settings && !settings.is_shared {
                continue;
            }
            let loaded = host_backends.remove(&name);
            #[cfg(feature = "redis")]
            let loaded = match &redis {
                Some((_, store)) if settings.is_shared => {
                    Some(old.backend.load_in_redis(&settings, store, &name))
                }
                _ => loaded,
            };
            let loaded = loaded.unwrap_or_else(|| {
                old.backend
                    .load_in_process(&settings, &self.clock, &entry.permit_table)
            });
            let policy =
                Arc::new(old.reload(settings, loaded, self.get_secret(), self.clock.now()));
            entry.set_policy(policy.clone());
            drop(custom_layouts);
            if lock(&self.names).has_handle(&name) {
                policy.backend.join_fleet();
            }
            // A forked child's first call holds a pin, and would wait for itself.
            if self.is_initialized_in_process() {
                entry.current.wait_for_readers();
            }
        }

        let mut contents = lock(&self.contents);
        let mut names = lock(&self.names);
        names.expire_removed_limits(self.clock.now());
        contents.limits.retain(|name, _| names.is_needed(name));
        drop(names);
        contents.text = file.text;
        contents
            .guards
            .retain(|name, guard| file.guards.contains_key(name) || guard.is_shared());
        contents
            .shedders
            .retain(|name, shedder| file.shedders.contains(name) || shedder.is_shared());
        for name in &file.shedders {
            contents.get_or_create_shedder(name, &self.clock);
        }
        contents.defined_shedders = file.shedders;
        contents.reloads.loaded_at_nanos = self.clock.now();
        #[cfg(feature = "redis")]
        {
            // A sleeping waiter could keep the old store for long, and it would count as a node.
            let is_kept =
                |old: &Arc<_>| redis.as_ref().is_some_and(|(new, _)| Arc::ptr_eq(old, new));
            if let Some((old_settings, old_store)) = &old_redis
                && !is_kept(old_settings)
            {
                old_store.close();
            }
            contents.redis = redis;
        }
        Ok(())
    }

    #[cfg(feature = "redis")]
    fn connect_to_redis(
        &self,
        redis: &RedisSettings,
        old: Option<&(Arc<RedisSettings>, Store)>,
    ) -> Result<Store, RegistryError> {
        let store = Store::with_any_clock(
            &redis.url,
            redis.settings.clone(),
            self.clock.clone(),
            old.map(|(_, store)| store),
        );
        store.map_err(|error| RegistryError::new(RegistryErrorKind::Redis, error.to_string()))
    }

    /// Returns false in a forked child, until the child has the current rules and its own watcher.
    #[inline(always)]
    pub(crate) fn is_initialized_in_process(&self) -> bool {
        self.fork_count.load(Acquire) == get_fork_count()
    }
}

//! Updates a registry before a slow-path call: after a `fork`, after its host file was deleted or
//! replaced, and after the command has reset one of its limits.

use std::cell::Cell;
use std::sync::Arc;

use log::Level;

use super::catalog::Catalog;
use super::watcher::{self, Watcher};
use crate::guard::SettingsSource;
use crate::memory::{get_fork_count, pin};
use crate::registry::fork_lock::{log_message, run_without_forks};
use crate::registry::state::backend::Backend;
use crate::registry::state::outcome_counters::choose_first_stripe;
use crate::store::host::{FileMonitor, Host, HostLimit, HostSettings, OpenFile, PathStatus};
use crate::sync::{Relaxed, Release, lock};

/// How long a process waits after it has failed to apply the reset of a whole limit.
const RESET_RETRY_NANOS: u64 = 10_000_000_000;

thread_local! {
    /// Set while this thread loads a forked child's rules, when a logger that calls a limit must
    /// not wait for that.
    static IS_LOADING_RULES: Cell<bool> = const { Cell::new(false) };
}

impl SettingsSource for Catalog {
    fn refresh_settings(self: Arc<Self>) -> bool {
        self.refresh_rules();
        self.is_initialized_in_process()
    }
}

impl Catalog {
    /// Handles any `fork`, any replacement of the host file, and any reset of a whole limit.
    /// The caller may hold a pin, but
    /// none of the registry's locks.
    #[inline(always)]
    pub(crate) fn refresh(self: &Arc<Self>) {
        self.refresh_rules();
        let Some(host) = &self.host else {
            return;
        };
        if let Some(monitor) = &self.host_monitor
            && monitor.claim_poll(self.clock.now())
        {
            self.poll_host_file(host, monitor);
        }
        if host.current_file.get(&pin()).has_unapplied_reset() {
            self.apply_limit_resets(host);
        }
    }

    /// [`refresh`](Self::refresh) for a caller that uses no counter.
    #[inline(always)]
    pub(crate) fn refresh_rules(self: &Arc<Self>) {
        if !self.is_initialized_in_process() {
            self.refresh_after_fork();
        }
    }

    /// Loads the watched file and starts a watcher, while the child's other threads wait. The
    /// inherited rules can be of any age, since a parent that has itself been forked, as a daemon
    /// has, runs no watcher.
    #[cold]
    fn refresh_after_fork(self: &Arc<Self>) {
        if IS_LOADING_RULES.get() {
            return;
        }
        // Log messages are deferred until the lock is released, since a thread that waits for the
        // lock may hold the logger's own lock.
        run_without_forks(|| {
            let mut watcher = lock(&self.watcher);
            if self.is_initialized_in_process() {
                return;
            }
            if let Some(host) = &self.host {
                choose_first_stripe(host.current_file.get(&pin()));
            }
            if let Some(path) = watcher.take().map(|watcher| watcher.path.clone()) {
                IS_LOADING_RULES.set(true);
                let loaded = watcher::load_if_complete(&path, self);
                let started = Watcher::start(path, loaded, Arc::downgrade(self));
                *watcher = started
                    .inspect_err(|error| log_message(Level::Error, error.to_string()))
                    .ok();
                IS_LOADING_RULES.set(false);
            }
            self.fork_count.store(get_fork_count(), Release);
        });
    }

    #[cold]
    fn poll_host_file(&self, host: &Host, monitor: &FileMonitor) {
        if monitor.detect_clock_step(&self.clock) {
            host.current_file.get(&pin()).correct_skew();
        }
        if monitor.read_status() == PathStatus::Unchanged {
            return;
        }
        run_without_forks(|| {
            // If another thread is reloading or reopening the file, a later poll retries.
            let Ok(_reload_guard) = self.reload_lock.try_lock() else {
                return;
            };
            let result = self.reopen_host_file(host, monitor);
            let was_logged = self.has_lost_host_file.swap(result.is_err(), Relaxed);
            if let Err(cause) = result {
                monitor.back_off(self.clock.now());
                if !was_logged {
                    let path = &monitor.path;
                    log_message(
                        Level::Error,
                        format!(
                            "the host file {path:?} was deleted or replaced, and until it can be reopened, this process shares no usage with new processes: {cause}"
                        ),
                    );
                }
            }
        });
    }

    /// Loads each limit again that has been reset as a whole.
    #[cold]
    fn apply_limit_resets(&self, host: &Host) {
        let now = self.clock.now();
        if now < self.reset_retry_at.load(Relaxed) {
            return;
        }
        run_without_forks(|| {
            // If another thread is reloading, a later call retries.
            let Ok(_reload_guard) = self.reload_lock.try_lock() else {
                return;
            };
            let file = host.get_file();
            let reset_count = file.get_limit_reset_count();
            match self.reload_host_limits(host, HostLimit::has_been_reset) {
                Ok(()) => file.applied_reset_count.store(reset_count, Relaxed),
                Err(cause) => {
                    let retry_at = now.saturating_add(RESET_RETRY_NANOS);
                    self.reset_retry_at.store(retry_at, Relaxed);
                    let message = format!("cannot apply the reset of a whole limit: {cause}");
                    log_message(Level::Error, message);
                }
            }
        });
    }

    /// Moves every limit of `host` to the file that is now at the path of `monitor`. If there is no
    /// such file, first restores the open one.
    fn reopen_host_file(&self, host: &Host, monitor: &FileMonitor) -> Result<(), String> {
        let old_file = host.get_file();
        let path = &monitor.path;
        let is_restored = match monitor.read_status() {
            PathStatus::Unchanged => return Ok(()),
            PathStatus::Missing => old_file
                .restore(path, &monitor.metadata)
                .map_err(|error| error.to_string())?,
            PathStatus::Replaced => false,
        };
        let settings = HostSettings {
            max_keys: old_file.max_keys,
            ..HostSettings::new(path.clone())
        };
        let opened = settings
            .open(&self.clock)
            .map_err(|error| error.to_string())?;
        opened.file.continue_counters_from(&old_file);

        let old_open_file = host.replace_file(OpenFile::new(opened.file));
        if let Err(cause) = self.reload_host_limits(host, |_, _| true) {
            host.replace_file(old_open_file);
            return Err(cause);
        }
        // The limits in Redis have their statistics in the file too.
        let entries: Vec<_> = lock(&self.contents).limits.values().cloned().collect();
        for entry in entries {
            let _custom_layouts = lock(&entry.custom_layouts);
            let policy = entry.get_policy();
            if !policy.backend.is_local() {
                entry.set_policy(policy);
            }
        }
        host.flush();
        old_file.set_successor(host.get_file());
        monitor.switch_to_file(&opened.monitor);
        let outcome = if is_restored {
            "was deleted while in use, and has been restored with its usage"
        } else {
            "was deleted or replaced while in use; this process now counts in the file at that path"
        };
        log_message(Level::Warn, format!("the host file {path:?} {outcome}"));
        Ok(())
    }

    /// Loads the active rules into the current file of `host`, for each limit that `should_reload`
    /// selects by its state and name. On an error, every limit keeps its backend.
    fn reload_host_limits(
        &self,
        host: &Host,
        should_reload: fn(&HostLimit, &str) -> bool,
    ) -> Result<(), String> {
        let entries: Vec<_> = lock(&self.contents).limits.values().cloned().collect();
        let mut limits: Vec<_> = entries
            .iter()
            .map(|entry| (entry, entry.get_policy()))
            .collect();
        limits.retain(|(entry, policy)| {
            matches!(&policy.backend, Backend::Host(limit) if should_reload(limit, &entry.name))
        });
        if limits.is_empty() {
            return Ok(());
        }
        let all_plans: Vec<_> = limits
            .iter()
            .map(|(entry, policy)| (entry.name.as_str(), policy.settings.list_plans()))
            .collect();
        self.check_host_capacity(&all_plans)?;

        let mut backends = Vec::new();
        for (entry, policy) in &limits {
            backends.push(
                policy
                    .backend
                    .load_in_host(&policy.settings, host, &entry.name)?,
            );
        }
        for ((entry, policy), backend) in limits.iter().zip(backends) {
            let _custom_layouts = lock(&entry.custom_layouts);
            let next = policy.reload(
                policy.settings.clone(),
                backend,
                self.get_secret(),
                self.clock.now(),
            );
            entry.set_policy(Arc::new(next));
        }
        Ok(())
    }
}

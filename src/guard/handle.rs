//! The public [`Guard`] type: its construction, admission, settings and snapshots.

use std::fmt;
use std::sync::Arc;

use super::error::SettingsError;
use super::guard_core::GuardCore;
use super::hosts::Hosts;
use super::outcome::{Event, Listener, Outcome};
use super::permit::Permit;
use super::pool::Pool;
use super::settings::GuardSettings;
use super::statistics::{Snapshot, Statistics};
use crate::ManualClock;
use crate::clock::Clock;
use crate::memory::get_fork_count;
use crate::sync::{self, Acquire, Release};

/// Protects a service from one dependency. A guard checks a circuit breaker, acquires a bulkhead
/// permit, runs the work under a timeout, and runs a fallback if any of those steps fails. The type
/// is `Send` and `Sync`.
///
/// | Method | The work runs on | At the timeout |
/// |---|---|---|
/// | [`call`](Self::call), [`enter`](Self::enter) | The caller's thread | The work continues. Its late result is dropped |
/// | [`submit`](Self::submit) | The guard's threads | The caller stops waiting. The work keeps its permit until it ends |
/// | `call_async` | The caller's task | The work is dropped |
///
/// ```
/// # fn fetch_ads() -> std::io::Result<Vec<String>> { Err(std::io::ErrorKind::TimedOut.into()) }
/// let backend = limitry::Guard::new(Default::default())?;
/// let ads = backend.call_or(|_| fetch_ads(), |_why| Ok(Vec::new()));
/// assert!(ads.is_ok_and(|ads| ads.is_empty()));
/// # Ok::<(), limitry::SettingsError>(())
/// ```
pub struct Guard {
    pub(super) core: Arc<GuardCore>,
    pub(super) pool: Arc<Pool>,
    pub(super) hosts: Arc<Hosts>,
    /// The registry that provides its settings, if there is one.
    source: Option<SourceHandle>,
}

/// A provider of a guard's settings, such as a registry.
pub(crate) trait SettingsSource: Send + Sync {
    /// Loads the current settings in a forked child, unless that has been done. Returns whether
    /// they are loaded.
    fn refresh_settings(self: Arc<Self>) -> bool;
}

struct SourceHandle {
    source: Arc<dyn SettingsSource>,
    /// The value of [`get_fork_count`] in the last process that is known to have loaded the
    /// settings.
    fork_count: sync::AtomicU64,
}

impl SourceHandle {
    #[cold]
    fn refresh(&self) {
        if self.source.clone().refresh_settings() {
            self.fork_count.store(get_fork_count(), Release);
        }
    }
}

impl Guard {
    /// Creates a guard that uses the real clock. No thread starts until work is submitted. Fails if
    /// a setting is out of range.
    pub fn new(settings: GuardSettings) -> Result<Self, SettingsError> {
        Self::with_any_clock(settings, Clock::real())
    }

    /// Creates a guard that reads the time from `clock`.
    pub fn with_clock(settings: GuardSettings, clock: &ManualClock) -> Result<Self, SettingsError> {
        Self::with_any_clock(settings, Clock::manual(clock))
    }

    pub(crate) fn with_any_clock(
        settings: GuardSettings,
        clock: Clock,
    ) -> Result<Self, SettingsError> {
        settings.validate()?;
        let pool = Arc::new(Pool::new(settings.get_pool_size()));
        let core = GuardCore::new(
            settings,
            clock,
            Arc::new(Statistics::new()),
            pool.create_waker(),
        );
        Ok(Self {
            core: Arc::new(core),
            pool,
            hosts: Arc::new(Hosts::new()),
            source: None,
        })
    }

    /// Returns another handle to this guard, which keeps `source` alive. The settings must be
    /// current in this process.
    pub(crate) fn clone_with_source(&self, source: Arc<dyn SettingsSource>) -> Self {
        Self {
            core: self.core.clone(),
            pool: self.pool.clone(),
            hosts: self.hosts.clone(),
            source: Some(SourceHandle {
                source,
                fork_count: sync::AtomicU64::new(get_fork_count()),
            }),
        }
    }

    /// Loads the current settings if this is the first call in a forked child. The caller must not
    /// be pinned.
    #[inline(always)]
    pub(super) fn refresh_after_fork(&self) {
        // Pairs with the store in `SourceHandle::refresh`, which follows the change of settings.
        if let Some(handle) = &self.source
            && handle.fork_count.load(Acquire) != get_fork_count()
        {
            handle.refresh();
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.pool) > 1
    }

    /// Calls `listener` when a call or fallback ends and at each state transition, on the thread
    /// where the event occurred. The listener should return quickly.
    ///
    /// # Panics
    /// Panics if the guard belongs to a registry, has made an outgoing call, or has submitted work
    /// that is still running.
    #[must_use]
    pub fn with_listener(self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.with_host_listener(move |event, _| listener(event))
    }

    /// [`with_listener`](Self::with_listener) for a `listener` that is also given the host that
    /// each event is about.
    pub(crate) fn with_host_listener(
        mut self,
        listener: impl Fn(Event, Option<&str>) + Send + Sync + 'static,
    ) -> Self {
        let core = Arc::get_mut(&mut self.core)
            .expect("with_listener requires a guard that no registry or running call shares");
        core.circuit.listener = Listener::new(listener);
        assert!(
            self.hosts.lock(core).cores.is_empty(),
            "with_listener requires a guard that has made no outgoing call"
        );
        self
    }

    /// Checks the breaker and acquires a bulkhead permit, for work that you run yourself. The error
    /// is [`Outcome::ShortCircuited`] if the breaker is open, or [`Outcome::Rejected`] if no permit
    /// is available.
    #[inline(always)]
    pub fn enter(&self) -> Result<Permit<'_>, Outcome> {
        self.refresh_after_fork();
        self.core.enter()
    }

    /// Acquires a permit for the fallback of a call that ended with `outcome`. The error is
    /// `outcome` itself if that outcome gets no fallback, or [`Outcome::FallbackRejected`] if too
    /// many fallbacks are running.
    pub fn enter_fallback(&self, outcome: Outcome) -> Result<Permit<'_>, Outcome> {
        self.core.enter_fallback(outcome)
    }

    /// Returns the current settings.
    pub fn settings(&self) -> GuardSettings {
        self.refresh_after_fork();
        self.core.get_settings()
    }

    /// Replaces the settings without blocking concurrent calls. Calls in flight keep their timeouts
    /// and their permits. If a setting is out of range, returns an error and changes nothing.
    pub fn set_settings(&self, settings: GuardSettings) -> Result<(), SettingsError> {
        settings.validate()?;
        let hosts = self.hosts.lock(&self.core);
        let transitions = self
            .core
            .circuit
            .replace_settings(settings.breaker, settings, || {
                // The pool's threads wake when it is resized, and must find the new permits then.
                self.core.resize_bulkhead(&settings);
                self.pool.resize(settings.get_pool_size());
                self.core.fallback_permits.resize(settings.max_fallbacks);
            });
        let mut host_transitions = Vec::new();
        for core in hosts.cores.values() {
            let resize = || core.resize_bulkhead(&settings);
            // The guard's own breaker reports a change of `force_open` or `force_closed` once, for
            // all hosts.
            let [_, transition] = core
                .circuit
                .replace_settings(settings.breaker, settings, resize);
            host_transitions.push((core.clone(), transition));
        }
        // Unlock before notifying, because a listener may use the guard.
        drop(hosts);
        self.core.notify_all_waiters();
        for transition in transitions {
            self.core.circuit.notify_listener(transition);
        }
        for (core, transition) in host_transitions {
            core.notify_all_waiters();
            core.circuit.notify_listener(transition);
        }
        Ok(())
    }

    /// Returns the breaker's state, the outcome counts and the recent latencies.
    pub fn snapshot(&self) -> Snapshot {
        let GuardCore {
            circuit,
            permits,
            statistics,
            ..
        } = &*self.core;
        statistics.rotate_window_if_due(circuit.clock.now(), self.settings().breaker.window);
        let mut state = circuit.get_state();
        let mut in_flight = permits.in_flight();
        let mut host_size: Option<u32> = None;
        for core in self.hosts.lock(&self.core).cores.values() {
            host_size = host_size.max(Some(core.permits.size()));
            state = state.select_worse(core.circuit.get_state());
            in_flight = in_flight.saturating_add(core.permits.in_flight());
        }
        statistics.take_snapshot(state, in_flight, host_size.unwrap_or(permits.size()))
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.snapshot()).finish()
    }
}

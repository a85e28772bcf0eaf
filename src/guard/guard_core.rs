//! The breaker and the bulkheads that the calls of one guard, or of one of its hosts, share.

use std::sync::{Arc, Weak};

use super::auto_size::LazyAutoSize;
use super::circuit::{Circuit, Transition};
use super::retry::RetryBudget;
use super::settings::GuardSettings;
use super::stall::StallDetector;
use super::statistics::Statistics;
use crate::Bulkhead;
use crate::clock::Clock;
use crate::memory::pin;
use crate::sync::hint::AtomicU64;
use crate::wait_queue::WaitQueue;

/// A queue of submitted jobs, each of which starts once the bulkhead has capacity for it.
pub(super) trait JobQueue: Send + Sync {
    /// Wakes one worker thread, if a job is queued.
    fn wake_worker(&self);
}

/// Notifies a guard's thread pool that a permit was released. The reference is weak because the
/// queued jobs own it. A host has no pool, so its waker is `None`.
#[derive(Default)]
pub(super) struct QueueWaker(pub(super) Option<Weak<dyn JobQueue>>);

impl QueueWaker {
    #[cold]
    pub(super) fn wake(&self) {
        if let Some(queue) = self.0.as_ref().and_then(Weak::upgrade) {
            queue.wake_worker();
        }
    }
}

/// A breaker and a bulkhead: the guard's own, or one host's. Calls that refer to it may outlive the
/// guard.
pub(super) struct GuardCore {
    pub(super) circuit: Circuit<GuardSettings>,
    pub(super) permits: Bulkhead,
    pub(super) auto_size: LazyAutoSize,
    pub(super) retry_budget: RetryBudget,
    pub(super) fallback_permits: Bulkhead,
    /// Shared by the guard and all its hosts.
    pub(super) statistics: Arc<Statistics>,
    pub(super) queue: QueueWaker,
    pub(super) stall: StallDetector,
    /// Outgoing calls that wait for one of `permits`.
    pub(super) permit_waiters: Arc<WaitQueue<()>>,
    /// Outgoing calls that hold a permit and wait for a limit. They are woken if the breaker opens.
    pub(super) breaker_waiters: Arc<WaitQueue<()>>,
    /// For a host's core, the approximate arrival time of its last call, in nanoseconds.
    pub(super) last_used_at: AtomicU64,
}

impl GuardCore {
    pub(super) fn new(
        settings: GuardSettings,
        clock: Clock,
        statistics: Arc<Statistics>,
        queue: QueueWaker,
    ) -> Self {
        let core = Self {
            auto_size: LazyAutoSize::new(),
            retry_budget: RetryBudget::new(),
            last_used_at: AtomicU64::new(clock.now()),
            circuit: Circuit::new(settings.breaker, settings, clock),
            permits: Bulkhead::new(settings.max_concurrent),
            fallback_permits: Bulkhead::new(settings.max_fallbacks),
            statistics,
            queue,
            stall: StallDetector::new(),
            permit_waiters: WaitQueue::new(),
            breaker_waiters: WaitQueue::new(),
        };
        if settings.auto_concurrency {
            core.resize_bulkhead(&settings);
        }
        core
    }

    /// Returns a closed breaker and an empty bulkhead for `host`, with this core's settings,
    /// statistics and listener.
    pub(super) fn create_for_host(&self, host: Arc<str>) -> Self {
        let clock = self.circuit.clock.clone();
        let statistics = self.statistics.clone();
        let mut core = Self::new(
            self.get_settings(),
            clock,
            statistics,
            QueueWaker::default(),
        );
        core.circuit.listener = self.circuit.listener.clone_for_host(host);
        core
    }

    pub(super) fn get_settings(&self) -> GuardSettings {
        self.circuit.config.get(&pin()).owner_settings
    }

    /// Reports `transition` to the listener, and to the waiters if it opens the breaker. The caller
    /// must not be pinned.
    #[inline(always)]
    pub(super) fn report_transition(&self, transition: Transition) {
        if transition.is_opening() {
            self.notify_all_waiters();
        }
        self.circuit.notify_listener(transition);
    }

    pub(super) fn notify_all_waiters(&self) {
        self.permit_waiters.notify_all();
        self.breaker_waiters.notify_all();
    }
}

//! Accumulates completed calls into windows, and gives each to the [`Controller`].
//!
//! The counters are statistics, so all accesses are relaxed. A call that races with the end of a
//! window may be counted partly in each. The thread that ends a window *tries* to lock the
//! controller, so no call waits for that lock.

use std::sync::Mutex;

use crossbeam_utils::CachePadded;

use super::controller::{Controller, MIN_WINDOW_CALLS, MIN_WINDOW_NANOS};
use super::window::Window;
use crate::sync::hint::AtomicU64;
use crate::sync::{Relaxed, lock};

/// A window's variance is that of up to this many of its first calls.
const VARIANCE_CALL_COUNT: u64 = 256;
/// After the limit has changed by more than this share, the calls that are in flight are still
/// affected by the old one. So the next window starts later, by this many latencies.
const LARGE_CHANGE_SHARE: f64 = 0.15;
const SETTLING_LATENCIES: f64 = 1.5;

/// What the controller has concluded from a window.
pub(crate) struct Adjustment {
    pub(crate) limit: u32,
    /// The server's latency when it is not overloaded.
    pub(crate) baseline_nanos: u64,
    /// Whether the load has stayed below the limit.
    pub(crate) is_idle: bool,
}

/// The sums of the current window. [`Window`] describes them.
#[derive(Default)]
struct Sums {
    call_count: AtomicU64,
    latency_nanos: AtomicU64,
    failure_count: AtomicU64,
    failure_nanos: AtomicU64,
    unmeasured_nanos: AtomicU64,
    contended_count: AtomicU64,
    rejected_count: AtomicU64,
    /// The bits of two `f64` sums over the first calls: of their latencies, and of their squares.
    first_latencies: AtomicU64,
    first_squares: AtomicU64,
}

/// Chooses a concurrency limit from the calls that its owner reports. The owner enforces the limit.
pub(crate) struct AdaptiveLimit {
    sums: CachePadded<Sums>,
    /// Calls that end before this time are not counted.
    started_at: AtomicU64,
    /// The controller is next asked whether the window is complete at this `call_count`.
    next_check_count: AtomicU64,
    controller: Mutex<Controller>,
}

#[inline(always)]
fn add_float(sum: &AtomicU64, term: f64) {
    sum.update(Relaxed, Relaxed, |bits| {
        (f64::from_bits(bits) + term).to_bits()
    });
}

impl AdaptiveLimit {
    pub(crate) fn new(now: u64) -> Self {
        Self {
            sums: CachePadded::default(),
            started_at: now.into(),
            next_check_count: MIN_WINDOW_CALLS.into(),
            controller: Mutex::new(Controller::new()),
        }
    }

    /// Counts a call that has found no free permit at `now`, and waits for one or is shed.
    pub(crate) fn record_contention(&self, now: u64) {
        if now >= self.started_at.load(Relaxed) {
            self.sums.contended_count.fetch_add(1, Relaxed);
        }
    }

    /// Counts a call that has found no free permit at `now`, and has no queue to wait in.
    pub(crate) fn record_rejection(&self, now: u64) {
        self.record_contention(now);
        if now >= self.started_at.load(Relaxed) {
            self.sums.rejected_count.fetch_add(1, Relaxed);
        }
    }

    /// Counts the time that a permit was held until `now` by a call whose latency says nothing about
    /// the server.
    #[inline(always)]
    pub(crate) fn record_unmeasured_call(&self, latency_nanos: u64, now: u64) {
        if now >= self.started_at.load(Relaxed) {
            self.sums.unmeasured_nanos.fetch_add(latency_nanos, Relaxed);
        }
    }

    /// Counts a call that has ended at `now`. Returns whether the caller must run
    /// [`try_end_window`](Self::try_end_window).
    #[inline(always)]
    pub(crate) fn record_call(&self, latency_nanos: u64, is_failure: bool, now: u64) -> bool {
        let Some(duration_nanos) = now.checked_sub(self.started_at.load(Relaxed)) else {
            return false;
        };
        let sums = &*self.sums;
        sums.latency_nanos.fetch_add(latency_nanos, Relaxed);
        if is_failure {
            sums.failure_count.fetch_add(1, Relaxed);
            sums.failure_nanos.fetch_add(latency_nanos, Relaxed);
        }
        let call_count = sums.call_count.fetch_add(1, Relaxed) + 1;
        if call_count <= VARIANCE_CALL_COUNT {
            let latency = latency_nanos as f64;
            add_float(&sums.first_latencies, latency);
            add_float(&sums.first_squares, latency * latency);
        }
        duration_nanos >= MIN_WINDOW_NANOS && call_count >= self.next_check_count.load(Relaxed)
    }

    /// Returns whether [`record_call`](Self::record_call) has asked for the window to be ended, and
    /// that is still due at `now`.
    pub(crate) fn may_end_window(&self, now: u64) -> bool {
        now.saturating_sub(self.started_at.load(Relaxed)) >= MIN_WINDOW_NANOS
            && self.sums.call_count.load(Relaxed) >= self.next_check_count.load(Relaxed)
    }

    /// Calls `apply` with the current limit, while no window can end.
    pub(crate) fn run_exclusively(&self, apply: impl FnOnce(u32)) {
        let controller = lock(&self.controller);
        apply(controller.get_limit());
    }

    /// If the window is complete at `now`, starts the next one, and calls `apply` while no other
    /// window can end.
    #[cold]
    pub(crate) fn try_end_window(&self, now: u64, apply: impl FnOnce(Adjustment)) {
        let Ok(mut controller) = self.controller.try_lock() else {
            return;
        };
        let window = self.read_window(now);
        if window.call_count < MIN_WINDOW_CALLS || !controller.is_complete(&window) {
            self.next_check_count
                .store(window.call_count + window.call_count / 16 + 1, Relaxed);
            return;
        }
        let old_limit = controller.get_limit();
        controller.update(&window);
        let limit = controller.get_limit();

        let is_large_change =
            f64::from(limit.abs_diff(old_limit)) > LARGE_CHANGE_SHARE * f64::from(old_limit);
        let settling_nanos = if is_large_change || controller.has_ignored_window() {
            SETTLING_LATENCIES * window.get_mean_latency_nanos()
        } else {
            0.0
        };
        self.start_window(now.saturating_add(settling_nanos as u64));
        let baseline_nanos = controller
            .get_baseline_nanos()
            .unwrap_or(window.get_mean_latency_nanos());
        apply(Adjustment {
            limit,
            baseline_nanos: baseline_nanos as u64,
            is_idle: controller.is_idle(),
        });
    }

    fn start_window(&self, started_at: u64) {
        self.started_at.store(started_at, Relaxed);
        self.next_check_count.store(MIN_WINDOW_CALLS, Relaxed);
        let sums = &*self.sums;
        for sum in [
            &sums.call_count,
            &sums.latency_nanos,
            &sums.failure_count,
            &sums.failure_nanos,
            &sums.unmeasured_nanos,
            &sums.contended_count,
            &sums.rejected_count,
            &sums.first_latencies,
            &sums.first_squares,
        ] {
            sum.store(0, Relaxed);
        }
    }

    fn read_window(&self, now: u64) -> Window {
        let sums = &*self.sums;
        let call_count = sums.call_count.load(Relaxed);
        let first_count = call_count.min(VARIANCE_CALL_COUNT) as f64;
        let first_latencies = f64::from_bits(sums.first_latencies.load(Relaxed));
        let first_squares = f64::from_bits(sums.first_squares.load(Relaxed));
        Window {
            duration_nanos: now.saturating_sub(self.started_at.load(Relaxed)),
            call_count,
            latency_nanos: sums.latency_nanos.load(Relaxed),
            failure_count: sums.failure_count.load(Relaxed),
            failure_nanos: sums.failure_nanos.load(Relaxed),
            unmeasured_nanos: sums.unmeasured_nanos.load(Relaxed),
            contended_count: sums.contended_count.load(Relaxed),
            rejected_count: sums.rejected_count.load(Relaxed),
            // `max` also replaces the NaN of a window whose latencies are all 0.
            relative_variance: (first_count * first_squares / first_latencies.powi(2) - 1.0)
                .max(0.0)
                .min(first_count),
        }
    }
}

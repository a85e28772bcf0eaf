//! Sets the size of a guard's bulkhead, either to `max_concurrent` or from an adaptive limit.
//!
//! **Invariant.** Once a core has an adaptive limit, its bulkhead is resized only under that limit's
//! lock, where `is_enabled` also changes. So a window that ends late cannot replace a fixed size.

use super::circuit::CallResult;
use super::guard_core::GuardCore;
use super::settings::GuardSettings;
use crate::adaptive::AdaptiveLimit;
use crate::sync::hint::AtomicBool;
use crate::sync::{OnceBox, Relaxed};

pub(super) struct AutoSize {
    limit: AdaptiveLimit,
    /// Without the lock, this is read only as a hint.
    is_enabled: AtomicBool,
}

/// Empty until the guard's settings have first asked for an automatic size.
pub(super) type LazyAutoSize = OnceBox<AutoSize>;

impl GuardCore {
    /// Sizes the bulkhead for `settings`. Calls of this function must not overlap.
    pub(super) fn resize_bulkhead(&self, settings: &GuardSettings) {
        let is_auto = settings.auto_concurrency;
        if !is_auto && self.auto_size.get().is_none() {
            return self.permits.resize(settings.max_concurrent);
        }
        let auto_size = self.auto_size.get_or_init(|| {
            Box::new(AutoSize {
                limit: AdaptiveLimit::new(self.circuit.clock.now()),
                is_enabled: AtomicBool::new(false),
            })
        });
        auto_size.limit.run_exclusively(|limit| {
            auto_size.is_enabled.store(is_auto, Relaxed);
            let size = if is_auto {
                limit
            } else {
                settings.max_concurrent
            };
            self.permits.resize(size);
        });
    }

    /// Returns the adaptive limit, if it sizes the bulkhead.
    #[inline(always)]
    pub(super) fn get_adaptive_limit(&self) -> Option<&AdaptiveLimit> {
        let auto_size = self.auto_size.get()?;
        (auto_size.is_enabled.load(Relaxed)).then_some(&auto_size.limit)
    }

    /// Gives `limit` a call that ended at `now` with `result`. The caller must not be pinned.
    #[inline(never)]
    pub(super) fn adapt_size(
        &self,
        limit: &AdaptiveLimit,
        result: CallResult,
        latency_nanos: u64,
        now: u64,
    ) {
        let is_failure = result == CallResult::Error;
        if !is_failure && result != CallResult::Success {
            return limit.record_unmeasured_call(latency_nanos, now);
        }
        if !limit.record_call(latency_nanos, is_failure, now) {
            return;
        }
        let old_size = self.permits.size();
        limit.try_end_window(now, |adjustment| {
            if self.get_adaptive_limit().is_some() {
                self.permits.resize(adjustment.limit);
            }
        });
        if self.permits.size() > old_size {
            self.queue.wake();
            self.permit_waiters.notify(());
        }
    }
}

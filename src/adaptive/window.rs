//! The statistics of the calls that ended in one interval, under one limit.

#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub(super) duration_nanos: u64,
    pub(super) call_count: u64,
    /// The sum of the calls' latencies.
    pub(super) latency_nanos: u64,
    /// The calls that used the server without a useful result, and the sum of their latencies.
    pub(super) failure_count: u64,
    pub(super) failure_nanos: u64,
    /// The time that permits were held by calls that are not in `call_count`.
    pub(super) unmeasured_nanos: u64,
    /// The calls that found no free permit when they arrived.
    pub(super) contended_count: u64,
    /// Of those, the calls that had no queue to wait in.
    pub(super) rejected_count: u64,
    /// The variance of the latencies, divided by the square of their mean.
    pub(super) relative_variance: f64,
}

impl Window {
    pub(super) fn get_mean_latency_nanos(&self) -> f64 {
        self.latency_nanos as f64 / self.call_count.max(1) as f64
    }

    /// Returns the mean number of permits in use, by Little's law. An unmeasured call may have lasted
    /// for many windows, so those count only up to the window's `limit`.
    pub(super) fn get_concurrency(&self, limit: u32) -> f64 {
        let duration_nanos = self.duration_nanos.max(1) as f64;
        let measured = self.latency_nanos as f64 / duration_nanos;
        let total = measured + self.unmeasured_nanos as f64 / duration_nanos;
        total.min(limit.into()).max(measured)
    }

    /// Returns the number of successes, or 1 if there were none.
    pub(super) fn get_success_count(&self) -> f64 {
        self.call_count.saturating_sub(self.failure_count).max(1) as f64
    }

    /// Returns the share of the time that permits were held by calls that failed.
    pub(super) fn get_wasted_share(&self) -> f64 {
        self.failure_nanos as f64 / self.latency_nanos.max(1) as f64
    }
}

//! Decides how long a call may wait for a permit.
//!
//! A queue that a burst or a pause has filled drains by itself, so its calls may wait long. A queue
//! that has not been empty for a whole *interval* is an *overload*: waiting then only adds latency.
//! Under an overload, only the calls that are *marginal* must be shed, and they wait briefly. A call
//! is marginal unless permits have recently gone to a lower priority, or to a much heavier tenant.
//!
//! Every field is a statistic, so all accesses are relaxed. Times are in nanoseconds.

use super::request::Priority;
use crate::sync::Relaxed;
use crate::sync::hint::AtomicU64;

/// The interval is at least this, and at least this many baseline latencies.
const MIN_INTERVAL_NANOS: u64 = 1_000_000_000;
const INTERVAL_LATENCIES: u64 = 25;
/// Under an overload, a call that is not marginal may wait this many baseline latencies.
const PROTECTED_WAIT_LATENCIES: u64 = 10;
/// A marginal call may wait for the time of this many releases, within a range of baseline
/// latencies. With a shorter queue, a released permit would often find no waiter.
const MARGINAL_WAIT_RELEASES: f64 = 4.0;
const MIN_MARGINAL_WAIT_LATENCIES: f64 = 0.5;
const MAX_MARGINAL_WAIT_LATENCIES: f64 = 2.0;
/// No call's maximum wait is shorter than this, since a timer and a wake-up are no more precise.
const MIN_WAIT_NANOS: u64 = 1_000_000;

/// A waiter's position in the queue. A lower rank goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) priority: Priority,
    pub(super) usage_nanos: u64,
}

/// What has recently been admitted at one priority.
#[derive(Default)]
struct Admissions {
    /// The time until which the last admission counts as recent.
    recent_until: AtomicU64,
    /// The highest usage of an admitted tenant. It decays as the tenants' usage does.
    max_usage_nanos: AtomicU64,
}

#[derive(Default)]
pub(super) struct Overload {
    /// The server's latency below its knee, or 0 before the first window.
    baseline_nanos: AtomicU64,
    marginal_wait_nanos: AtomicU64,
    /// When a call last joined an empty queue.
    queue_started_at: AtomicU64,
    overloaded_until: AtomicU64,
    admissions: [Admissions; Priority::COUNT],
}

impl Overload {
    #[inline(always)]
    pub(super) fn get_baseline_nanos(&self) -> u64 {
        self.baseline_nanos.load(Relaxed)
    }

    pub(super) fn set_server(&self, baseline_nanos: u64, limit: u32) {
        self.baseline_nanos.store(baseline_nanos, Relaxed);
        let latency_count = (MARGINAL_WAIT_RELEASES / f64::from(limit))
            .clamp(MIN_MARGINAL_WAIT_LATENCIES, MAX_MARGINAL_WAIT_LATENCIES);
        self.marginal_wait_nanos
            .store((latency_count * baseline_nanos as f64) as u64, Relaxed);
    }

    #[inline(always)]
    pub(super) fn get_interval_nanos(&self) -> u64 {
        self.get_baseline_nanos()
            .saturating_mul(INTERVAL_LATENCIES)
            .max(MIN_INTERVAL_NANOS)
    }

    #[inline(always)]
    pub(super) fn is_active(&self, now: u64) -> bool {
        now < self.overloaded_until.load(Relaxed)
    }

    /// Records a call that has found no free permit at `now`.
    pub(super) fn record_arrival(&self, now: u64, is_queue_empty: bool) {
        if is_queue_empty {
            self.queue_started_at.store(now, Relaxed);
        } else if now.saturating_sub(self.queue_started_at.load(Relaxed))
            > self.get_interval_nanos()
        {
            self.extend(now);
        }
    }

    /// Makes the overload last for another interval from `now`.
    pub(super) fn extend(&self, now: u64) {
        self.overloaded_until
            .store(now.saturating_add(self.get_interval_nanos()), Relaxed);
    }

    /// Ends the overload, because the load is below the limit at `now`.
    pub(super) fn end(&self, now: u64) {
        self.overloaded_until.store(0, Relaxed);
        self.queue_started_at.store(now, Relaxed);
    }

    pub(super) fn record_admission(&self, rank: Rank, now: u64) {
        let admissions = &self.admissions[rank.priority as usize];
        admissions
            .recent_until
            .store(now.saturating_add(self.get_interval_nanos()), Relaxed);
        admissions
            .max_usage_nanos
            .fetch_max(rank.usage_nanos, Relaxed);
    }

    pub(super) fn decay_usage(&self, halving_count: u32) {
        for admissions in &self.admissions {
            admissions
                .max_usage_nanos
                .update(Relaxed, Relaxed, |usage| usage.unbounded_shr(halving_count));
        }
    }

    pub(super) fn is_marginal(&self, rank: Rank, now: u64) -> bool {
        let [own, lower @ ..] = &self.admissions[rank.priority as usize..] else {
            unreachable!("each priority has its admissions");
        };
        lower
            .iter()
            .all(|admissions| now >= admissions.recent_until.load(Relaxed))
            && rank.usage_nanos >= own.max_usage_nanos.load(Relaxed) / 2
    }

    /// Returns the longest total wait that a call with `rank` may have at `now`.
    pub(super) fn get_max_wait_nanos(&self, rank: Rank, now: u64) -> u64 {
        let baseline_nanos = self.get_baseline_nanos();
        if !self.is_active(now) {
            self.get_interval_nanos()
        } else if self.is_marginal(rank, now) {
            MIN_WAIT_NANOS.max(self.marginal_wait_nanos.load(Relaxed))
        } else {
            MIN_WAIT_NANOS
                .max(baseline_nanos)
                .saturating_mul(PROTECTED_WAIT_LATENCIES)
        }
    }
}

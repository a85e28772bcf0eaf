//! A guard's counts and latencies. No decision depends on them, so all their accesses are relaxed.
//!
//! Every count is monotonic. Recent latencies are the histogram minus a baseline copy from one or
//! two windows ago, which the first call or snapshot in each window updates.

use std::array;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::outcome::{BreakerState, Outcome};
use crate::sync::hint::AtomicU64;
use crate::sync::{Relaxed, select_size};

/// Each doubling of latency has eight bins, from 1 µs to over an hour. Below that, a bin is 128 ns.
const UNIT_SHIFT: u32 = 7;
const BINS_PER_DOUBLING: u64 = 8;
const BIN_COUNT: usize = select_size(264, 2);
const STRIPE_COUNT: usize = select_size(8, 2);

type Histogram = [AtomicU64; BIN_COUNT];

fn create_histogram() -> Histogram {
    array::from_fn(|_| AtomicU64::new(0))
}

#[inline(always)]
fn get_bin_index(latency_nanos: u64) -> usize {
    let units = latency_nanos >> UNIT_SHIFT;
    let doublings = (units | BINS_PER_DOUBLING).ilog2() - BINS_PER_DOUBLING.ilog2();
    ((u64::from(doublings) * BINS_PER_DOUBLING + (units >> doublings)) as usize).min(BIN_COUNT - 1)
}

fn get_bin_midpoint(bin: u64) -> Duration {
    let doublings = (bin / BINS_PER_DOUBLING).saturating_sub(1);
    let lowest = bin - doublings * BINS_PER_DOUBLING;
    Duration::from_nanos((2 * lowest + 1) << doublings << UNIT_SHIFT >> 1)
}

struct Stripe {
    /// A success is counted only by its latency, which saves an atomic operation.
    successes: Histogram,
    other_outcomes: [AtomicU64; Outcome::COUNT],
}

pub(super) struct Statistics {
    stripes: Box<[CachePadded<Stripe>]>,
    errors: Histogram,
    /// The histogram at the start of the last window, and at the start of the current one.
    window_baselines: [Histogram; 2],
    next_window_at: CachePadded<AtomicU64>,
}

impl Statistics {
    pub(super) fn new() -> Self {
        let stripe = |_| {
            CachePadded::new(Stripe {
                successes: create_histogram(),
                other_outcomes: array::from_fn(|_| AtomicU64::new(0)),
            })
        };
        Self {
            stripes: (0..STRIPE_COUNT).map(stripe).collect(),
            errors: create_histogram(),
            window_baselines: [create_histogram(), create_histogram()],
            next_window_at: CachePadded::new(AtomicU64::new(0)),
        }
    }

    #[inline(always)]
    pub(super) fn count_outcome(&self, thread_number: usize, outcome: Outcome, latency_nanos: u64) {
        let stripe = &self.stripes[thread_number % STRIPE_COUNT];
        if outcome == Outcome::Success {
            stripe.successes[get_bin_index(latency_nanos)].fetch_add(1, Relaxed);
            return;
        }
        stripe.other_outcomes[outcome as usize].fetch_add(1, Relaxed);
        if matches!(outcome, Outcome::Failure | Outcome::Timeout) {
            self.errors[get_bin_index(latency_nanos)].fetch_add(1, Relaxed);
        }
    }

    #[inline(always)]
    pub(super) fn rotate_window_if_due(&self, now: u64, window: Duration) {
        if now >= self.next_window_at.load(Relaxed) {
            self.start_window(now, crate::clock::to_nanos(window));
        }
    }

    #[cold]
    fn start_window(&self, now: u64, window: u64) {
        let next = |due_at: u64| (now >= due_at).then(|| now.saturating_add(window));
        let Ok(due_at) = self.next_window_at.try_update(Relaxed, Relaxed, next) else {
            return;
        };
        for bin in 0..BIN_COUNT {
            let total = self.sum_calls(bin);
            let previous_total = self.window_baselines[1][bin].swap(total, Relaxed);
            self.window_baselines[0][bin].store(
                if now - due_at < window {
                    previous_total
                } else {
                    total
                },
                Relaxed,
            );
        }
    }

    fn sum_successes(&self, bin: usize) -> u64 {
        self.stripes
            .iter()
            .map(|stripe| stripe.successes[bin].load(Relaxed))
            .sum()
    }

    fn sum_calls(&self, bin: usize) -> u64 {
        self.sum_successes(bin) + self.errors[bin].load(Relaxed)
    }

    pub(super) fn take_snapshot(
        &self,
        state: BreakerState,
        in_flight: u32,
        max_concurrent: u32,
    ) -> Snapshot {
        let mut counts = array::from_fn(|outcome| {
            self.stripes
                .iter()
                .map(|stripe| stripe.other_outcomes[outcome].load(Relaxed))
                .sum()
        });
        counts[Outcome::Success as usize] = (0..BIN_COUNT).map(|bin| self.sum_successes(bin)).sum();
        let lifetime_latencies: [u64; BIN_COUNT] = array::from_fn(|bin| self.sum_calls(bin));
        let recent_latencies = array::from_fn(|bin| {
            lifetime_latencies[bin].saturating_sub(self.window_baselines[0][bin].load(Relaxed))
        });
        Snapshot {
            state,
            in_flight,
            max_concurrent,
            counts,
            lifetime_latencies,
            recent_latencies,
        }
    }
}

/// A snapshot of a guard's state and statistics. The values are read one after another while calls
/// continue, so they are not atomic as a set.
#[derive(Clone)]
pub struct Snapshot {
    state: BreakerState,
    in_flight: u32,
    max_concurrent: u32,
    counts: [u64; Outcome::COUNT],
    lifetime_latencies: [u64; BIN_COUNT],
    recent_latencies: [u64; BIN_COUNT],
}

impl Snapshot {
    /// Returns the breaker's state. With a breaker for each host, the state is open if any is open,
    /// and otherwise half-open if any is half-open.
    pub fn state(&self) -> BreakerState {
        self.state
    }

    /// Returns the number of running or queued calls, including those whose callers have stopped
    /// waiting.
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Returns the current size of the bulkhead, which changes under
    /// [`auto_concurrency`](crate::GuardSettings::auto_concurrency). If the guard has hosts, this is
    /// the largest of theirs.
    pub fn max_concurrent(&self) -> u32 {
        self.max_concurrent
    }

    /// Returns the number of calls that have ended with `outcome` since the guard was created.
    pub fn count(&self, outcome: Outcome) -> u64 {
        self.counts.get(outcome as usize).copied().unwrap_or(0)
    }

    /// Returns the midpoint of each latency bin, with its number of calls since the guard was
    /// created.
    pub(crate) fn iter_latencies(&self) -> impl Iterator<Item = (Duration, u64)> {
        (0..).map(get_bin_midpoint).zip(self.lifetime_latencies)
    }

    /// Returns the latency at `percentile`, from 0 to 100, of the successes, failures and timeouts
    /// in the last one or two breaker windows. The result is accurate to within 7% or 64 ns.
    /// Returns `None` if there were no such calls.
    pub fn latency(&self, percentile: f64) -> Option<Duration> {
        let call_count: u64 = self.recent_latencies.iter().sum();
        let rank = ((call_count as f64 * percentile / 100.0).ceil() as u64)
            .min(call_count)
            .max(1);
        let mut cumulative_count = 0;
        for (bin, count) in self.recent_latencies.iter().enumerate() {
            cumulative_count += count;
            if cumulative_count >= rank {
                return Some(get_bin_midpoint(bin as u64));
            }
        }
        None
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            state,
            in_flight,
            counts,
            ..
        } = self;
        f.debug_struct("Snapshot")
            .field("state", state)
            .field("in_flight", in_flight)
            .field("counts", counts)
            .finish()
    }
}

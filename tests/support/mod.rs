//! Helper functions and reference models that the integration tests share.

#![allow(dead_code)] // Each test program uses a part of it.

pub mod allocator;
pub mod calendar;
pub mod cases;
pub mod counters;
pub mod random_rule_changes;
pub mod reference;

use std::time::Duration;

use limitry::{Decision, KeyedLimiter, Limiter, ManualClock, Verdict};

pub const ALGORITHMS: [&str; 4] = [
    "token-bucket",
    "leaky-bucket",
    "fixed-window",
    "sliding-window",
];

/// Converts `seconds` to a duration, rounded to the nearest microsecond so that a decimal literal
/// is exact.
pub fn secs(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}

pub fn create_single(rule: &str) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::with_clock(rule.parse().unwrap(), &clock), clock)
}

pub fn create_keyed(rule: &str) -> (KeyedLimiter, ManualClock) {
    let clock = ManualClock::new();
    (
        KeyedLimiter::with_clock(rule.parse().unwrap(), &clock),
        clock,
    )
}

/// Runs `call` `call_count` times, and returns the number of admissions.
pub fn count_admitted(call_count: u64, mut call: impl FnMut() -> Decision) -> u64 {
    (0..call_count)
        .map(|_| u64::from(call().is_allowed()))
        .sum()
}

/// Returns the verdict of `decision`, its remaining tokens, and its delay or retry time.
pub fn summarize_decision(decision: Decision) -> (Verdict, u64, Duration) {
    (
        decision.verdict(),
        decision.remaining(),
        decision.retry_after().unwrap_or(decision.delay()),
    )
}

/// Runs `work` on `thread_count` threads that start together, and returns the sum of the results.
/// `work` takes the thread's index.
pub fn sum_over_threads(thread_count: u64, work: impl Fn(u64) -> u64 + Sync) -> u64 {
    let barrier = std::sync::Barrier::new(thread_count as usize);
    let work = |thread| {
        barrier.wait();
        work(thread)
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..thread_count)
            .map(|thread| scope.spawn(move || work(thread)))
            .collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .sum()
    })
}

//! The keyed limiter that a careful user would build: one GCRA word for each key and rule, in an
//! `scc` container.
//!
//! This limiter has the hasher and the clock of the fastest governor. Like governor, it never
//! evicts a key.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::fast::RandomState;

use crate::load::{BURST, LoadKey};

/// The rate of [`RULE`](crate::load::RULE).
const INTERVAL_NS: u64 = 60_000_000_000;
const CAPACITY_NS: u64 = INTERVAL_NS * BURST as u64;

/// Returns the theoretical arrival time after a request of `cost` at `now_ns`, or `None` if the
/// request is denied.
#[inline]
fn advance_arrival_time(arrival_ns: u64, now_ns: u64, cost: u64) -> Option<u64> {
    let next_arrival_ns = arrival_ns.max(now_ns) + cost * INTERVAL_NS;
    (next_arrival_ns - now_ns <= CAPACITY_NS).then_some(next_arrival_ns)
}

/// A concurrent map from a key to the theoretical arrival time of each of its `RULE_COUNT` rules.
pub trait ArrivalTimes<K, const RULE_COUNT: usize>: Default + Sync {
    const NAME: &'static str;

    /// Charges `cost` under each rule. Returns the first rule's new arrival time, or `None` if the
    /// request is denied.
    fn charge(&self, key: &K, now_ns: u64, cost: u64) -> Option<u64>;

    /// Returns the first rule's arrival time, which is 0 for a new key.
    fn get_arrival_time(&self, key: &K) -> u64;
}

/// Updates the words in place, under the bucket's lock.
pub type Locked<K, const RULE_COUNT: usize> = scc::HashMap<K, [u64; RULE_COUNT], RandomState>;

/// Finds the words without a lock. They are boxed, because scc documents that an inline value's
/// update can be lost in a resize.
pub type LockFree<K, const RULE_COUNT: usize> =
    scc::HashIndex<K, Box<[AtomicU64; RULE_COUNT]>, RandomState>;

impl<K: LoadKey, const RULE_COUNT: usize> ArrivalTimes<K, RULE_COUNT> for Locked<K, RULE_COUNT> {
    const NAME: &'static str = "scc::HashMap";

    #[inline]
    fn charge(&self, key: &K, now_ns: u64, cost: u64) -> Option<u64> {
        let charge_words = |words: &mut [u64; RULE_COUNT]| {
            for word in &mut *words {
                *word = advance_arrival_time(*word, now_ns, cost)?;
            }
            Some(words[0])
        };
        self.update_sync(key, |_, words| charge_words(words))
            .unwrap_or_else(|| {
                charge_words(
                    self.entry_sync(key.clone())
                        .or_insert([0; RULE_COUNT])
                        .get_mut(),
                )
            })
    }

    #[inline]
    fn get_arrival_time(&self, key: &K) -> u64 {
        self.read_sync(key, |_, words| words[0]).unwrap_or(0)
    }
}

impl<K: LoadKey, const RULE_COUNT: usize> ArrivalTimes<K, RULE_COUNT> for LockFree<K, RULE_COUNT> {
    const NAME: &'static str = "scc::HashIndex";

    #[inline]
    fn charge(&self, key: &K, now_ns: u64, cost: u64) -> Option<u64> {
        let advance = |arrival_ns| advance_arrival_time(arrival_ns, now_ns, cost);
        let charge_words = |words: &[AtomicU64; RULE_COUNT]| {
            let previous_ns = words[0].try_update(Relaxed, Relaxed, advance).ok()?;
            for word in &words[1..] {
                word.try_update(Relaxed, Relaxed, advance).ok()?;
            }
            advance(previous_ns)
        };
        self.peek_with(key, |_, words| charge_words(words))
            .unwrap_or_else(|| {
                let create_words = || Box::new([const { AtomicU64::new(0) }; RULE_COUNT]);
                charge_words(
                    self.entry_sync(key.clone())
                        .or_insert_with(create_words)
                        .get(),
                )
            })
    }

    #[inline]
    fn get_arrival_time(&self, key: &K) -> u64 {
        self.peek_with(key, |_, words| words[0].load(Relaxed))
            .unwrap_or(0)
    }
}

pub struct GcraLimiter<M, const RULE_COUNT: usize> {
    arrival_times: M,
    clock: quanta::Clock,
    start_ticks: u64,
}

impl<M: Default, const RULE_COUNT: usize> Default for GcraLimiter<M, RULE_COUNT> {
    fn default() -> Self {
        let clock = quanta::Clock::new();
        Self {
            arrival_times: M::default(),
            start_ticks: clock.raw(),
            clock,
        }
    }
}

impl<M, const RULE_COUNT: usize> GcraLimiter<M, RULE_COUNT> {
    #[inline]
    fn get_time_ns(&self) -> u64 {
        self.clock
            .delta_as_nanos(self.start_ticks, self.clock.raw())
    }

    /// Returns whether a request of `cost` is admitted.
    #[inline]
    pub fn check<K>(&self, key: &K, cost: u64) -> bool
    where
        M: ArrivalTimes<K, RULE_COUNT>,
    {
        self.arrival_times
            .charge(key, self.get_time_ns(), cost)
            .is_some()
    }

    /// Returns whether a request of cost 1 is admitted, and computes the remaining tokens and the
    /// seconds until the reset.
    #[inline]
    pub fn check_with_state<K>(&self, key: &K) -> bool
    where
        M: ArrivalTimes<K, RULE_COUNT>,
    {
        let now_ns = self.get_time_ns();
        let Some(arrival_ns) = self.arrival_times.charge(key, now_ns, 1) else {
            return false;
        };
        let used_ns = arrival_ns - now_ns;
        black_box((
            (CAPACITY_NS - used_ns) / INTERVAL_NS,
            used_ns.div_ceil(1_000_000_000),
        ));
        true
    }

    /// Returns whether a request of cost 1 would be admitted.
    #[inline]
    pub fn peek<K>(&self, key: &K) -> bool
    where
        M: ArrivalTimes<K, RULE_COUNT>,
    {
        let arrival_ns = self.arrival_times.get_arrival_time(key);
        advance_arrival_time(arrival_ns, self.get_time_ns(), 1).is_some()
    }
}

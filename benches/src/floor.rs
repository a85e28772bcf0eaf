//! The lower bound on any limiter's work: one reading of the clock, and one update of a word for
//! the key.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Sixteen bytes for each key, which are found by index, without hashing. Every method returns
/// true.
pub struct Table {
    words: Vec<[AtomicU64; 2]>,
    clock: quanta::Clock,
}

impl Table {
    pub fn new(key_count: usize) -> Self {
        Self {
            words: (0..key_count + 8).map(|_| Default::default()).collect(),
            clock: quanta::Clock::new(),
        }
    }

    #[inline]
    pub fn read_clock(&self) -> bool {
        black_box(self.clock.raw()) > 0
    }

    #[inline]
    pub fn update_word(&self, key_index: usize) -> bool {
        self.words[key_index][0].fetch_add(1, Relaxed) < u64::MAX
    }

    #[inline]
    pub fn check(&self, key_index: usize) -> bool {
        self.read_clock() && self.update_word(key_index)
    }
}

//! A count of consecutive errors, which lets a breaker open when calls are too rare to fill its
//! window.
//!
//! **States.** One word holds the number of a closed phase and its errors since the last success.
//!
//! **Invariant.** Only a phase's own calls increment or reset its count. A later phase overwrites
//! the word with its first error.
//!
//! **Progress.** Lock-free. A call takes effect at its one update of the word, or for a success
//! that finds no streak, at its load. So successes write nothing while the dependency is healthy.
//! The word synchronises no other memory, and a thread that increments it reads it afterwards, so
//! relaxed is enough.

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, Relaxed};

pub(super) struct ErrorStreak(CachePadded<AtomicU64>);

/// Returns the phase number and the error count that `word` holds.
#[inline(always)]
fn unpack_word(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

impl ErrorStreak {
    pub(super) fn new() -> Self {
        Self(CachePadded::new(AtomicU64::new(0)))
    }

    #[inline(always)]
    pub(super) fn get_error_count(&self, phase: u64) -> u32 {
        let (owner, errors) = unpack_word(self.0.load(Relaxed));
        if owner == phase as u32 { errors } else { 0 }
    }

    /// Counts an error in the closed phase `phase`, unless a later phase owns the word. Phase
    /// numbers wrap, and the count saturates.
    pub(super) fn increment(&self, phase: u64) {
        let increment_word = |word| match unpack_word(word) {
            (owner, errors) if owner == phase as u32 => (errors < u32::MAX).then(|| word + 1),
            (owner, _) if (phase as u32).wrapping_sub(owner) > u32::MAX / 2 => None,
            _ => Some(phase << 32 | 1),
        };
        let _ = self.0.try_update(Relaxed, Relaxed, increment_word);
    }

    #[inline(always)]
    pub(super) fn reset(&self, phase: u64) {
        let get_reset_word = |word| {
            let (owner, errors) = unpack_word(word);
            (errors > 0 && owner == phase as u32).then_some(phase << 32)
        };
        let _ = self.0.try_update(Relaxed, Relaxed, get_reset_word);
    }
}

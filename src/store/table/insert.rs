//! Inserts a key's word on the fast path, in a shard that has no overflow buckets and is not being
//! rebuilt.
//!
//! The caller has evaluated the key as idle at its own time. Other threads may have charged the key
//! since, and it may have become idle again and been released or dropped. So the insert checks that
//! what it replaces was idle at the caller's time.
//!
//! Nothing here panics, allocates or calls the OS.

use std::ptr;

use super::Table;
use super::array::{Array, Probe, to_stored};
use super::map::WordMap;
use super::overflow::is_overflow_bucket;
use super::word::{self, Content, UNSET};
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::store::CounterError;
use crate::sync::{Acquire, Relaxed};

impl Table {
    /// Returns whether `array` takes new keys without the general path.
    #[inline(always)]
    pub(super) fn accepts_inserts(&self, array: &Array, capacity_factor: usize) -> bool {
        array.has_capacity()
            && array.next().is_none()
            && self.len() < self.get_max_keys(capacity_factor)
    }

    /// Makes `new_word`, which is held and has no record, the word of a `key` that was idle in
    /// `array` at `now`.
    #[inline(always)]
    pub(super) fn try_insert(
        &self,
        array: &Array,
        key: KeyHash,
        new_word: u64,
        now: u64,
        capacity_factor: usize,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        // The generation is read after the array, so it is the array's or a newer one.
        let is_current_generation = ptr::eq(self.get_generation(pin), &*array.generation);
        if !is_current_generation
            || !self.accepts_inserts(array, capacity_factor)
            || now < array.drop_bound.time
            || is_overflow_bucket(key)
        {
            return Err(CounterError::NoCapacity);
        }
        let fingerprint = to_stored(key.fingerprint());
        let (index, old_word) = match array.probe(fingerprint) {
            Probe::Vacant(index) if array.claim(index, fingerprint) => (index, UNSET),
            Probe::Vacant(_) => return Err(CounterError::Raced),
            Probe::Found(index, state) => (index, state.load(Acquire)),
            Probe::Closed => return Err(CounterError::NoCapacity),
        };
        if old_word != UNSET && !is_released_and_idle(array, old_word, now) {
            return Err(CounterError::NoCapacity);
        }
        let state = array
            .try_get_state_word(index)
            .ok_or(CounterError::NoCapacity)?;
        if !self.try_count_key(self.get_max_keys(capacity_factor)) {
            return Err(CounterError::NoCapacity);
        }
        self.sweep.mark_dirty();
        if word::compare_and_swap(state, old_word, new_word) {
            return Ok(());
        }
        self.counts.keys.fetch_sub(1, Relaxed);
        Err(CounterError::Raced)
    }
}

/// Returns whether a `word` of `array` is released, and has nothing in use at `now`.
#[inline(always)]
fn is_released_and_idle(array: &Array, word: u64, now: u64) -> bool {
    if word::is_frozen(word) || word::is_counted(word) {
        return false;
    }
    let Content::Value { meter_index, value } = word::decode(word) else {
        return false;
    };
    array
        .generation
        .get_meter(meter_index)
        .is_some_and(|meter| meter.is_known_idle(value, now))
}

//! Reads a state from a slot's word and ring, and turns a state into a word for a slot.
//!
//! A sliding window's past slices are in a ring beside the word, so that a call needs no record for
//! them.
//!
//! **Invariant.** A ring entry is *published* once for each slice, and a head is written to a word
//! only if the ring has exactly the entries that the head depends on. A state whose entries differ,
//! after a settlement in a past slice, is stored as a record. So a word that has not changed is
//! proof that the entries read with it are right.
//!
//! A head's own slice is published only after the head has been *closed*, so that every thread
//! publishes the same count.

use super::generation::Generation;
use super::record::Record;
use super::word::{self, Content};
use crate::algorithm::{
    Conversion, Ring, State, close_head, get_head_entry, get_head_slice, get_ring_index,
    get_ring_slices, get_stored_slice,
};
use crate::store::CounterError;
use crate::sync::{AcqRel, Acquire, AtomicU64};

/// A key's storage in an array or a cell.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    pub(super) generation: &'a Generation,
    pub(super) state: &'a AtomicU64,
    pub(super) ring: &'a [AtomicU64],
}

/// Returns the record of a `word` that was acquired from a slot under a pin that lasts for `'a`.
///
/// # Safety
/// `word` must have been acquired from a slot under a pin that lasts for `'a`.
pub(super) unsafe fn get_record<'a>(word: u64) -> Option<&'a Record> {
    // SAFETY: the caller upholds this function's safety contract. A record is retired, or freed
    // with an array that is retired, so it outlives the pin.
    Record::from_word(word).map(|record| unsafe { &*record })
}

impl Slot<'_> {
    /// Decodes `word` into `state`, as of `now` or its meter's creation if that is later. The meter
    /// may not cover that time.
    ///
    /// # Safety
    /// `word` has content, and was acquired from this slot under a pin that still lasts.
    pub(super) unsafe fn read(self, word: u64, now: u64, state: &mut State) {
        let now = now.max(self.generation.first_meter.created_at());
        // SAFETY: the caller upholds this function's safety contract.
        if let Some(record) = unsafe { get_record(word) } {
            let meter = self
                .generation
                .recompile_meter(record.rule, record.meter_created_at);
            return record.read(&meter, now.max(meter.created_at()), state);
        }
        let Content::Value { meter_index, value } = word::decode(word) else {
            unreachable!("the word {word:#x} is neither a value nor a record")
        };
        let meter = self
            .generation
            .get_meter(meter_index)
            .expect("a word's index is that of one of its array's meters");
        state.set_value(meter, value, now);
        // Most keys have no past slices, and their rings stay out of the cache, or out of memory
        // altogether.
        if !state.ring.is_empty() && !get_ring_slices(value).is_empty() {
            for (copy, entry) in state.ring.iter_mut().zip(self.ring) {
                *copy = entry.load(Acquire);
            }
        }
    }

    /// Returns the held word for `state`, with a new record if it needs one. The slot must be the
    /// key's, or have no ring.
    pub(super) fn encode(self, state: &State) -> Result<u64, CounterError> {
        match self.encode_inline(state) {
            Some(word) => Ok(word),
            None => Record::new(state)
                .map(Record::into_word)
                .ok_or(CounterError::NoCapacity),
        }
    }

    fn encode_inline(self, state: &State) -> Option<u64> {
        if state.ring.is_empty() {
            return encode_level(self.generation, state);
        }
        // Under one timeline, a sliding window's value is the same for every count.
        let meter = &self.generation.first_meter;
        let is_same_timeline = state.meter.created_at() == meter.created_at()
            && state.meter.rule.get_counter_kind() == meter.rule.get_counter_kind();
        let word = word::Encoding::for_meter(0).encode(state.value)?;
        (is_same_timeline && state.has_no_rare_fields() && self.publish_ring(state)).then_some(word)
    }

    /// Publishes the entries that the head of `state` depends on, and returns whether the ring then
    /// has exactly those.
    fn publish_ring(self, state: &State) -> bool {
        get_ring_slices(state.value)
            .all(|slice| self.publish_entry(slice, state.ring.get_entry(slice)))
    }

    /// Publishes `entry` if it is that of `slice`. Returns whether the ring then has it, or
    /// otherwise has none for that slice.
    #[inline(always)]
    fn publish_entry(self, slice: u64, entry: Option<u64>) -> bool {
        let filter_by_slice = |entry: u64| (get_stored_slice(entry) == slice).then_some(entry);
        let Some(stored) =
            get_ring_index(slice, self.ring.len()).and_then(|index| self.ring.get(index))
        else {
            return false;
        };
        let Some(expected) = entry.and_then(filter_by_slice) else {
            return filter_by_slice(stored.load(Acquire)).is_none();
        };
        let publish = |old: u64| (get_stored_slice(old) < slice).then_some(expected);
        stored
            .try_update(AcqRel, Acquire, publish)
            .err()
            .is_none_or(|found| found == expected)
    }

    /// Returns whether `word` is a sliding window's head, and `next_value` has moved past its slice
    /// and depends on it.
    #[inline(always)]
    fn needs_closing(self, word: u64, next_value: u64) -> bool {
        let is_head =
            !self.ring.is_empty() && word::has_content(word) && Record::from_word(word).is_none();
        is_head && get_ring_slices(next_value).contains(&get_head_slice(word | word::HELD))
    }

    /// Closes the head in `word`, if `next_value` has moved past its slice and depends on it.
    /// Returns the word that is then in the slot.
    #[inline(always)]
    pub(super) fn close_head_for(self, word: u64, next_value: u64) -> Result<u64, CounterError> {
        if !self.needs_closing(word, next_value) {
            return Ok(word);
        }
        let closed = close_head(word);
        if closed == word || word::compare_and_swap(self.state, word, closed) {
            Ok(closed)
        } else {
            Err(CounterError::Raced)
        }
    }

    /// Replaces a held `word` with `new_word` for the fast path, and publishes the slice of a head
    /// that it moves past. Neither word has a record, and `word` is not a closed head.
    #[inline(always)]
    pub(super) fn replace_value(self, mut word: u64, new_word: u64) -> Result<(), CounterError> {
        if self.needs_closing(word, new_word) {
            // The swap that closes the head confirms the ring entries from which this is computed.
            let head_entry = get_head_entry(word, self.ring);
            word = self.close_head_for(word, new_word)?;
            let mut later_slices = get_head_slice(word)..get_head_slice(new_word);
            if !later_slices.all(|slice| self.publish_entry(slice, Some(head_entry))) {
                return Err(CounterError::NoCapacity);
            }
        }
        word::compare_and_swap(self.state, word, new_word)
            .then_some(())
            .ok_or(CounterError::Raced)
    }

    /// Returns the word for this slot that replaces a frozen `word` of `source`, with a new record
    /// if it needs one. Several threads may do this for one key at different times, and any one's
    /// result is right.
    ///
    /// # Safety
    /// `word` has content, and was acquired from `source` under a pin that still lasts.
    #[inline]
    pub(super) unsafe fn migrate(
        self,
        source: Slot<'_>,
        word: u64,
        get_time: impl Fn() -> u64,
    ) -> Result<u64, CounterError> {
        let is_same_generation = std::ptr::eq(self.generation, source.generation);
        let has_no_ring = self.ring.is_empty() || get_ring_slices(word | word::HELD).is_empty();
        if is_same_generation && has_no_ring && Record::from_word(word).is_none() {
            return Ok(word & !word::FROZEN);
        }
        // SAFETY: the caller upholds this function's safety contract. The key is frozen, so this
        // time is after everything that it admitted.
        let migrated = unsafe { self.migrate_state(source, word, get_time()) }?;
        // A released key stays released.
        Ok(migrated & (word | !word::HELD))
    }

    /// # Safety
    /// `word` has content, and was acquired from `source` under a pin that still lasts.
    #[inline(never)]
    unsafe fn migrate_state(
        self,
        source: Slot<'_>,
        word: u64,
        now: u64,
    ) -> Result<u64, CounterError> {
        let generation = self.generation;
        let first_meter = &generation.first_meter;
        let mut state = State::default();
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { source.read(word, now.max(first_meter.created_at()), &mut state) };
        if generation.reset_number > source.generation.reset_number {
            state.set_idle(first_meter, state.now);
        }
        match generation.conversion {
            Some(conversion) if generation.version != source.generation.version => {
                state.convert(
                    &generation.compile_meter(first_meter.rule, state.now),
                    conversion,
                );
            }
            _ => refresh_meter(generation, &mut state),
        }
        self.encode(&state)
    }
}

/// Converts `state` to the meter that `generation` has for its rule, and in any case to one that
/// covers its time.
pub(super) fn refresh_meter(generation: &Generation, state: &mut State) {
    let meter = &state.meter;
    let now = state.now;
    let first_meter = &generation.first_meter;
    if meter.covers(now) && meter.created_at() == first_meter.created_at() {
        return;
    }
    let is_known = generation.find_meter(meter.rule).is_some()
        || first_meter.derive_window(meter.rule).is_some();
    if !meter.covers(now) || (is_known && first_meter.covers(now)) {
        state.convert(
            &generation.compile_meter(meter.rule, now),
            Conversion::KeepUsage,
        );
    }
}

/// Returns the word for a `state` that is not a sliding window's, if it fits in one.
fn encode_level(generation: &Generation, state: &State) -> Option<u64> {
    for (index, meter) in generation.iter_meters().enumerate() {
        if meter.rule == state.meter.rule
            && meter.created_at() == state.meter.created_at()
            && state.has_no_rare_fields()
        {
            return word::Encoding::for_meter(index).encode(state.value);
        }
        if meter.covers(state.now)
            && let Some(value) = state.get_value_under_window(meter)
        {
            return word::Encoding::for_meter(index).encode(value);
        }
    }
    None
}

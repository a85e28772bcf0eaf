//! The interface through which a counter accesses its words, whether they are in a [`Table`] or are
//! a [`Single`](super::Single) word.

use super::Table;
use super::array::Array;
use super::generation::Generation;
use super::slot::{Slot, refresh_meter};
use super::word::{self, UNSET};
use crate::algorithm::State;
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::store::CounterError;
use crate::sync::{Acquire, AtomicU64};

/// A key's word as the fast path has read it.
#[derive(Clone, Copy)]
pub(crate) struct Word<'a, Owner> {
    pub(super) generation: &'a Generation,
    /// The atomic that holds the word, or `None` for a key that is not held, which the fast path
    /// must insert to write.
    pub(super) state: Option<&'a AtomicU64>,
    /// The value that was read. It is held and not frozen, or `UNSET` for a key that has nothing in
    /// use. An overflow bucket's word is not held.
    pub(super) word: u64,
    /// The array or the cell, which has the ring.
    pub(super) owner: Owner,
}

/// A key's word as the general path has read it, under the generation that was current.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(super) key: KeyHash,
    pub(super) generation: &'a Generation,
    /// The value that was read, which is never frozen.
    pub(super) word: u64,
    /// Where the word is, or would be. `None` in a shard that has no array.
    pub(super) slot: Option<Slot<'a>>,
    /// In a table, the array and the index of that slot.
    pub(super) position: Option<(&'a Array, usize)>,
}

impl<'a> Entry<'a> {
    pub(super) fn in_cell(key: KeyHash, slot: Slot<'a>, word: u64) -> Self {
        Self {
            key,
            generation: slot.generation,
            word,
            slot: Some(slot),
            position: None,
        }
    }

    /// Decodes the entry into `state` as it is at `now`, under a meter that covers that time.
    pub(super) fn read(&self, now: u64, state: &mut State) -> Result<(), CounterError> {
        let first_meter = &self.generation.first_meter;
        let Some(slot) = self.slot.filter(|_| word::has_content(self.word)) else {
            // A key that was dropped was idle at the array's time, which a stale `now` may be
            // before.
            let dropped_at = self.position.map_or(0, |(array, _)| array.drop_bound.time);
            state.set_value(first_meter, first_meter.get_idle_value(dropped_at), now);
            return Ok(());
        };
        // SAFETY: the word has content, and the entry lasts no longer than the pin under which it
        // was acquired.
        unsafe { slot.read(self.word, now, state) };
        // Ring entries may have been overwritten, unless the word is still the same.
        if !slot.ring.is_empty() && slot.state.load(Acquire) != self.word {
            return Err(CounterError::Raced);
        }
        refresh_meter(self.generation, state);
        Ok(())
    }

    pub(super) fn is_absent(&self) -> bool {
        self.word == UNSET
    }
}

/// Words under a generation that can be replaced concurrently with calls.
pub(crate) trait WordMap: Send + Sync + 'static {
    type Owner<'a>: Copy
    where
        Self: 'a;

    /// Whether [`read_initial_word`](Self::read_initial_word) usually has a word.
    const HAS_INITIAL_WORD: bool = false;

    fn get_clock(&self) -> &Clock;

    /// Returns the map's only word, while that is in the map itself and so needs no pin.
    #[inline(always)]
    fn read_initial_word(&self) -> Option<Word<'_, Self::Owner<'_>>> {
        None
    }

    /// Reads the word of `key` for the fast path. Its generation may have been replaced, until the
    /// word is frozen.
    fn read_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<Word<'a, Self::Owner<'a>>>;

    /// [`read_word`](Self::read_word), except that it may return `None` for a key that is not held.
    #[inline(always)]
    fn read_held_word<'a>(
        &'a self,
        key: KeyHash,
        pin: &'a Pin,
    ) -> Option<Word<'a, Self::Owner<'a>>> {
        self.read_word(key, pin)
    }

    /// Returns the array in which the key of a `word` that is not held was looked up, if there is
    /// one.
    #[inline(always)]
    fn get_array<'a>(_word: &Word<'a, Self::Owner<'a>>) -> Option<&'a Array> {
        None
    }

    /// If `key` has no slot, returns its entry and the word of its overflow bucket, which is set
    /// and is not frozen.
    #[inline(always)]
    fn read_overflow_word<'a>(
        &'a self,
        _key: KeyHash,
        _pin: &'a Pin,
    ) -> Option<(Entry<'a>, Word<'a, Self::Owner<'a>>)> {
        None
    }

    /// Returns the ring of a held `word`.
    fn get_ring<'a>(word: &Word<'a, Self::Owner<'a>>) -> &'a [AtomicU64];

    /// Reads the word of `key` wherever it is, and stores nothing for one that is absent.
    fn find<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Result<Entry<'a>, CounterError>;

    /// Replaces the word that `entry` read with one for `state`. A new key needs fewer than
    /// `capacity_factor` times `max_keys` in the table.
    fn write(
        &self,
        entry: &Entry<'_>,
        state: &State,
        capacity_factor: usize,
        pin: &Pin,
    ) -> Result<(), CounterError>;

    fn get_generation<'a>(&'a self, pin: &'a Pin) -> &'a Generation;

    /// Makes `new` the generation of every later call, unless `old` has been replaced already.
    fn replace_generation(&self, old: &Generation, new: Generation) -> Result<(), CounterError>;

    /// Brings every key under the generation that is current now. The caller should not be pinned.
    fn rebuild_all(&self) -> Result<(), CounterError>;

    fn get_heap_bytes(&self) -> usize;

    /// Only a table fills up, or needs maintenance.
    #[inline(always)]
    fn as_table(&self) -> Option<&Table> {
        None
    }
}

//! Reads one key of a table, and replaces what was read.

use std::ptr;

use super::array::{Array, Probe, to_stored};
use super::generation::Generation;
use super::map::{Entry, Word, WordMap};
use super::overflow::is_overflow_bucket;
use super::record::Record;
use super::slot::{Slot, get_record};
use super::word::{self, HELD, UNSET};
use super::{MAX_SHARDS, Table};
use crate::algorithm::State;
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::{Pin, pin};
use crate::store::CounterError;
use crate::sync::{Acquire, AtomicU64, Relaxed};

impl WordMap for Table {
    type Owner<'a> = Option<&'a Array>;

    #[inline(always)]
    fn get_clock(&self) -> &Clock {
        &self.clock
    }

    #[inline(always)]
    fn read_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<Word<'a, Option<&'a Array>>> {
        if let Some(word) = self.read_held_word(key, pin) {
            return Some(word);
        }
        std::hint::cold_path();
        let array = self.get_head_array(key.shard(), pin);
        let generation = match array {
            Some(array) if is_idle_without_overflow(array, key.fingerprint()) => &array.generation,
            Some(_) => return None,
            None => self.get_generation(pin),
        };
        Some(Word {
            generation,
            state: None,
            word: UNSET,
            owner: array,
        })
    }

    #[inline(always)]
    fn read_held_word<'a>(
        &'a self,
        key: KeyHash,
        pin: &'a Pin,
    ) -> Option<Word<'a, Option<&'a Array>>> {
        let array = self.get_head_array(key.shard(), pin)?;
        let state = array.find(key.fingerprint())?;
        let word = state.load(Acquire);
        word::is_held(word).then_some(Word {
            generation: &array.generation,
            state: Some(state),
            word,
            owner: Some(array),
        })
    }

    #[inline(always)]
    fn get_array<'a>(word: &Word<'a, Option<&'a Array>>) -> Option<&'a Array> {
        word.owner
    }

    #[inline(always)]
    fn get_ring<'a>(word: &Word<'a, Option<&'a Array>>) -> &'a [AtomicU64] {
        match (word.owner, word.state) {
            (Some(array), Some(state)) => array.get_ring_of(state),
            _ => &[],
        }
    }

    #[inline(always)]
    fn read_overflow_word<'a>(
        &'a self,
        key: KeyHash,
        pin: &'a Pin,
    ) -> Option<(Entry<'a>, Word<'a, Option<&'a Array>>)> {
        self.get_head_array(key.shard(), pin)
            .filter(|array| array.overflow_buckets != 0)?;
        let own = self
            .find(key, pin)
            .ok()
            .filter(|own| !word::is_counted(own.word))?;
        let (array, _) = own.position?;
        let state = array.find(own.get_overflow_bucket()?.fingerprint())?;
        let word = state.load(Acquire);
        let bucket = Word {
            generation: own.generation,
            state: Some(state),
            word,
            owner: Some(array),
        };
        (word::has_content(word) && !word::is_frozen(word)).then_some((own, bucket))
    }

    /// Finds the entry of `key`. If its shard is being rebuilt, this also forwards one chunk.
    #[inline]
    fn find<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Result<Entry<'a>, CounterError> {
        let Some(mut array) = self.get_head_array(key.shard(), pin) else {
            return Ok(Entry {
                key,
                generation: self.get_generation(pin),
                word: UNSET,
                slot: None,
                position: None,
            });
        };
        self.help_rebuild(key.shard(), array, pin)?;
        let fingerprint = to_stored(key.fingerprint());
        loop {
            if let Some(next) = array.next() {
                self.forward_key(array, fingerprint, pin)?;
                array = next;
                continue;
            }
            // The generation is read after the array, so it is the array's or a newer one.
            let generation = self.get_generation(pin);
            let probe = if ptr::eq(generation, &*array.generation) {
                array.probe(fingerprint)
            } else {
                Probe::Closed
            };
            let (index, word) = match probe {
                Probe::Found(index, state) => (index, state.load(Acquire)),
                Probe::Vacant(index) => (index, UNSET),
                Probe::Closed => {
                    self.get_or_create_next(array, pin)?;
                    continue;
                }
            };
            if !word::is_frozen(word) {
                return Ok(Entry {
                    key,
                    generation,
                    word,
                    slot: Some(array.get_slot(index)),
                    position: Some((array, index)),
                });
            }
        }
    }

    /// Stores `state` and makes the key held, unless the key is an overflow bucket. In a shard that
    /// has overflow buckets, a key that is not held must [begin its insert](Table::begin_insert)
    /// first.
    fn write(
        &self,
        entry: &Entry<'_>,
        state: &State,
        capacity_factor: usize,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let Some(slot) = entry.slot else {
            return Err(self.open_shard_for(entry.key, pin));
        };
        let old_word = slot.close_head_for(entry.word, state.value)?;
        // Nothing can be published in the ring of a vacant slot, which may yet go to another key,
        // or of an inserting key, since threads may copy its overflow bucket at different times.
        let ring = if word::has_content(entry.word) {
            slot.ring
        } else {
            &[]
        };
        let new_word = Slot { ring, ..slot }.encode(state)?;
        let entry = &Entry {
            word: old_word,
            ..*entry
        };
        if new_word <= old_word || !word::is_held(old_word) || new_word >= word::RECORD_START {
            self.sweep.mark_dirty();
        }
        if is_overflow_bucket(entry.key) {
            self.commit(entry, new_word & !HELD, pin)
        } else if word::is_counted(old_word) {
            self.commit(entry, new_word, pin)
        } else {
            self.commit_counted(entry, new_word, capacity_factor, state.now, pin)
        }
    }

    #[inline(always)]
    fn get_generation<'a>(&'a self, _: &'a Pin) -> &'a Generation {
        // SAFETY: a generation that is replaced is retired, so it outlives the pin. The acquire
        // pairs with the release in `swap_generation`.
        unsafe { &*self.generation.load(Acquire) }
    }

    fn replace_generation(&self, old: &Generation, new: Generation) -> Result<(), CounterError> {
        self.swap_generation(old, new)
    }

    fn rebuild_all(&self) -> Result<(), CounterError> {
        let version = self.get_generation(&pin()).version;
        self.rebuild_up_to(version)
    }

    fn get_heap_bytes(&self) -> usize {
        let pin = pin();
        let arrays = (0..MAX_SHARDS).flat_map(|shard| {
            std::iter::successors(self.get_head_array(shard, &pin), |array| array.next())
        });
        // A count can be below zero for a moment, between a swap and the updates of it.
        let record_bytes: usize = arrays
            .map(|array| array.record_bytes.load(Relaxed).cast_signed().max(0) as usize)
            .sum();
        self.get_generation(&pin).get_byte_count()
            + self.counts.bytes.load(Relaxed)
            + record_bytes
            + self.counts.garbage.get_byte_count()
    }

    #[inline(always)]
    fn as_table(&self) -> Option<&Self> {
        Some(self)
    }
}

/// Returns whether the key with that `fingerprint` is absent or released, in a shard that has no
/// overflow buckets. Such a key has nothing in use.
#[inline(never)]
fn is_idle_without_overflow(array: &Array, fingerprint: u64) -> bool {
    // An insert, and a first use of the overflow buckets, would first seal the vacant slot or
    // freeze the word.
    array.overflow_buckets == 0
        && match array.probe(to_stored(fingerprint)) {
            Probe::Vacant(_) => true,
            Probe::Found(_, state) => state.load(Acquire) < HELD,
            Probe::Closed => false,
        }
}

impl Table {
    /// Creates the first array of the shard of `key`. Returns the error for the pending write:
    /// `Raced` to retry it, or `NoCapacity`.
    pub(super) fn open_shard_for(&self, key: KeyHash, pin: &Pin) -> CounterError {
        self.open_shard(key.shard(), pin)
            .err()
            .unwrap_or(CounterError::Raced)
    }

    /// [`commit`](Self::commit) for a word that counts against `max_keys`, in place of one that
    /// does not.
    pub(super) fn commit_counted(
        &self,
        entry: &Entry<'_>,
        new_word: u64,
        capacity_factor: usize,
        now: u64,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let max_keys = self.get_max_keys(capacity_factor);
        if !self.try_count_key(max_keys) {
            // SAFETY: the caller has created the word, and has not shared it.
            unsafe { Record::free(new_word) };
            return Err(if self.free_capacity(max_keys, now, pin) {
                CounterError::Raced
            } else {
                self.add_overflow_buckets(entry, pin)
            });
        }
        let result = self.commit(entry, new_word, pin);
        if result.is_err() {
            self.counts.keys.fetch_sub(1, Relaxed);
        }
        result
    }

    /// Replaces the word that `entry` read with `new_word`, and takes ownership of any record of
    /// `new_word`.
    fn commit(&self, entry: &Entry<'_>, new_word: u64, pin: &Pin) -> Result<(), CounterError> {
        let (array, index) = entry.position.expect("the caller has opened the shard");
        let mut error = CounterError::Raced;
        if !entry.is_absent()
            || (array.has_capacity() && array.claim(index, to_stored(entry.key.fingerprint())))
        {
            // SAFETY: the entry's word was acquired from that slot under `pin`.
            return unsafe { self.swap_word(array, index, entry.word, new_word) }
                .then_some(())
                .ok_or(error);
        }
        if !array.has_capacity() {
            error = self.get_or_create_next(array, pin).err().unwrap_or(error);
        }
        // SAFETY: the caller has created the word, and has not shared it.
        unsafe { Record::free(new_word) };
        Err(error)
    }

    /// Replaces `old_word` in a slot with `new_word`, and returns whether it was still there. On
    /// success any record of `old_word` is retired, and on failure any record of `new_word` is
    /// freed.
    ///
    /// # Safety
    /// `old_word` was acquired from that slot, under a pin that still lasts. Any record of
    /// `new_word` is new, and not shared.
    pub(super) unsafe fn swap_word(
        &self,
        array: &Array,
        index: usize,
        old_word: u64,
        new_word: u64,
    ) -> bool {
        // SAFETY: the caller upholds this function's safety contract. Whoever replaces a word owns
        // its record, which no thread can reach from then on.
        unsafe {
            let new_bytes = get_record(new_word).map(Record::get_byte_count);
            if !word::compare_and_swap(array.get_state_word(index), old_word, new_word) {
                Record::free(new_word);
                return false;
            }
            if let Some(bytes) = new_bytes {
                array.record_bytes.fetch_add(bytes, Relaxed);
            }
            if let Some(record) = Record::from_word(old_word) {
                let bytes = (*record).get_byte_count();
                array.record_bytes.fetch_sub(bytes, Relaxed);
                self.retire(record, bytes);
            }
        }
        true
    }
}

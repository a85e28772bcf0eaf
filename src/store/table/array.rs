//! One open-addressed array of a shard.
//!
//! Probing is linear, by [cache line](super::line), so a lookup is usually one cache miss. Within a
//! line, a key tries its own slot first. The keys' rings follow the last line.

use std::ops::Range;
use std::ptr;

use super::generation::Generation;
use super::line::{self, CacheLine, SLOTS as LINE_SLOTS, WORDS as LINE_WORDS};
use super::record::Record;
use super::slot::Slot;
use super::words::{self, Words};
use crate::memory::{Block, PoolArc};
use crate::sync::{AcqRel, Acquire, AtomicPtr, AtomicU64, AtomicUsize, Relaxed, hint, select_size};

const EMPTY: u64 = 0;
/// An empty slot that a rebuild has closed. A sealed slot ends a probe, and no key lies beyond it.
pub(super) const SEALED: u64 = 1;

/// Returns what a slot holds for a key with that `fingerprint`, which is never `EMPTY` or `SEALED`.
#[inline(always)]
pub(super) fn to_stored(fingerprint: u64) -> u64 {
    fingerprint.max(SEALED + 1)
}

/// The size of a chunk, which is the unit of maintenance in one call: some microseconds, and a few
/// page faults.
const CHUNK_LINES: usize = select_size(128, 1);

/// With arrays this large, a table is 16 MB or more, and most lookups miss the cache.
const UNCACHED_LINES: usize = select_size(1024, 2);

/// Load factors, in percent of the slots. An array is created at `INITIAL_LOAD_PERCENT`, or up to
/// `TIGHT_LOAD_PERCENT` where that saves a page, and rebuilt at `MAX_LOAD_PERCENT`. So a key takes
/// from 21 to 32 bytes.
const INITIAL_LOAD_PERCENT: usize = select_size(50, 100);
const TIGHT_LOAD_PERCENT: usize = 62;
const MAX_LOAD_PERCENT: usize = select_size(75, 100);

pub(super) enum Probe<'a> {
    /// The key's slot and its state word.
    Found(usize, &'a AtomicU64),
    /// The key is not in this array, and this is the slot that it would take.
    Vacant(usize),
    /// The key is not in this array and never will be.
    Closed,
}

#[repr(C)] // What a lookup reads comes first.
pub(crate) struct Array {
    words: Words,
    pub(super) lines: usize,
    pub(super) generation: PoolArc<Generation>,
    ring_len: usize,
    /// Set once, before any slot is sealed or frozen.
    pub(super) next: AtomicPtr<Array>,
    /// Which keys of the previous array are dropped.
    pub(super) drop_bound: IdleBound,
    /// Slots that have a key. The count only decides when to rebuild, so relaxed is enough.
    pub(super) claimed_slot_count: hint::AtomicUsize,
    /// How many chunks, from the first, are known to be forwarded.
    pub(super) forwarded_chunk_count: AtomicUsize,
    /// The bytes of the records that its slots own, wrapping. The count is a statistic, and tells
    /// `drop` whether to scan for records.
    pub(super) record_bytes: hint::AtomicUsize,
    /// How many overflow buckets the shard has.
    pub(super) overflow_buckets: usize,
}

/// Identifies the keys of one generation that were idle at `time`.
#[derive(Clone, Copy, Default)]
pub(super) struct IdleBound {
    pub(super) time: u64,
    /// The highest value under the first meter that was idle then. With `u64::MAX`, every key
    /// counts as idle.
    pub(super) max_first_value: u64,
}

/// The parameters of a new array.
#[derive(Default)]
pub(super) struct Layout {
    pub(super) lines: usize,
    pub(super) drop_bound: IdleBound,
    pub(super) overflow_buckets: usize,
}

/// Returns the slot within a line that `fingerprint` probes first. It uses bits that select neither
/// the line nor, for an integer key, the shard.
#[inline(always)]
fn get_first_probe_slot(fingerprint: u64) -> usize {
    (fingerprint >> 32) as usize % LINE_SLOTS
}

/// Returns how many lines to allocate for `key_count` keys whose rings have `ring_len` words.
pub(super) fn compute_line_count(key_count: usize, ring_len: usize) -> usize {
    let count_lines_at_load = |load: usize| (key_count * 100).div_ceil(load * LINE_SLOTS).max(1);
    let words_per_line = LINE_WORDS + LINE_SLOTS * ring_len;
    let words_per_page = words::get_words_per_page();
    let word_count = count_lines_at_load(INITIAL_LOAD_PERCENT) * words_per_line;
    if word_count <= words::MAX_POOLED_WORDS {
        return count_lines_at_load(INITIAL_LOAD_PERCENT);
    }
    let rounded_down = word_count / words_per_page * words_per_page / words_per_line;
    if rounded_down >= count_lines_at_load(TIGHT_LOAD_PERCENT) {
        rounded_down
    } else {
        word_count.next_multiple_of(words_per_page) / words_per_line
    }
}

impl Array {
    pub(super) fn new(generation: PoolArc<Generation>, layout: Layout) -> Option<Block<Self>> {
        let Layout {
            lines,
            drop_bound,
            overflow_buckets,
        } = layout;
        let ring_len = generation.ring_len();
        let words = Words::zeroed(lines.checked_mul(LINE_WORDS + LINE_SLOTS * ring_len)?)?;
        words.prefault(lines * LINE_WORDS);
        Block::try_new(Self {
            words,
            lines,
            generation,
            ring_len,
            next: AtomicPtr::new(ptr::null_mut()),
            drop_bound,
            claimed_slot_count: hint::AtomicUsize::new(0),
            forwarded_chunk_count: AtomicUsize::new(0),
            record_bytes: hint::AtomicUsize::new(0),
            overflow_buckets,
        })
    }

    /// Returns the size of this array in bytes, without its records.
    pub(super) fn get_byte_count(&self) -> usize {
        size_of::<Self>() + self.words.get_byte_count()
    }

    pub(super) fn next(&self) -> Option<&Self> {
        // SAFETY: arrays are retired in order, so the next outlives any pin that reached this one.
        // The acquire pairs with the release in `link_array`.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    pub(super) fn get_chunk_count(&self) -> usize {
        self.lines.div_ceil(CHUNK_LINES)
    }

    /// Returns the slots of the chunk with `index`. The range is empty past the last chunk.
    pub(super) fn get_chunk_slots(&self, index: usize) -> Range<usize> {
        let slot = |chunk: usize| (chunk * CHUNK_LINES).min(self.lines) * LINE_SLOTS;
        slot(index)..slot(index + 1)
    }

    #[inline]
    fn get_line(&self, index: usize) -> &CacheLine {
        &self.words.as_chunks().0[index]
    }

    #[inline]
    pub(super) fn get_key_word(&self, slot: usize) -> &AtomicU64 {
        &self.get_line(slot / LINE_SLOTS)[slot % LINE_SLOTS]
    }

    #[inline]
    pub(super) fn get_state_word(&self, slot: usize) -> &AtomicU64 {
        &self.get_line(slot / LINE_SLOTS)[LINE_SLOTS + slot % LINE_SLOTS]
    }

    /// [`get_state_word`](Self::get_state_word) for a function that must not panic.
    #[inline(always)]
    pub(super) fn try_get_state_word(&self, slot: usize) -> Option<&AtomicU64> {
        self.words
            .get(slot / LINE_SLOTS * LINE_WORDS + LINE_SLOTS + slot % LINE_SLOTS)
    }

    #[inline(always)]
    pub(super) fn get_ring(&self, slot: usize) -> &[AtomicU64] {
        let start = self.lines * LINE_WORDS + slot * self.ring_len;
        self.words
            .get(start..start + self.ring_len)
            .unwrap_or_default()
    }

    /// Returns the ring of the slot whose word is `state`.
    #[inline(always)]
    pub(super) fn get_ring_of(&self, state: &AtomicU64) -> &[AtomicU64] {
        let index = ptr::from_ref(state)
            .addr()
            .wrapping_sub(self.words.as_ptr().addr())
            / size_of::<AtomicU64>();
        self.get_ring(index / LINE_WORDS * LINE_SLOTS + index % LINE_SLOTS)
    }

    #[inline]
    pub(super) fn get_slot(&self, slot: usize) -> Slot<'_> {
        Slot {
            generation: &self.generation,
            state: self.get_state_word(slot),
            ring: self.get_ring(slot),
        }
    }

    /// Returns the line at which the probe for `fingerprint` starts. The index rises with the
    /// fingerprint, so that a rebuild writes the next array from start to end.
    #[inline(always)]
    fn get_home_line(&self, fingerprint: u64) -> usize {
        (((fingerprint >> 32) * self.lines as u64) >> 32) as usize
    }

    /// Searches for `fingerprint`, and never panics. Loads of keys acquire, so that a thread that
    /// sees a sealed slot also sees the next array.
    #[inline(always)]
    pub(super) fn probe(&self, fingerprint: u64) -> Probe<'_> {
        let home_line = self.get_home_line(fingerprint);
        for index in (home_line..self.lines).chain(0..home_line) {
            let Some(line) = self.words.as_chunks::<LINE_WORDS>().0.get(index) else {
                break;
            };
            for slot_in_line in
                (0..LINE_SLOTS).map(|step| (get_first_probe_slot(fingerprint) ^ step) % LINE_SLOTS)
            {
                let slot = index * LINE_SLOTS + slot_in_line;
                let key = &line[slot_in_line];
                let state = &line[LINE_SLOTS + slot_in_line];
                match key.load(Acquire) {
                    EMPTY => return Probe::Vacant(slot),
                    SEALED => return Probe::Closed,
                    key if key == fingerprint => return Probe::Found(slot, state),
                    _ => {}
                }
            }
        }
        Probe::Closed
    }

    /// Returns the state word for `fingerprint` faster than [`probe`](Self::probe), but in rare
    /// cases misses a key that is present. Relaxed is enough, because a slot's key never changes
    /// and the caller acquires the state word.
    #[inline(always)]
    pub(super) fn find(&self, fingerprint: u64) -> Option<&AtomicU64> {
        if fingerprint <= SEALED {
            return None;
        }
        let mut index = self.get_home_line(fingerprint);
        loop {
            // SAFETY: the index is below `lines`, and `new` allocated that many.
            let line: &CacheLine = unsafe { self.words.as_chunks().0.get_unchecked(index) };
            // A branch here is mispredicted for a third of the keys. But while the line is being
            // fetched, the branch lets the processor speculate ahead to the next call's miss, and
            // to this key's ring.
            if self.lines >= UNCACHED_LINES
                && line[get_first_probe_slot(fingerprint)].load(Relaxed) == fingerprint
            {
                return Some(&line[LINE_SLOTS + get_first_probe_slot(fingerprint)]);
            }
            let slot = line::find_likely_slot(line, fingerprint);
            let key = line[slot].load(Relaxed);
            if key == fingerprint {
                return Some(&line[LINE_SLOTS + slot]);
            }
            std::hint::cold_path();
            index = if index + 1 == self.lines {
                0
            } else {
                index + 1
            };
            if key <= SEALED || index == self.get_home_line(fingerprint) {
                return None;
            }
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, fingerprint: u64) {
        line::prefetch(
            self.words
                .as_ptr()
                .wrapping_add(self.get_home_line(fingerprint) * LINE_WORDS),
        );
    }

    /// Returns whether the load factor allows another key. Racing inserts can overshoot, up to the
    /// last slot.
    pub(super) fn has_capacity(&self) -> bool {
        self.claimed_slot_count.load(Relaxed) * 100 < self.lines * LINE_SLOTS * MAX_LOAD_PERCENT
    }

    /// Claims the vacant `slot` for `fingerprint`. Returns false if another key has claimed the
    /// slot, or it was sealed.
    #[inline(always)]
    pub(super) fn claim(&self, slot: usize, fingerprint: u64) -> bool {
        let Some(key) = self
            .words
            .get(slot / LINE_SLOTS * LINE_WORDS + slot % LINE_SLOTS)
        else {
            return false;
        };
        match key.compare_exchange(EMPTY, fingerprint, AcqRel, Acquire) {
            Ok(_) => {
                self.claimed_slot_count.fetch_add(1, Relaxed);
                true
            }
            Err(key) => key == fingerprint,
        }
    }

    /// Seals the slot unless it has a key, and returns that key.
    pub(super) fn seal(&self, slot: usize) -> Option<u64> {
        let word = self.get_key_word(slot);
        let mut key = word.load(Acquire);
        if key == EMPTY {
            // The release publishes the next array, which this thread has seen.
            key = word
                .compare_exchange(EMPTY, SEALED, AcqRel, Acquire)
                .err()?;
        }
        (key != SEALED).then_some(key)
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        if self.record_bytes.load(Relaxed) == 0 {
            return;
        }
        for slot in 0..self.lines * LINE_SLOTS {
            // SAFETY: no thread can reach the array any more, and each of its words owns its
            // record.
            unsafe { Record::free(self.get_state_word(slot).load(Relaxed)) };
        }
    }
}

//! One key's word, with no table around it.
//!
//! A *cell* is a state word and its generation. The first is in the limiter itself, and serves
//! until the generation is replaced. Each later one is a block that is linked to the one before,
//! whose value is then frozen and delivered as in a [rebuild](super::rebuild). The first cell's
//! link skips the cells that have been delivered, so that they can be freed.
//!
//! **Invariant.** A cell's word is set once the one before it is frozen, and before the first
//! cell's link skips to it. So only the last word that is set is not frozen, and a late delivery
//! changes nothing.
//!
//! **Progress.** Lock-free. Any thread may take each step.

use std::ptr;

use super::generation::Generation;
use super::map::{Entry, Word, WordMap};
use super::record::Record;
use super::slot::{Slot, get_record};
use super::word::{self, FROZEN, UNSET};
use super::words::Words;
use crate::Rule;
use crate::algorithm::State;
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::{self, Block, Pin, PoolArc, pin};
use crate::store::CounterError;
use crate::sync::{AcqRel, Acquire, AtomicPtr, AtomicU64, Relaxed};

pub(crate) struct Single {
    first: Cell,
    clock: Clock,
}

struct Cell {
    word: AtomicU64,
    generation: PoolArc<Generation>,
    next: AtomicPtr<Cell>,
    ring: Option<Block<Words>>,
}

impl Cell {
    fn new(generation: PoolArc<Generation>, word: u64) -> Option<Self> {
        let ring = match generation.ring_len() {
            0 => None,
            len => Some(Block::try_new(Words::zeroed(len)?)?),
        };
        Some(Self {
            word: AtomicU64::new(word),
            generation,
            next: AtomicPtr::new(ptr::null_mut()),
            ring,
        })
    }

    #[inline(always)]
    fn next<'a>(&'a self, _: &'a Pin) -> Option<&'a Self> {
        // SAFETY: cells are retired in order once the first's link has passed them, so each
        // outlives any pin that reached it. The acquire pairs with the releases in
        // `replace_generation` and `unlink_cell`.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    #[inline(always)]
    fn get_slot(&self) -> Slot<'_> {
        let ring: &[AtomicU64] = match &self.ring {
            Some(words) => words,
            None => &[],
        };
        Slot {
            generation: &self.generation,
            state: &self.word,
            ring,
        }
    }

    #[inline(always)]
    fn read_word(&self) -> Option<Word<'_, CellRef<'_>>> {
        let word = self.word.load(Acquire);
        word::is_held(word).then_some(Word {
            generation: &self.generation,
            state: Some(&self.word),
            word,
            owner: CellRef(self),
        })
    }

    /// Returns the bytes outside the cell itself, without its record.
    fn get_heap_bytes(&self) -> usize {
        self.generation.get_byte_count()
            + self.ring.as_ref().map_or(0, |words| words.get_byte_count())
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        // SAFETY: no thread can reach the cell any more, and its word owns its record.
        unsafe { Record::free(self.word.load(Relaxed)) };
    }
}

impl Single {
    /// Returns a word for `rule` that has its full balance.
    pub(crate) fn new(rule: Rule, clock: &Clock) -> Self {
        memory::register_current_thread();
        let now = clock.exact_now();
        let generation = match clock.get_manual_time() {
            Some(_) => PoolArc::new(Generation::new(rule, now)),
            None => super::recent::get_or_create_generation(rule, now),
        };
        let word = generation.first_meter.get_idle_value(now);
        Self {
            first: Cell::new(generation, word).unwrap_or_else(|| memory::abort_out_of_memory()),
            clock: clock.clone(),
        }
    }

    /// Returns the last cell, which has the key's state by then.
    fn find_last_cell<'a>(&'a self, pin: &'a Pin) -> Result<&'a Cell, CounterError> {
        let mut cell = &self.first;
        while let Some(next) = cell.next(pin) {
            if next.word.load(Acquire) == UNSET {
                self.deliver_word(cell, next)?;
            }
            if !ptr::eq(cell, &self.first) {
                self.unlink_cell(cell);
            }
            cell = next;
        }
        Ok(cell)
    }

    /// Freezes the word of `from`, and sets the word of `to` from it unless that is set. The caller
    /// is pinned.
    fn deliver_word(&self, from: &Cell, to: &Cell) -> Result<(), CounterError> {
        // The acquire gets the ring and any record, and the release publishes the next cell.
        let word = from.word.fetch_or(FROZEN, AcqRel);
        // SAFETY: a cell's word has content once it is set, and the caller is pinned.
        let delivered = unsafe {
            to.get_slot()
                .migrate(from.get_slot(), word, || self.clock.now())
        }?;
        if to
            .word
            .compare_exchange(UNSET, delivered, AcqRel, Acquire)
            .is_err()
        {
            // SAFETY: any record of that word was never shared.
            unsafe { Record::free(delivered) };
        }
        Ok(())
    }

    fn unlink_cell(&self, cell: &Cell) {
        let old = ptr::from_ref(cell).cast_mut();
        let next = cell.next.load(Acquire);
        if let Ok(old) = self.first.next.compare_exchange(old, next, AcqRel, Relaxed) {
            // SAFETY: `replace_generation` allocated the cell as a `Block`, and this thread alone
            // has just unlinked it.
            unsafe { memory::retire(old, size_of::<Cell>() + cell.get_heap_bytes()) };
        }
    }
}

/// A cell, as the owner of a [`Word`].
#[derive(Clone, Copy)]
pub(crate) struct CellRef<'a>(&'a Cell);

impl WordMap for Single {
    type Owner<'a> = CellRef<'a>;

    const HAS_INITIAL_WORD: bool = true;

    #[inline(always)]
    fn get_clock(&self) -> &Clock {
        &self.clock
    }

    /// The first cell owns its generation and its ring until the limiter is dropped, and its word
    /// is frozen before a later one is set.
    #[inline(always)]
    fn read_initial_word(&self) -> Option<Word<'_, CellRef<'_>>> {
        self.first.read_word()
    }

    #[inline(always)]
    fn read_word<'a>(&'a self, _: KeyHash, pin: &'a Pin) -> Option<Word<'a, CellRef<'a>>> {
        self.first.next(pin).unwrap_or(&self.first).read_word()
    }

    #[inline(always)]
    fn get_ring<'a>(word: &Word<'a, CellRef<'a>>) -> &'a [AtomicU64] {
        word.owner.0.get_slot().ring
    }

    fn find<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Result<Entry<'a>, CounterError> {
        loop {
            let cell = self.find_last_cell(pin)?;
            if let Some(Word { word, .. }) = cell.read_word() {
                return Ok(Entry::in_cell(key, cell.get_slot(), word));
            }
        }
    }

    fn write(
        &self,
        entry: &Entry<'_>,
        state: &State,
        _: usize,
        _: &Pin,
    ) -> Result<(), CounterError> {
        let slot = entry.slot.expect("a cell's entry has a slot");
        let old_word = slot.close_head_for(entry.word, state.value)?;
        let new_word = slot.encode(state)?;
        // SAFETY: the old word was acquired under the caller's pin, and whoever replaces it owns
        // its record. The new word's record is not shared unless the swap succeeds.
        unsafe {
            if !word::compare_and_swap(slot.state, old_word, new_word) {
                Record::free(new_word);
                return Err(CounterError::Raced);
            }
            if let Some((record, bytes)) =
                Record::from_word(old_word).zip(get_record(old_word).map(Record::get_byte_count))
            {
                memory::retire(record, bytes);
            }
        }
        Ok(())
    }

    fn get_generation<'a>(&'a self, pin: &'a Pin) -> &'a Generation {
        let mut cell = &self.first;
        while let Some(next) = cell.next(pin) {
            cell = next;
        }
        &cell.generation
    }

    fn replace_generation(&self, old: &Generation, new: Generation) -> Result<(), CounterError> {
        let pin = pin();
        let last = self.find_last_cell(&pin)?;
        if !ptr::eq(old, &*last.generation) {
            return Err(CounterError::Raced);
        }
        let cell = PoolArc::try_new(new).and_then(|generation| Cell::new(generation, UNSET));
        let cell = cell
            .and_then(Block::try_new)
            .ok_or(CounterError::NoCapacity)?
            .into_raw();
        // The release publishes the cell.
        if last
            .next
            .compare_exchange(ptr::null_mut(), cell, AcqRel, Acquire)
            .is_err()
        {
            // SAFETY: the cell was never shared.
            drop(unsafe { Block::from_raw(cell) });
            return Err(CounterError::Raced);
        }
        Ok(())
    }

    fn rebuild_all(&self) -> Result<(), CounterError> {
        self.find_last_cell(&pin()).map(drop)
    }

    fn get_heap_bytes(&self) -> usize {
        let pin = pin();
        let later_bytes = self
            .first
            .next(&pin)
            .map(|cell| size_of::<Cell>() + cell.get_heap_bytes());
        self.first.get_heap_bytes() + later_bytes.unwrap_or(0)
    }
}

impl Drop for Single {
    fn drop(&mut self) {
        let mut next = self.first.next.load(Relaxed);
        while !next.is_null() {
            // SAFETY: nothing else uses the cells, and one that is linked was not retired.
            next = unsafe { Block::from_raw(next) }.next.load(Relaxed);
        }
    }
}

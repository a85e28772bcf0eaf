//! Replaces `src/store/host/memory.rs`. Loom has no 128-bit atomics, so a cell holds the index of
//! its pair in a list of all pairs so far.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;

use crate::sync::{AcqRel, Acquire, AtomicU64, Relaxed, hint};

pub(super) type Pair = (u64, u64);

// Loom runs all of a model's threads on one real thread.
std::thread_local!(static PAIRS: RefCell<Vec<Pair>> = RefCell::new(vec![(0, 0)]));

/// Returns the index of `pair` in `PAIRS`, and appends the pair if it is new.
fn intern_pair(pair: Pair) -> u64 {
    PAIRS.with_borrow_mut(|pairs| {
        if let Some(index) = pairs.iter().position(|&other| other == pair) {
            return index as u64;
        }
        pairs.push(pair);
        pairs.len() as u64 - 1
    })
}

/// The index of the cell's pair, and a counter that loom does not explore.
pub(crate) struct Cell(AtomicU64, hint::AtomicU64);

impl Cell {
    pub(super) fn load_tag(&self) -> u64 {
        self.load().0
    }

    pub(super) fn load(&self) -> Pair {
        let index = self.0.load(Acquire);
        PAIRS.with_borrow(|pairs| pairs[index as usize])
    }

    pub(super) fn compare_and_swap(&self, old: Pair, new: Pair) -> bool {
        self.0
            .compare_exchange(intern_pair(old), intern_pair(new), AcqRel, Acquire)
            .is_ok()
    }

    pub(super) fn fetch_increment(&self) -> u64 {
        self.1.fetch_add(1, Relaxed)
    }

    pub(super) fn get_increment_count(&self) -> u64 {
        self.1.load(Relaxed)
    }
}

/// Clones are mappings of one file.
#[derive(Clone)]
pub(crate) struct Memory(Arc<[Cell]>);

impl Memory {
    pub(crate) fn zeroed(cells: usize) -> Self {
        PAIRS.with_borrow_mut(|pairs| pairs.truncate(1));
        Self::map_anonymous(cells)
    }

    /// Returns a further file for the current model.
    pub(super) fn map_anonymous(cells: usize) -> Self {
        Self(
            (0..cells)
                .map(|_| Cell(AtomicU64::new(0), hint::AtomicU64::new(0)))
                .collect(),
        )
    }

    pub(super) fn flush(&self, _: usize) {}
}

impl Deref for Memory {
    type Target = [Cell];

    fn deref(&self) -> &[Cell] {
        &self.0
    }
}

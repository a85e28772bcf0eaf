//! Replaces `src/store/table/words.rs`. Each use of the words is a read of a loom cell, and freeing
//! them is a write, so loom reports an array that is freed while some thread could still be using
//! it.

use std::ops::Deref;

use loom::cell::UnsafeCell;

use crate::sync::AtomicU64;

pub(crate) struct Words {
    words: Box<[AtomicU64]>,
    in_use: UnsafeCell<()>,
}

// SAFETY: the cell holds no data.
unsafe impl Sync for Words {}

pub(super) const MAX_POOLED_WORDS: usize = 1 << 20;

pub(super) fn get_words_per_page() -> usize {
    usize::MAX
}

impl Words {
    pub(super) fn prefault(&self, _: usize) {}

    pub(crate) fn zeroed(len: usize) -> Option<Self> {
        Some(Self {
            words: (0..len).map(|_| AtomicU64::new(0)).collect(),
            in_use: UnsafeCell::new(()),
        })
    }

    pub(crate) fn get_byte_count(&self) -> usize {
        size_of_val(&*self.words)
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        self.in_use.with(|_| &*self.words)
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.in_use.with_mut(|_| ());
        }
    }
}

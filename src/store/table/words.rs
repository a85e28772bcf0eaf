//! Zeroed, line-aligned atomic words.
//!
//! An allocation of half a page or more is a run of pages. The OS touches no page until it is used,
//! and reclaims the memory when the run is dropped. A smaller allocation is a block of the pool.

use std::ops::Deref;
use std::ptr::NonNull;

use crate::memory::{self, Os, POOL, Pages};
use crate::sync::AtomicU64;

/// The maximum length of an allocation from the pool. A longer one is a run of pages.
pub(super) const MAX_POOLED_WORDS: usize = memory::MAX_BLOCK_BYTES / size_of::<AtomicU64>();

pub(crate) struct Words(NonNull<[AtomicU64]>);

// SAFETY: `Words` owns its allocation, like a `Box<[AtomicU64]>`.
unsafe impl Send for Words {}
// SAFETY: the words are atomics.
unsafe impl Sync for Words {}

pub(super) fn get_words_per_page() -> usize {
    Os::get_page_size() / size_of::<AtomicU64>()
}

impl Words {
    /// Allocates `len` zeroed words. Returns `None` if there is no memory, or `len` is 0.
    pub(crate) fn zeroed(len: usize) -> Option<Self> {
        let bytes = len
            .checked_mul(size_of::<AtomicU64>())
            .filter(|&bytes| bytes > 0)?;
        let start = if len > MAX_POOLED_WORDS {
            POOL.runs.allocate(bytes)
        } else {
            memory::allocate(bytes)
        }?;
        if len <= MAX_POOLED_WORDS {
            // SAFETY: the block is new, and has that many bytes.
            unsafe { start.write_bytes(0, bytes) };
        }
        Some(Self(NonNull::slice_from_raw_parts(start.cast(), len)))
    }

    /// Makes the first `len` words resident, or a megabyte of them. Otherwise each page would fault
    /// twice, because it is read before it is written.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(super) fn prefault(&self, len: usize) {
        #[cfg(target_os = "linux")]
        if self.len() > MAX_POOLED_WORDS {
            let bytes = size_of_val(&self[..len]).min(1 << 20);
            // SAFETY: the range is in our own run, and its contents stay. On an older kernel the
            // call fails harmlessly.
            unsafe { libc::madvise(self.0.as_ptr().cast(), bytes, libc::MADV_POPULATE_WRITE) };
        }
    }

    /// Returns the size of the words in bytes, including the rest of their last page.
    pub(crate) fn get_byte_count(&self) -> usize {
        let unit = if self.len() > MAX_POOLED_WORDS {
            get_words_per_page()
        } else {
            1
        };
        self.len().next_multiple_of(unit) * size_of::<AtomicU64>()
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the words live until `self` is dropped, and zeroed memory is a valid `AtomicU64`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        let bytes = size_of_val(&**self);
        // SAFETY: the same length chose the same source in `zeroed`.
        unsafe {
            if self.len() > MAX_POOLED_WORDS {
                POOL.runs.free(self.0.cast(), bytes);
            } else {
                memory::free(self.0.cast(), bytes);
            }
        }
    }
}

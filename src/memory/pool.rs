//! Small blocks of memory, without the allocator, whose locks a stopped thread may hold.
//!
//! Blocks are bump-allocated from one page, and a page is returned to the OS when all of it has
//! been freed. So a block that outlives its neighbours retains one page, and no more.
//!
//! **States.** Each page is a [run](super::runs) of one page. A page is *open* while the cursor is
//! in it, then *closed*, then freed.
//!
//! **Invariant.** A page counts its bytes that are not freed, including those not yet allocated.
//! The thread that moves the cursor off the page frees those, so the count reaches zero once, after
//! the last use.
//!
//! **Progress.** Lock-free. The cursor's value fully determines the remaining space, so it has no
//! ABA problem.

use std::ptr::NonNull;

use super::runs::{Pages, Runs};
use crate::sync::{AcqRel, AtomicPtr, AtomicUsize, Relaxed};

/// The size of a cache line. Every block's size is rounded up to a multiple of it.
pub(crate) const CACHE_LINE_BYTES: usize = 64;
/// The maximum size of a block. Two such blocks fit in the smallest page.
pub(crate) const MAX_BLOCK_BYTES: usize = 31 * CACHE_LINE_BYTES;

/// The first cache line of a page.
struct Header {
    unfreed_bytes: AtomicUsize,
}

pub(crate) struct Pool<P> {
    /// The next byte to allocate, or null at first.
    pub(crate) cursor: AtomicPtr<u8>,
    pub(crate) runs: Runs<P>,
}

impl<P: Pages> Pool<P> {
    /// Allocates `bytes` uninitialised bytes, from 1 to [`MAX_BLOCK_BYTES`]. Returns `None` if
    /// there is no memory.
    pub(crate) fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        debug_assert!(
            (1..=MAX_BLOCK_BYTES).contains(&bytes),
            "bytes is {bytes}, expected 1 to {MAX_BLOCK_BYTES}"
        );
        let bytes = bytes.next_multiple_of(CACHE_LINE_BYTES);
        loop {
            let cursor = self.cursor.load(Relaxed);
            let remaining_bytes = cursor.addr().wrapping_neg() % P::get_page_size();
            let block = if bytes <= remaining_bytes {
                cursor
            } else {
                self.open_page()?.as_ptr().wrapping_add(CACHE_LINE_BYTES)
            };
            // The release publishes a new page's header, and the acquire gets that of the page
            // under the cursor.
            let is_allocated = self
                .cursor
                .compare_exchange(cursor, block.wrapping_add(bytes), AcqRel, Relaxed)
                .is_ok();
            let unused = if bytes <= remaining_bytes {
                None
            } else if is_allocated {
                // This thread has closed the old page.
                (remaining_bytes > 0).then_some((cursor, remaining_bytes))
            } else {
                // Another thread has moved the cursor first, so the new page is not needed.
                Some((block, P::get_page_size() - CACHE_LINE_BYTES))
            };
            if let Some((start, bytes)) = unused {
                // SAFETY: that is the rest of a page that this thread has closed, or all of one
                // that it opened.
                unsafe { self.free(NonNull::new_unchecked(start), bytes) };
            }
            if is_allocated {
                return NonNull::new(block);
            }
        }
    }

    /// # Safety
    /// `block` must have come from `allocate` with the size `bytes`, and must not be used again.
    pub(crate) unsafe fn free(&self, block: NonNull<u8>, bytes: usize) {
        let bytes = bytes.next_multiple_of(CACHE_LINE_BYTES);
        // SAFETY: the block keeps its page's header alive until the subtraction, and only the last
        // thread to subtract frees the page. Its acquire follows every other block's use.
        unsafe {
            let page = block.sub(block.addr().get() % P::get_page_size());
            let header = page.cast::<Header>().as_ptr();
            if (*header).unfreed_bytes.fetch_sub(bytes, AcqRel) == bytes {
                // Valgrind does not know that the OS zeroes the page, and would report blocks'
                // padding as uninitialised words of the next run.
                page.write_bytes(0, P::get_page_size());
                self.runs.free(page, P::get_page_size());
            }
        }
    }

    /// Allocates a page, and writes its header.
    fn open_page(&self) -> Option<NonNull<u8>> {
        let page = self.runs.allocate(P::get_page_size())?;
        // SAFETY: the page is new, and not shared.
        unsafe {
            page.cast().write(Header {
                unfreed_bytes: AtomicUsize::new(P::get_page_size() - CACHE_LINE_BYTES),
            })
        };
        Some(page)
    }
}

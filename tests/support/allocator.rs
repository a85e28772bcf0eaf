//! An allocator that counts each thread's allocations and deallocations, any of which could block
//! on a lock.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

pub struct CountingAllocator;

thread_local! {
    static CALL_COUNT: Cell<u64> = const { Cell::new(0) };
    /// The bytes that this thread has allocated, minus those that it has freed.
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: every call is forwarded to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALL_COUNT.set(CALL_COUNT.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALL_COUNT.set(CALL_COUNT.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller upholds the contract of `GlobalAlloc::dealloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn get_live_bytes() -> isize {
    LIVE_BYTES.get()
}

/// Returns the number of allocations and deallocations that `work` makes on this thread.
pub fn count_allocations(work: impl FnOnce()) -> u64 {
    let before = CALL_COUNT.get();
    work();
    CALL_COUNT.get() - before
}

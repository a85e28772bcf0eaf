//! The cost of a guard's hosts, when there are many.

#![cfg(feature = "rules")]
#![allow(unsafe_code, reason = "the test defines a global allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use limitry::{Guard, ManualClock, OutgoingCall};

struct CountingAllocator;

static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call is forwarded to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller meets the contract of `GlobalAlloc`, which `System` shares.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller meets the contract of `GlobalAlloc`, which `System` shares.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Copying or sorting the hosts allocates, so the allocated bytes measure that work on a machine
/// under any load.
#[test]
fn adding_a_host_costs_the_same_however_many_there_are() {
    const HOST_COUNT: usize = 10_000;
    for keeps_calls in [true, false] {
        let guard = Guard::with_clock(Default::default(), &ManualClock::new()).unwrap();
        let mut calls = Vec::new();
        let bytes_before = ALLOCATED_BYTES.load(Relaxed);
        for index in 0..HOST_COUNT {
            let mut call = OutgoingCall::new(&guard, &format!("host{index}"), Duration::ZERO);
            assert!(call.finish().is_allowed());
            calls.extend(keeps_calls.then_some(call));
        }
        let bytes_per_host = (ALLOCATED_BYTES.load(Relaxed) - bytes_before) / HOST_COUNT;
        assert!(
            bytes_per_host < 16_000,
            "{bytes_per_host} bytes with keeps_calls {keeps_calls}"
        );
        assert_eq!(guard.snapshot().in_flight() as usize, calls.len());
    }
}

//! Pins the calling thread, so that the objects that it reads are not freed.

use std::marker::PhantomData;

use super::domain::{ThreadRecord, is_pinned};
use super::process;
use crate::sync::{Acquire, Relaxed, Release};

/// A guard that keeps every object that this thread reaches from being freed. Pins nest, and may be
/// dropped in any order.
pub(crate) struct Pin {
    record: &'static ThreadRecord,
    not_send: PhantomData<*const ()>,
}

/// Pins the calling thread like [`pin`], or returns `None` unless the thread has a record, needs no
/// fence and is not pinned already.
#[inline(always)]
pub(crate) fn try_pin() -> Option<Pin> {
    let record = process::get_fenceless_record()?;
    let pinned = &record.pinned;
    if is_pinned(pinned.load(Relaxed)) {
        return None;
    }
    pinned.store(process::get_domain().epoch.load(Acquire), Release);
    process::fence_compiler_only();
    Some(Pin {
        record,
        not_send: PhantomData,
    })
}

/// Returns the calling thread's [number](Pin::thread) without pinning, or `None` unless the thread
/// has a record and needs no fence.
#[inline(always)]
pub(crate) fn get_thread_number() -> Option<usize> {
    Some(process::get_fenceless_record()?.number)
}

/// Pins the calling thread until the result is dropped.
#[inline(always)]
pub(crate) fn pin() -> Pin {
    let record = process::get_record();
    let pinned = &record.pinned;
    // Relaxed: only this thread writes its record.
    let old_pin_state = pinned.load(Relaxed);
    let epoch = process::get_domain().epoch.load(Acquire);
    pinned.store(
        if is_pinned(old_pin_state) {
            old_pin_state + 1
        } else {
            epoch
        },
        Release,
    );
    process::run_reader_fence();
    Pin {
        record,
        not_send: PhantomData,
    }
}

impl Pin {
    /// Returns a small number that no other running thread has.
    #[inline(always)]
    pub(crate) fn get_thread_number(&self) -> usize {
        self.record.number
    }
}

impl Drop for Pin {
    #[inline(always)]
    fn drop(&mut self) {
        // Relaxed: only this thread writes its record.
        let pinned = self.record.pinned.load(Relaxed);
        self.record.pinned.store(pinned - 1, Release);
    }
}

#[cfg(all(test, not(limitry_loom)))]
mod tests {
    use super::*;
    use crate::memory::domain::PIN_COUNT_BITS;

    fn get_pinned_epoch(record: &ThreadRecord) -> Option<u64> {
        let pinned = record.pinned.load(Relaxed);
        is_pinned(pinned).then_some(pinned >> PIN_COUNT_BITS)
    }

    #[test]
    fn pins_may_be_dropped_in_any_order() {
        crate::memory::register_current_thread();
        for order in [
            [0, 1, 2],
            [0, 2, 1],
            [1, 0, 2],
            [1, 2, 0],
            [2, 0, 1],
            [2, 1, 0],
        ] {
            let first_pin = pin();
            let record = first_pin.record;
            let first_epoch = get_pinned_epoch(record).expect("the thread is pinned");
            process::get_domain().advance_epoch();
            let mut pins = [Some(first_pin), Some(pin()), Some(pin())];
            for index in order {
                assert_eq!(
                    get_pinned_epoch(record),
                    Some(first_epoch),
                    "order {order:?}"
                );
                assert!(
                    process::get_domain().get_min_pinned_epoch() <= first_epoch,
                    "order {order:?}"
                );
                pins[index] = None;
            }
            assert_eq!(get_pinned_epoch(record), None, "order {order:?}");
        }
    }
}

//! A value that is read without a lock and replaced occasionally.

use std::marker::PhantomData;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Backlog, Block, Garbage, Pin, pin, register_current_thread};
use crate::sync::{AcqRel, Acquire, AtomicPtr, Relaxed, lock};

/// How long to wait for the readers of replaced values: several scheduler time slices.
const READER_TIMEOUT: Duration = Duration::from_millis(100);

pub(crate) struct Live<T> {
    value: AtomicPtr<T>,
    /// The replaced values. The lock serialises writers, and each writer frees the values that have
    /// no readers.
    garbage: Mutex<Garbage>,
    ownership: PhantomData<T>,
}

impl<T: Send + Sync + 'static> Live<T> {
    pub(crate) fn new(value: T) -> Self {
        register_current_thread();
        let value = AtomicPtr::new(Block::new(value).into_raw());
        Self {
            value,
            garbage: Mutex::new(Garbage::new()),
            ownership: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn get<'a>(&'a self, _: &'a Pin) -> &'a T {
        // SAFETY: a replaced value is retired, so it outlives the pin. The acquire pairs with the
        // swap.
        unsafe { &*self.value.load(Acquire) }
    }

    /// Replaces the value with the result of `update` on the current value.
    pub(crate) fn replace(&self, update: impl FnOnce(&T) -> T) {
        let garbage = lock(&self.garbage);
        let next = Block::new(update(self.get(&pin()))).into_raw();
        // SAFETY: the old value is a block, and this swap has unlinked it.
        unsafe { garbage.retire(self.value.swap(next, AcqRel), size_of::<T>()) };
        garbage.collect();
    }

    /// Waits until the replaced values have no readers, and frees them. Returns after
    /// `READER_TIMEOUT` if a reader has stalled.
    pub(crate) fn wait_for_readers(&self) {
        let start = Instant::now();
        while lock(&self.garbage).collect() != Backlog::None && start.elapsed() < READER_TIMEOUT {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl<T> Drop for Live<T> {
    fn drop(&mut self) {
        // SAFETY: the value is a `Block`, and readers borrow `self`, so none is left.
        drop(unsafe { Block::from_raw(self.value.load(Relaxed)) });
    }
}

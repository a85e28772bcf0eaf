//! A value that any thread may replace, with no lock. If two threads replace it concurrently,
//! either value may remain.

use std::marker::PhantomData;
use std::ptr;

use super::{Block, Pin, retire};
use crate::sync::{AcqRel, Acquire, AtomicPtr, Relaxed};

pub(crate) struct Latest<T>(AtomicPtr<T>, PhantomData<T>);

impl<T: Send + Sync + 'static> Latest<T> {
    pub(crate) fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn get<'a>(&'a self, _: &'a Pin) -> Option<&'a T> {
        // SAFETY: a replaced value is retired, so it outlives the pin. The acquire pairs with the
        // swap.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Stores `value` and returns a reference to it, or `None` if there is no memory.
    pub(crate) fn set<'a>(&'a self, value: T, _: &'a Pin) -> Option<&'a T> {
        let new = Block::try_new(value)?.into_raw();
        let old = self.0.swap(new, AcqRel);
        // SAFETY: the old value is a block, and this swap has unlinked it. The new one outlives the
        // pin.
        unsafe {
            if !old.is_null() {
                retire(old, size_of::<T>());
            }
            new.as_ref()
        }
    }
}

impl<T> Drop for Latest<T> {
    fn drop(&mut self) {
        let value = self.0.load(Relaxed);
        if !value.is_null() {
            // SAFETY: the value is a `Block`, and readers borrow `self`, so none is left.
            drop(unsafe { Block::from_raw(value) });
        }
    }
}

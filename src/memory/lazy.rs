//! A value in the pool that is created on first use.

use std::marker::PhantomData;
use std::ptr;

use super::Block;
use crate::sync::{AcqRel, Acquire, AtomicPtr, Relaxed};

pub(crate) struct Lazy<T>(AtomicPtr<T>, PhantomData<T>);

impl<T: Send + Sync> Lazy<T> {
    pub(crate) fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: a value lives until `self` is dropped. The acquire pairs with the release that
        // set it.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Returns the value, and calls `create` if there is none. Concurrent callers may each create
    /// one, and all get the first that is stored. Returns `None` if there is no memory.
    pub(crate) fn get_or_init(&self, create: impl FnOnce() -> Option<T>) -> Option<&T> {
        self.get().or_else(|| {
            let created = Block::try_new(create()?)?.into_raw();
            match self
                .0
                .compare_exchange(ptr::null_mut(), created, AcqRel, Acquire)
            {
                // SAFETY: the value lives until `self` is dropped.
                Ok(_) => unsafe { created.as_ref() },
                // SAFETY: `created` was never shared, and `existing` lives until `self` is dropped.
                Err(existing) => unsafe {
                    drop(Block::from_raw(created));
                    existing.as_ref()
                },
            }
        })
    }
}

impl<T> Drop for Lazy<T> {
    fn drop(&mut self) {
        let value = self.0.load(Relaxed);
        if !value.is_null() {
            // SAFETY: the value is a `Block`, and readers borrow `self`, so none is left.
            drop(unsafe { Block::from_raw(value) });
        }
    }
}

//! A `Box` and an `Arc` in the [pool](super::pool), for any value that a decision may allocate or
//! drop.

use std::alloc::{Layout, handle_alloc_error};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::pool::{CACHE_LINE_BYTES, MAX_BLOCK_BYTES};
use crate::sync::hint::AtomicUsize;
use crate::sync::{AcqRel, Relaxed};
pub(crate) use backend::{allocate, free};

#[cfg(not(any(limitry_loom, limitry_sanitized)))]
mod backend {
    use std::ptr::NonNull;

    use crate::memory::POOL;

    pub(crate) fn allocate(bytes: usize) -> Option<NonNull<u8>> {
        POOL.allocate(bytes)
    }

    /// # Safety
    /// `block` must have come from [`allocate`] with the size `bytes`, and must not be used again.
    pub(crate) unsafe fn free(block: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { POOL.free(block, bytes) }
    }
}

/// A sanitizer sees only the allocator's blocks, and loom has a model of the pool by itself.
#[cfg(any(limitry_loom, limitry_sanitized))]
mod backend {
    use std::alloc::{Layout, alloc, dealloc};
    use std::ptr::NonNull;

    pub(crate) fn allocate(bytes: usize) -> Option<NonNull<u8>> {
        // SAFETY: no block is empty.
        NonNull::new(unsafe {
            alloc(Layout::from_size_align(bytes, super::CACHE_LINE_BYTES).ok()?)
        })
    }

    pub(crate) unsafe fn free(block: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller guarantees that `allocate` returned `block` for `bytes`.
        unsafe {
            dealloc(
                block.as_ptr(),
                Layout::from_size_align_unchecked(bytes, super::CACHE_LINE_BYTES),
            )
        }
    }
}

/// Aborts the process after a failed allocation, as `Box::new` would.
pub(crate) fn abort_out_of_memory() -> ! {
    handle_alloc_error(Layout::new::<[u8; CACHE_LINE_BYTES]>())
}

/// An owned value in the pool, like a `Box`.
pub(crate) struct Block<T>(NonNull<T>, PhantomData<T>);

// SAFETY: a `Block` owns its value, like a `Box`.
unsafe impl<T: Send> Send for Block<T> {}

// SAFETY: a shared `Block` gives only shared access to its value.
unsafe impl<T: Sync> Sync for Block<T> {}

impl<T> Block<T> {
    /// Moves `value` into the pool, or returns `None` if there is no memory. A decision uses this,
    /// since a flood of keys may have exhausted the memory.
    pub(crate) fn try_new(value: T) -> Option<Self> {
        const {
            assert!(
                0 < size_of::<T>()
                    && size_of::<T>() <= MAX_BLOCK_BYTES
                    && align_of::<T>() <= CACHE_LINE_BYTES
            )
        };
        let pointer = allocate(size_of::<T>())?.cast();
        // SAFETY: the allocation is new, and large and aligned enough.
        unsafe { pointer.write(value) };
        Some(Self(pointer, PhantomData))
    }

    pub(crate) fn new(value: T) -> Self {
        Self::try_new(value).unwrap_or_else(|| abort_out_of_memory())
    }

    pub(crate) fn into_raw(self) -> *mut T {
        ManuallyDrop::new(self).0.as_ptr()
    }

    /// # Safety
    /// `value` must have come from [`into_raw`](Self::into_raw), and nothing else may use it from
    /// now on.
    pub(crate) unsafe fn from_raw(value: *mut T) -> Self {
        // SAFETY: the caller upholds this function's safety contract.
        Self(unsafe { NonNull::new_unchecked(value) }, PhantomData)
    }
}

impl<T> Deref for Block<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: a `Block` owns its value.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Block<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: a `Block` owns its value.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Block<T> {
    fn drop(&mut self) {
        // SAFETY: a `Block` owns its value, and `try_new` allocated that size.
        unsafe {
            self.0.drop_in_place();
            free(self.0.cast(), size_of::<T>());
        }
    }
}

/// A reference-counted value in the pool, like an `Arc`.
pub(crate) struct PoolArc<T>(NonNull<WithCount<T>>, PhantomData<WithCount<T>>);

/// A value and its reference count. The value is first, so a pointer to this struct also points to
/// the value.
#[repr(C)]
struct WithCount<T> {
    value: T,
    reference_count: AtomicUsize,
}

// SAFETY: a `PoolArc` shares its value, like an `Arc`.
unsafe impl<T: Send + Sync> Send for PoolArc<T> {}
// SAFETY: the value is `Send` and `Sync`, and the reference count is atomic.
unsafe impl<T: Send + Sync> Sync for PoolArc<T> {}

impl<T> PoolArc<T> {
    pub(crate) fn try_new(value: T) -> Option<Self> {
        let block = ManuallyDrop::new(Block::try_new(WithCount {
            value,
            reference_count: AtomicUsize::new(1),
        })?);
        Some(Self(block.0, PhantomData))
    }

    pub(crate) fn new(value: T) -> Self {
        Self::try_new(value).unwrap_or_else(|| abort_out_of_memory())
    }

    /// Returns a raw pointer that owns one reference.
    pub(crate) fn into_raw(self) -> *mut T {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    /// `value` must have come from [`into_raw`](Self::into_raw), and the caller must own that
    /// reference.
    pub(crate) unsafe fn from_raw(value: *mut T) -> Self {
        // SAFETY: the caller upholds this function's safety contract.
        Self(unsafe { NonNull::new_unchecked(value.cast()) }, PhantomData)
    }

    /// # Safety
    /// `value` must have come from [`into_raw`](Self::into_raw), and some reference must stay alive
    /// until this returns.
    pub(crate) unsafe fn share(value: *mut T) -> Self {
        // SAFETY: the caller upholds this function's safety contract. Relaxed is enough, since the
        // other reference keeps the value alive.
        unsafe {
            (*value.cast::<WithCount<T>>())
                .reference_count
                .fetch_add(1, Relaxed);
            Self::from_raw(value)
        }
    }
}

impl<T> Clone for PoolArc<T> {
    fn clone(&self) -> Self {
        // SAFETY: `self` holds a reference.
        unsafe { Self::share(self.0.as_ptr().cast()) }
    }
}

impl<T> Deref for PoolArc<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this reference keeps the value alive.
        unsafe { &self.0.as_ref().value }
    }
}

impl<T> Drop for PoolArc<T> {
    fn drop(&mut self) {
        let shared = self.0.as_ptr();
        // SAFETY: only the last reference frees the value, and its acquire follows the releases of
        // the others.
        unsafe {
            if (*shared).reference_count.fetch_sub(1, AcqRel) == 1 {
                drop(Block::from_raw(shared));
            }
        }
    }
}

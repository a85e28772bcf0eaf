//! A limit on how many calls run at once.
//!
//! The size and the permits in use share one word, so a permit is never acquired under a size that
//! has been replaced. Each call takes effect at its one update of that word, and is lock-free.

use std::fmt;

use crossbeam_utils::CachePadded;

use crate::sync::{AcqRel, Acquire, AtomicU64, Relaxed, SeqCst};

/// A semaphore that rejects callers instead of blocking them, and can be resized while in use.
///
/// ```
/// let database = limitry::Bulkhead::new(1);
/// let permit = database.enter();
/// assert!(permit.is_some() && database.enter().is_none());
/// drop(permit);
/// assert!(database.enter().is_some());
/// ```
// Freeing a permit has release ordering and taking one has acquire ordering, so a holder sees the
// previous holder's writes.
pub struct Bulkhead(CachePadded<AtomicU64>);

/// A permit of a [`Bulkhead`]. Dropping it releases the permit.
#[must_use = "the permit is released when this is dropped"]
#[derive(Debug)]
pub struct BulkheadPermit<'a>(&'a Bulkhead);

/// Returns the size and the number of permits in use that `word` holds.
#[inline(always)]
fn unpack_word(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

impl Bulkhead {
    /// Creates a bulkhead with `size` permits.
    pub fn new(size: u32) -> Self {
        Self(CachePadded::new(AtomicU64::new(u64::from(size) << 32)))
    }

    /// Acquires a permit, or returns `None` if all are in use.
    #[inline]
    pub fn enter(&self) -> Option<BulkheadPermit<'_>> {
        self.try_acquire(0).then(|| BulkheadPermit(self))
    }

    /// Sets the number of permits to `size`. After a reduction, no caller enters until fewer than
    /// `size` permits are in use.
    pub fn resize(&self, size: u32) {
        let resize_word = |word| Some(u64::from(size) << 32 | u64::from(unpack_word(word).1));
        let _ = self.0.try_update(AcqRel, Acquire, resize_word);
    }

    /// Returns the total number of permits.
    pub fn size(&self) -> u32 {
        unpack_word(self.0.load(Relaxed)).0
    }

    /// Returns the number of permits in use.
    pub fn in_flight(&self) -> u32 {
        unpack_word(self.0.load(Relaxed)).1
    }

    /// Acquires a permit if fewer than the size plus `extra_permits` are in use, and returns
    /// whether it did.
    #[inline(always)]
    pub(crate) fn try_acquire(&self, extra_permits: u32) -> bool {
        self.try_acquire_with(extra_permits, || ())
    }

    /// [`try_acquire`](Self::try_acquire), but runs `prepare` first if a permit is free. A caller
    /// that then finds the bulkhead full sees the writes of `prepare`.
    #[inline(always)]
    pub(crate) fn try_acquire_with(&self, extra_permits: u32, prepare: impl Fn()) -> bool {
        let increment_used = |word| {
            let (size, used_count) = unpack_word(word);
            if used_count >= size.saturating_add(extra_permits) {
                return None;
            }
            prepare();
            Some(word + 1)
        };
        self.0.try_update(AcqRel, Acquire, increment_used).is_ok()
    }

    /// Releases a permit, and returns whether more permits were in use than the size. The update is
    /// sequentially consistent, so that the caller can check for waiters without a fence.
    #[inline(always)]
    pub(crate) fn release_permit(&self) -> bool {
        let (size, used_count) = unpack_word(self.0.fetch_sub(1, SeqCst));
        used_count > size
    }

    /// Returns whether one of `queued_count` queued permit holders may start, assuming that all
    /// other holders are running.
    pub(crate) fn has_capacity_to_start(&self, queued_count: usize) -> bool {
        let (size, used_count) = unpack_word(self.0.load(Acquire));
        (used_count as usize).saturating_sub(queued_count) < size as usize
    }
}

impl Drop for BulkheadPermit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.release_permit();
    }
}

impl fmt::Debug for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bulkhead")
            .field("size", &self.size())
            .field("in_flight", &self.in_flight())
            .finish()
    }
}

//! The global epoch, and the record in which each thread publishes the epoch that it has pinned.

use std::ptr;

use crossbeam_utils::CachePadded;

use super::block::Block;
use super::garbage::Garbage;
use super::pool::CACHE_LINE_BYTES;
use crate::sync::{AcqRel, Acquire, AtomicBool, AtomicPtr, AtomicU64, Relaxed, Release};

const UNPINNED: u64 = 0;
/// These low bits of a record count the thread's live pins. While there are any, the bits above
/// hold its epoch.
pub(super) const PIN_COUNT_BITS: u32 = 16;
const PIN_COUNT_MASK: u64 = (1 << PIN_COUNT_BITS) - 1;
/// The first value of [`Domain::epoch`].
pub(super) const FIRST_EPOCH: u64 = 1 << PIN_COUNT_BITS | 1;

#[inline(always)]
pub(super) fn is_pinned(pinned: u64) -> bool {
    pinned & PIN_COUNT_MASK != 0
}

pub(super) struct Domain {
    /// The current epoch, as the record of a thread that has one pin.
    pub(super) epoch: CachePadded<AtomicU64>,
    /// The head of a list that only grows. A thread that exits leaves its record for reuse by a
    /// later thread.
    pub(super) records: AtomicPtr<ThreadRecord>,
    pub(super) garbage: Garbage,
}

/// One thread's pin state. Processors fetch cache lines in pairs, so the record has a line of
/// padding on each side.
#[repr(C)]
pub(super) struct ThreadRecord {
    leading_padding: [u8; CACHE_LINE_BYTES],
    /// The pinned epoch and the pin count. Written only by the thread that owns the record.
    pub(super) pinned: AtomicU64,
    is_owned: AtomicBool,
    /// The record's index in order of creation, from 0.
    pub(super) number: usize,
    next: Option<&'static ThreadRecord>,
    trailing_padding: [u8; CACHE_LINE_BYTES],
}

impl ThreadRecord {
    /// Releases the record of a thread that has exited.
    pub(super) fn release(&self) {
        self.pinned.store(UNPINNED, Release);
        // Pairs with the acquire in `register`.
        self.is_owned.store(false, Release);
    }
}

impl Domain {
    pub(super) fn iter_records(&self) -> impl Iterator<Item = &'static ThreadRecord> {
        // SAFETY: records are never freed. The acquire pairs with the release in `register`.
        let first = unsafe { self.records.load(Acquire).as_ref() };
        std::iter::successors(first, |record| record.next)
    }

    /// Reuses or allocates a record for the calling thread.
    pub(super) fn register(&self) -> &'static ThreadRecord {
        let try_claim = |record: &&ThreadRecord| {
            !record.is_owned.load(Relaxed) && !record.is_owned.swap(true, Acquire)
        };
        if let Some(record) = self.iter_records().find(try_claim) {
            return record;
        }
        let record = Block::into_raw(Block::new(ThreadRecord {
            leading_padding: [0; _],
            pinned: AtomicU64::new(UNPINNED),
            is_owned: AtomicBool::new(true),
            number: 0,
            next: None,
            trailing_padding: [0; _],
        }));
        let _ = self.records.try_update(AcqRel, Acquire, |first| {
            // SAFETY: `record` is not shared until this update succeeds, and `first` is never
            // freed.
            unsafe {
                (*record).next = first.as_ref();
                (*record).number = first.as_ref().map_or(0, |first| first.number + 1);
            }
            Some(record)
        });
        // SAFETY: the record is never freed, and from here on only its atomics are written.
        unsafe { &*record }
    }

    /// Starts a new epoch and returns it. Objects that the caller has unlinked are unreachable for
    /// threads that pin that epoch or a later one. After the collector's fence,
    /// [`get_min_pinned_epoch`](Self::get_min_pinned_epoch) sees all other pinned threads.
    pub(super) fn advance_epoch(&self) -> u64 {
        // The release pairs with the acquire in `pin`.
        (self.epoch.fetch_add(1 << PIN_COUNT_BITS, AcqRel) >> PIN_COUNT_BITS) + 1
    }

    /// In the child of a `fork`, releases every record except `survivor`, since the other threads
    /// exist only in the parent.
    #[cfg_attr(limitry_loom, expect(dead_code))]
    pub(super) fn release_other_records(&self, survivor: Option<&ThreadRecord>) {
        for record in self.iter_records() {
            if !survivor.is_some_and(|survivor| ptr::eq(record, survivor)) {
                record.release();
            }
        }
    }

    /// Returns the lowest epoch that any thread has pinned, or `u64::MAX` if no thread is pinned.
    pub(super) fn get_min_pinned_epoch(&self) -> u64 {
        // The acquire pairs with the releases in `pin` and `Pin::drop`: a thread's reads are done.
        let pins = self
            .iter_records()
            .map(|record| record.pinned.load(Acquire));
        let epochs = pins
            .filter(|&pin| is_pinned(pin))
            .map(|pin| pin >> PIN_COUNT_BITS);
        epochs.min().unwrap_or(u64::MAX)
    }
}

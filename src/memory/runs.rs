//! Runs of whole pages, allocated from a few large mappings.
//!
//! A process may have only a limited number of mappings, and unmapping part of one splits it in
//! two. So a *region* is mapped permanently, and a run that is freed returns its memory to the OS
//! but keeps its addresses for the next run. Each region adds a quarter to those before it, so a
//! gigabyte takes about thirty.
//!
//! Runs of about one size share a *size class* of regions, whose *unit* is a power of four of
//! pages. A region has a bit for each unit, and a run is up to 16 neighbouring bits of one word.
//!
//! **States.** A unit is *vacant* while its bit is set, and otherwise belongs to one run.
//!
//! **Invariant.** A vacant unit reads as zero. A size class grows only when no word has enough
//! adjacent vacant units, and such a word has a run in it, so a size class's addresses are bounded
//! by the maximum number of runs that it has had at once.
//!
//! **Linearisation.** A run is allocated, and freed, by one update of its word.
//!
//! **Progress.** Lock-free. A word's value fully describes its units, so it has no ABA problem.

use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use crate::sync::{AcqRel, Acquire, AtomicPtr, AtomicU64, Relaxed, Release, hint, select_size};

/// The number of units that one bitmap word tracks.
const UNITS_PER_WORD: usize = u64::BITS as usize;
/// The maximum length of a run. It is a quarter of a word, so that little is wasted at a word's
/// end.
const MAX_RUN_UNITS: usize = 16;
/// With the smallest pages, the last size class's longest run is a terabyte.
const SIZE_CLASS_COUNT: usize = select_size(13, 1);
/// The size of a size class's first regions, unless a run needs more.
const MIN_REGION_PAGES: usize = select_size(256, 4);

/// A source of pages.
pub(crate) trait Pages {
    /// Returns the page size in bytes, which is a power of two.
    fn get_page_size() -> usize;
    /// Maps `bytes` zeroed bytes, aligned to a page. Returns `None` if there is no memory.
    fn map(bytes: usize) -> Option<NonNull<u8>>;
    /// # Safety
    /// `start` and `bytes` must describe an entire mapping from `map`, which must not be used
    /// again.
    unsafe fn unmap(start: NonNull<u8>, bytes: usize);
    /// Makes whole pages read as zero, and releases their memory to the OS until they are next
    /// used.
    ///
    /// # Safety
    /// The pages are from `map`, and nothing else uses them.
    unsafe fn discard(start: NonNull<u8>, bytes: usize);
}

/// The header of a mapping. The bitmap words follow it, and then the units.
struct Region {
    older: Option<&'static Region>,
    /// The units of this region and of all older ones.
    total_unit_count: usize,
    first_unit: NonNull<u8>,
    unit_count: usize,
    vacant: &'static [AtomicU64],
    /// The index of the word that the last allocation used. It is only a hint, so relaxed is
    /// enough.
    recent: hint::AtomicUsize,
}

struct SizeClass {
    /// A list of regions that only grows.
    newest: AtomicPtr<Region>,
    /// The region that the last allocation used, which is tried first.
    recent: AtomicPtr<Region>,
}

pub(crate) struct Runs<P> {
    size_classes: [SizeClass; SIZE_CLASS_COUNT],
    pages: PhantomData<P>,
}

/// Returns a mask of the lowest `count` bits. `count` is from 1 to 64.
fn make_low_mask(count: usize) -> u64 {
    u64::MAX >> (UNITS_PER_WORD - count)
}

/// Returns the index at which the lowest sequence of `count` set bits begins in `bits`.
fn find_first_fit(bits: u64, count: usize) -> Option<u32> {
    let mut starts = bits;
    let mut length = 1;
    while length < count {
        let shift = length.min(count - length);
        starts &= starts >> shift;
        length += shift;
    }
    (starts != 0).then(|| starts.trailing_zeros())
}

impl Region {
    /// Allocates `count` adjacent units, and returns the index of the first.
    fn allocate_units(&self, count: usize) -> Option<usize> {
        let recent = self.recent.load(Relaxed);
        (recent..self.vacant.len())
            .chain(0..recent)
            .find_map(|word_index| {
                let take =
                    |bits| Some(bits & !(make_low_mask(count) << find_first_fit(bits, count)?));
                // The acquire pairs with the release in `free`, so the units' last use is over.
                let old_bits = self.vacant[word_index]
                    .try_update(Acquire, Relaxed, take)
                    .ok()?;
                self.recent.store(word_index, Relaxed);
                Some(word_index * UNITS_PER_WORD + find_first_fit(old_bits, count)? as usize)
            })
    }
}

/// Iterates over the region `newest` and all older ones.
fn iter_regions(newest: *mut Region) -> impl Iterator<Item = &'static Region> {
    // SAFETY: a region that was linked is never unmapped, and each caller has acquired the pointer.
    std::iter::successors(unsafe { newest.as_ref() }, |region| region.older)
}

impl<P: Pages> Runs<P> {
    #[cfg(not(limitry_loom))]
    pub(crate) const fn new() -> Self {
        const fn null_pointer() -> AtomicPtr<Region> {
            AtomicPtr::new(ptr::null_mut())
        }
        Self {
            size_classes: [const {
                SizeClass {
                    newest: null_pointer(),
                    recent: null_pointer(),
                }
            }; _],
            pages: PhantomData,
        }
    }

    /// Loom's atomics cannot be created in a constant.
    #[cfg(limitry_loom)]
    pub(crate) fn new() -> Self {
        let null_pointer = || AtomicPtr::new(ptr::null_mut());
        let size_classes = std::array::from_fn(|_| SizeClass {
            newest: null_pointer(),
            recent: null_pointer(),
        });
        Self {
            size_classes,
            pages: PhantomData,
        }
    }

    /// Returns the size class, its unit's size in bytes, and the unit count for a run of `bytes`,
    /// or `None` if no class is large enough.
    fn select_size_class(&self, bytes: usize) -> Option<(&SizeClass, usize, usize)> {
        let page_bytes = P::get_page_size();
        self.size_classes
            .iter()
            .enumerate()
            .find_map(|(index, size_class)| {
                let unit_bytes = page_bytes.checked_mul(1 << (2 * index))?;
                Some((size_class, unit_bytes, bytes.div_ceil(unit_bytes)))
                    .filter(|&(.., count)| count <= MAX_RUN_UNITS)
            })
    }

    /// Allocates `bytes` zeroed bytes, aligned to a page. `bytes` must be at least 1. Returns
    /// `None` if there is no memory.
    pub(crate) fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        let (size_class, unit_bytes, count) = self.select_size_class(bytes)?;
        loop {
            // Each acquire pairs with a release that follows the region's initialisation.
            let recent = size_class.recent.load(Acquire);
            let newest = size_class.newest.load(Acquire);
            let others = iter_regions(newest).filter(|&region| !ptr::eq(region, recent));
            for region in iter_regions(recent).take(1).chain(others) {
                if let Some(index) = region.allocate_units(count) {
                    if !ptr::eq(region, recent) {
                        size_class
                            .recent
                            .store(ptr::from_ref(region).cast_mut(), Release);
                    }
                    // SAFETY: only units inside the mapping are ever vacant.
                    return Some(unsafe { region.first_unit.add(index * unit_bytes) });
                }
            }
            Self::add_region(size_class, newest, unit_bytes, count)?;
        }
    }

    /// # Safety
    /// `run` must have come from `allocate` with the size `bytes`, and must not be used again.
    pub(crate) unsafe fn free(&self, run: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller upholds this function's safety contract. The rest of the last unit was
        // never written.
        unsafe { P::discard(run, bytes.next_multiple_of(P::get_page_size())) };
        let Some((size_class, unit_bytes, count)) = self.select_size_class(bytes) else {
            return;
        };
        // The run's region was linked before the run was allocated, so the list has it.
        for region in iter_regions(size_class.newest.load(Acquire)) {
            let offset = run
                .addr()
                .get()
                .wrapping_sub(region.first_unit.addr().get());
            if offset < region.unit_count * unit_bytes {
                let word_index = offset / unit_bytes / UNITS_PER_WORD;
                let bit = offset / unit_bytes % UNITS_PER_WORD;
                let mask = make_low_mask(count) << bit;
                let old_bits = region.vacant[word_index].fetch_or(mask, Release);
                debug_assert!(old_bits & mask == 0, "the run at {run:?} is already vacant");
                return;
            }
        }
    }

    /// Links a region of `count` units or more after `newest`, unless another thread has linked
    /// one. If mapping fails, retries with smaller sizes. Returns `None` if there is no memory even
    /// for `count` units.
    #[cold]
    fn add_region(
        size_class: &SizeClass,
        newest: *mut Region,
        unit_bytes: usize,
        count: usize,
    ) -> Option<()> {
        let older = iter_regions(newest).next();
        let total_unit_count = older.map_or(0, |older| older.total_unit_count);
        let mut unit_count = (total_unit_count / 4)
            .max(MIN_REGION_PAGES * P::get_page_size() / unit_bytes)
            .max(count);
        let (start, header_bytes) = loop {
            let words = unit_count.div_ceil(UNITS_PER_WORD) * size_of::<AtomicU64>();
            let header_bytes = (size_of::<Region>() + words).next_multiple_of(P::get_page_size());
            match unit_count
                .checked_mul(unit_bytes)
                .and_then(|bytes| P::map(bytes.checked_add(header_bytes)?))
            {
                Some(start) => break (start, header_bytes),
                None if unit_count > count => unit_count = count.max(unit_count / 16),
                None => return None,
            }
        };
        // SAFETY: the mapping is large enough for the header and the bitmap, and is not shared
        // until the swap succeeds.
        unsafe {
            let region = start.cast::<Region>();
            let words = region.add(1).cast::<AtomicU64>();
            let word_count = unit_count.div_ceil(UNITS_PER_WORD);
            for word_index in 0..word_count {
                words.add(word_index).write(AtomicU64::new(make_low_mask(
                    UNITS_PER_WORD.min(unit_count - word_index * UNITS_PER_WORD),
                )));
            }
            region.write(Region {
                older,
                total_unit_count: total_unit_count + unit_count,
                first_unit: start.add(header_bytes),
                unit_count,
                vacant: NonNull::slice_from_raw_parts(words, word_count).as_ref(),
                recent: hint::AtomicUsize::new(0),
            });
            // The release publishes the region.
            if size_class
                .newest
                .compare_exchange(newest, region.as_ptr(), AcqRel, Relaxed)
                .is_err()
            {
                P::unmap(start, header_bytes + unit_count * unit_bytes);
            }
        }
        Some(())
    }
}

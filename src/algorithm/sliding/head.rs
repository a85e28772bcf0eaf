//! The fields of a sliding window's value and of its ring's entries.

use std::ops::Range;

use crate::algorithm::value::MIN_VALUE;

const COUNT_BITS: u32 = 31;
const DEPTH_BITS: u32 = 7;
const CLOSED: u64 = 1 << (COUNT_BITS + DEPTH_BITS);
pub(super) const SLICE_SHIFT: u32 = COUNT_BITS + DEPTH_BITS + 1;
pub(super) const MAX_COUNT: u64 = (1 << COUNT_BITS) - 1;
/// The number of the slice at tick 0. Two windows of valid slice numbers precede it.
pub(super) const FIRST_SLICE: u64 = (MIN_VALUE >> SLICE_SHIFT) + (2 << DEPTH_BITS);
pub(super) const LAST_SLICE: u64 = (1 << (63 - SLICE_SHIFT)) - 2;

/// A sliding window's unpacked value, or a ring entry, which has only a slice and a count. In
/// packed form, later slices compare higher.
#[derive(Clone, Copy)]
pub(super) struct Head {
    /// The number of the newest slice that was used.
    pub(super) slice: u64,
    /// Whether later calls must count in a later slice.
    pub(super) is_closed: bool,
    /// The number of earlier slices that `count` includes.
    pub(super) depth: u64,
    /// The tokens used in `slice` and in the `depth` slices before it.
    pub(super) count: u64,
}

impl Head {
    #[inline(always)]
    pub(super) fn unpack(value: u64) -> Self {
        let depth = (value >> COUNT_BITS) & ((1 << DEPTH_BITS) - 1);
        Self {
            slice: value >> SLICE_SHIFT,
            is_closed: value & CLOSED != 0,
            depth,
            count: value & MAX_COUNT,
        }
    }

    #[inline(always)]
    pub(super) fn pack(self) -> u64 {
        debug_assert!(self.depth < 1 << DEPTH_BITS);
        self.slice << SLICE_SHIFT
            | (u64::from(self.is_closed) * CLOSED)
            | self.depth << COUNT_BITS
            | self.count
    }

    #[inline(always)]
    pub(super) fn new(slice: u64, count: u64) -> Self {
        Self {
            slice,
            is_closed: false,
            depth: 0,
            count,
        }
    }

    /// Returns the earlier slices whose ring entries are included in this head's count.
    #[inline(always)]
    pub(super) fn get_past_slices(self) -> Range<u64> {
        self.slice - self.depth..self.slice
    }
}

/// Returns the slice number of a sliding window's `value`.
#[inline(always)]
pub(crate) fn get_head_slice(value: u64) -> u64 {
    Head::unpack(value).slice
}

/// Returns the slice number of a ring `entry`.
#[inline(always)]
pub(crate) fn get_stored_slice(entry: u64) -> u64 {
    Head::unpack(entry).slice
}

/// Returns the slices whose ring entries a sliding window's `value` depends on.
#[inline(always)]
pub(crate) fn get_ring_slices(value: u64) -> Range<u64> {
    Head::unpack(value).get_past_slices()
}

/// Returns `value` with the closed flag set, so that no later call counts in its slice.
#[inline(always)]
pub(crate) fn close_head(value: u64) -> u64 {
    value | CLOSED
}

//! The position of each region in a host file.

use std::ops::Range;

use super::header::HEADER_CELL_COUNT;
use super::map::SLOTS_PER_LINE;
use crate::sync::select_size;

/// The minimum number of cache lines in each region except that of the keys.
const MIN_REGION_LINES: usize = select_size(384, 2);
/// This many counters can be flooded at once before their overflow buckets lack slots.
const MAX_FLOODS: usize = 4;
/// The number of maps that a resize keeps. See [`HostFile::PERSISTENT_MAPS`](super::file::HostFile).
pub(super) const ARCHIVE_COUNT: usize = 5;

/// The cells of one [map](super::map).
#[derive(Clone)]
pub(super) struct MapRegion {
    pub(super) slots: Range<usize>,
    /// The map's [archive](super::archive), which is empty in format 1.
    pub(super) archive: Range<usize>,
}

/// What format 2 stores of the layout, besides `max_keys`.
#[derive(Clone, Copy, Default)]
pub(super) struct ResizedLayout {
    /// The lines in the archives of the catalog, the names, the lock-outs, the overflow buckets and
    /// the keys.
    pub(super) archive_line_counts: [usize; ARCHIVE_COUNT],
    /// The number of overflow buckets for each counter, if that must stay as it was because some had
    /// usage. Otherwise 0.
    pub(super) overflow_bucket_count: usize,
}

/// The range of cells of each region. Without archives, the regions take 47.5 bytes for each of
/// `max_keys`, plus 200 KB. They are separate so that a flood of one kind of record leaves capacity
/// for the other kinds.
#[derive(Clone)]
pub(super) struct Layout {
    pub(super) catalog: MapRegion,
    pub(super) catalog_bodies: Range<usize>,
    pub(super) names: MapRegion,
    pub(super) leases: MapRegion,
    pub(super) lease_bodies: Range<usize>,
    /// Lock-outs that found no free slot in `keys`.
    pub(super) lockouts: MapRegion,
    pub(super) overflow_buckets: MapRegion,
    pub(super) bodies: Range<usize>,
    /// With `max_keys` keys, these slots have a load factor of 62%.
    pub(super) keys: MapRegion,
    /// The number of overflow buckets for each counter.
    pub(super) overflow_bucket_count: usize,
}

/// Assigns consecutive cells to regions. The field is the index of the next cell.
struct RegionAllocator(usize);

impl RegionAllocator {
    fn allocate_lines(&mut self, line_count: usize) -> Range<usize> {
        let start = self.0;
        self.0 += line_count * SLOTS_PER_LINE;
        start..self.0
    }

    fn allocate_map(&mut self, line_count: usize, archive_line_count: usize) -> MapRegion {
        MapRegion {
            slots: self.allocate_lines(line_count),
            archive: self.allocate_lines(archive_line_count),
        }
    }
}

impl Layout {
    /// Returns the layout of a file that has not been resized.
    pub(super) fn new(max_keys: usize) -> Self {
        Self::after_resize(max_keys, ResizedLayout::default())
    }

    pub(super) fn after_resize(max_keys: usize, resized: ResizedLayout) -> Self {
        let [catalog, names, lockouts, overflow_buckets, keys] = resized.archive_line_counts;
        let overflow_line_count = MIN_REGION_LINES + max_keys / 16;
        let mut allocator = RegionAllocator(HEADER_CELL_COUNT);
        Self {
            catalog: allocator
                .allocate_map(MIN_REGION_LINES + select_size(max_keys / 256, 90), catalog),
            catalog_bodies: allocator
                .allocate_lines(MIN_REGION_LINES + select_size(max_keys / 128, 46)),
            names: allocator
                .allocate_map(MIN_REGION_LINES + select_size(max_keys / 128, 61), names),
            leases: allocator.allocate_map(MIN_REGION_LINES + max_keys / 256, 0),
            lease_bodies: allocator
                .allocate_lines(MIN_REGION_LINES + select_size(max_keys / 64, 26)),
            lockouts: allocator.allocate_map(MIN_REGION_LINES + max_keys / 64, lockouts),
            overflow_buckets: allocator.allocate_map(overflow_line_count, overflow_buckets),
            bodies: allocator.allocate_lines(MIN_REGION_LINES + select_size(max_keys * 7 / 32, 26)),
            keys: allocator.allocate_map((max_keys * 13).div_ceil(32), keys),
            overflow_bucket_count: match resized.overflow_bucket_count {
                0 => (overflow_line_count * SLOTS_PER_LINE).div_ceil(MAX_FLOODS),
                count => count,
            },
        }
    }

    pub(super) fn get_key_line_count(&self) -> usize {
        self.keys.slots.len() / SLOTS_PER_LINE
    }

    /// Returns the number of cells in the header, the catalog and the names, which come first.
    pub(super) fn get_rule_cell_count(&self) -> usize {
        self.names.archive.end
    }

    pub(super) fn get_cell_count(&self) -> usize {
        self.keys.archive.end
    }
}

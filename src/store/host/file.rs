//! An open host file: its mapping, its regions and its clock.

use std::ops::Range;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::bodies::Bodies;
use super::generation::Generation;
use super::header::{SERIAL_COUNT_CELL, UNMARKED_RESET_CELL, fetch_increment, raise_value};
use super::layout::{ARCHIVE_COUNT, Layout, MapRegion};
use super::map::Map;
use super::memory::Memory;
use crate::clock::Clock;
use crate::key::Secret;
use crate::memory::Latest;
use crate::sync::{hint, select_size};

const GENERATION_CACHE_SIZE: usize = select_size(256, 2);

pub(crate) struct HostFile {
    pub(super) memory: Memory,
    pub(super) layout: Layout,
    /// `None` for a copy in private memory.
    #[cfg(not(limitry_loom))]
    pub(super) handle: Option<super::statistics::FileHandle>,
    pub(super) clock: Clock,
    /// The file's time minus the time of `clock`, wrapping.
    pub(crate) time_offset_nanos: u64,
    pub(crate) max_keys: usize,
    pub(crate) secret: Arc<Secret>,
    /// A direct-mapped cache of generations, indexed by their numbers.
    pub(super) generation_cache: [Latest<Generation>; GENERATION_CACHE_SIZE],
    /// Whether a tool has opened the file for inspection. A tool's rules must not affect which
    /// state later rules inherit.
    pub(super) is_inspection: bool,
    /// False under a manual clock, which has no skew.
    pub(super) has_real_clock: bool,
    /// The header's count of resets of whole limits, when this process last applied them. The count
    /// guards no memory, so accesses are relaxed.
    pub(crate) applied_reset_count: hint::AtomicU64,
    /// The file that this process has moved to since, which may be a copy of this one.
    pub(super) successor: OnceBox<Arc<Self>>,
}

impl HostFile {
    /// The maps whose records outlast every process, in the order of their regions.
    pub(super) const PERSISTENT_MAPS: [fn(&Self) -> Map<'_>; ARCHIVE_COUNT] = [
        Self::get_catalog_map,
        Self::get_name_map,
        Self::get_lockout_map,
        Self::get_overflow_map,
        Self::get_key_map,
    ];

    /// Wraps `memory`, which has the cells of the layout for `max_keys`.
    pub(super) fn new(
        memory: Memory,
        max_keys: usize,
        seed: (u64, u64),
        clock: Clock,
        time_offset_nanos: u64,
    ) -> Self {
        crate::memory::register_current_thread();
        Self {
            memory,
            layout: Layout::new(max_keys),
            #[cfg(not(limitry_loom))]
            handle: None,
            clock,
            time_offset_nanos,
            max_keys,
            secret: Secret::from_seed(seed).into(),
            generation_cache: std::array::from_fn(|_| Latest::new()),
            is_inspection: false,
            has_real_clock: false,
            applied_reset_count: hint::AtomicU64::new(0),
            successor: OnceBox::new(),
        }
    }

    /// Returns the file's time, which is never less than an earlier reading in any process.
    pub(super) fn now(&self) -> u64 {
        self.clock.exact_now().wrapping_add(self.time_offset_nanos)
    }

    /// Returns a serial number that no other call, in any process, has returned.
    pub(super) fn allocate_serial(&self) -> u64 {
        fetch_increment(&self.memory[SERIAL_COUNT_CELL])
    }

    /// Returns how many times [`allocate_serial`](Self::allocate_serial) has been called, in any
    /// process.
    #[inline(always)]
    pub(super) fn get_serial_count(&self) -> u64 {
        #[cfg(limitry_loom)]
        return self.memory[SERIAL_COUNT_CELL].get_increment_count();
        #[cfg(not(limitry_loom))]
        self.memory
            .get(SERIAL_COUNT_CELL)
            .map_or(0, |cell| cell.load().1)
    }

    /// Returns the number of the last reset whose key had no space for a marker. That reset
    /// invalidates every earlier settlement.
    #[inline(always)]
    pub(super) fn get_unmarked_reset_number(&self) -> u64 {
        self.memory
            .get(UNMARKED_RESET_CELL)
            .map_or(0, |cell| cell.load().1)
    }

    pub(super) fn raise_unmarked_reset_number(&self, reset_number: u64) {
        raise_value(&self.memory[UNMARKED_RESET_CELL], reset_number);
    }

    #[inline(always)]
    pub(super) fn get_map<'a>(&'a self, region: &'a MapRegion, bodies: &Range<usize>) -> Map<'a> {
        let get_cells = |range: &Range<usize>| self.memory.get(range.clone()).unwrap_or_default();
        Map {
            lines: get_cells(&region.slots).as_chunks().0,
            archive: &region.archive,
            bodies: Bodies {
                cells: get_cells(bodies),
                memory: &self.memory,
            },
        }
    }

    #[inline(always)]
    pub(super) fn get_key_map(&self) -> Map<'_> {
        self.get_map(&self.layout.keys, &self.layout.bodies)
    }

    pub(super) fn get_overflow_map(&self) -> Map<'_> {
        self.get_map(&self.layout.overflow_buckets, &self.layout.bodies)
    }

    pub(super) fn get_lease_map(&self) -> Map<'_> {
        self.get_map(&self.layout.leases, &self.layout.lease_bodies)
    }

    #[inline(always)]
    pub(super) fn get_lockout_map(&self) -> Map<'_> {
        self.get_map(&self.layout.lockouts, &self.layout.bodies)
    }
}

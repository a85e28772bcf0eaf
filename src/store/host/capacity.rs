//! How full a host file is, and whether rules fit in it.

use std::sync::Arc;

use super::file::HostFile;
use super::layout::Layout;
use super::map::{Map, SLOTS_PER_LINE};
use super::memory::Memory;
use super::open::HostSettings;
use crate::clock::Clock;
use crate::memory::pin;
use crate::rule::CounterSet;
use crate::store::CounterError;
use crate::{ManualClock, Rule};

/// A map counts as full at this share of its slots. About one new record in 10,000 then finds no
/// slot.
const MAX_SLOT_SHARE: f64 = 0.65;
/// A region of bodies counts as full at this share of its cells. A body is replaced by writing
/// another first.
pub(super) const MAX_CELL_SHARE: f64 = 0.92;
/// Custom rules may fill the catalog up to this fullness. The rest is for the rules file, and for
/// each rule's next generation.
const MAX_FULLNESS_FOR_CUSTOM_RULES: f64 = 0.7;
const METRIC_SAMPLE_SIZE: usize = 4096;
/// This sample covers the entire catalog of a file of the default size.
const RULES_SAMPLE_SIZE: usize = 1 << 16;

/// A limit's name, and the rules of each of its plans.
pub(crate) type LimitPlans<'a> = (&'a str, Vec<Vec<Rule>>);

/// How full a host file is.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct HostStatus {
    pub max_keys: usize,
    /// The keys that have had their slots since before a resize, and take none of `max_keys`.
    pub archived_key_count: usize,
    pub regions: Vec<HostRegion>,
}

/// How full one region of a host file is.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct HostRegion {
    pub name: &'static str,
    /// 1 at the region's documented capacity.
    pub fullness: f64,
}

impl HostFile {
    /// Returns how full the fullest region is, by a sample. The result is 1 at that region's
    /// documented capacity.
    pub(crate) fn get_fullness(&self) -> f64 {
        self.get_rule_fullness(METRIC_SAMPLE_SIZE)
            .into_iter()
            .fold(self.get_key_fullness(), f64::max)
    }

    /// [`get_fullness`](Self::get_fullness) for the regions that hold keys, and not rules.
    pub(crate) fn get_key_fullness(&self) -> f64 {
        self.measure_key_regions(METRIC_SAMPLE_SIZE)
            .into_iter()
            .fold(0.0, |max, region| region.fullness.max(max))
    }

    /// Returns how full each region is. This function reads the whole file.
    pub(crate) fn read_status(&self) -> HostStatus {
        let [rule_slots, rule_cells, names] = self.get_rule_fullness(usize::MAX);
        let mut regions = self.measure_key_regions(usize::MAX).to_vec();
        for (name, fullness) in [
            ("rules", rule_slots.max(rule_cells)),
            ("limit names", names),
        ] {
            regions.push(HostRegion { name, fullness });
        }
        let now = self.now();
        let is_idle = |label, value, time| self.is_idle((label, value), time, &pin());
        let archived_slots = self.get_key_map().get_archive().iter_slots();
        HostStatus {
            max_keys: self.max_keys,
            archived_key_count: archived_slots
                .filter(|(slot, _)| Map::has_record_in_use(slot.load(), now, &is_idle))
                .count(),
            regions,
        }
    }

    /// Returns how full each region that holds keys is, by its first `sample_size` cells.
    fn measure_key_regions(&self, sample_size: usize) -> [HostRegion; 5] {
        let now = self.now();
        let pin = pin();
        let get_slot_share = |map: Map<'_>| {
            let is_idle = |label, value, time| self.is_idle((label, value), time, &pin);
            map.sample_usage(sample_size, 0, now, is_idle).used_share
        };
        let get_slot_fullness = |map| get_slot_share(map) / MAX_SLOT_SHARE;
        let get_cell_fullness =
            |map: Map<'_>| map.bodies.get_used_share(sample_size, now) / MAX_CELL_SHARE;
        let key_count = get_slot_share(self.get_key_map())
            * (self.layout.get_key_line_count() * SLOTS_PER_LINE) as f64;
        let leases = self.get_lease_map();
        [
            ("keys", key_count / self.max_keys as f64),
            (
                "overflow buckets",
                get_slot_fullness(self.get_overflow_map()),
            ),
            ("extra lock-outs", get_slot_fullness(self.get_lockout_map())),
            ("past slices", get_cell_fullness(self.get_key_map())),
            (
                "calls in flight",
                get_slot_fullness(leases).max(get_cell_fullness(leases)),
            ),
        ]
        .map(|(name, fullness)| HostRegion { name, fullness })
    }

    /// Returns the fullness of the catalog's slots, of its cells, and of the names.
    fn get_rule_fullness(&self, sample_size: usize) -> [f64; 3] {
        let now = self.now();
        let get_slot_fullness = |map: Map<'_>| {
            map.sample_usage(sample_size, 0, now, |label, _, _| {
                self.is_label_expired(label)
            })
            .used_share
                / MAX_SLOT_SHARE
        };
        let cell_fullness = self
            .get_catalog_map()
            .bodies
            .get_used_share(sample_size, now)
            / MAX_CELL_SHARE;
        [
            get_slot_fullness(self.get_catalog_map()),
            cell_fullness,
            get_slot_fullness(self.get_name_map()),
        ]
    }

    /// Returns whether a custom `rule` is in the catalog, or may be added to it.
    pub(super) fn can_store_custom_rule(&self, rule: Rule) -> bool {
        self.contains_rule(rule) || {
            let [slot_fullness, cell_fullness, _] = self.get_rule_fullness(METRIC_SAMPLE_SIZE);
            slot_fullness.max(cell_fullness) < MAX_FULLNESS_FOR_CUSTOM_RULES
        }
    }

    /// Fails unless `limits` fit beside the rules that the file has. The rules are loaded into a
    /// private copy, so the file does not change.
    pub(crate) fn check_capacity(&self, limits: &[LimitPlans<'_>]) -> Result<(), String> {
        let memory = map_scratch_memory(&self.layout)?;
        let scratch = self.wrap_other_memory(memory, self.max_keys, self.layout.clone());
        self.copy_header(&scratch);
        for (cell, target) in self
            .memory
            .iter()
            .zip(scratch.memory.iter())
            .skip(self.layout.catalog.slots.start)
        {
            if let pair @ (1.., _) = cell.load() {
                target.compare_and_swap((0, 0), pair);
            }
        }
        scratch.load_into_scratch(limits)
    }

    fn load_into_scratch(&self, limits: &[LimitPlans<'_>]) -> Result<(), String> {
        let old_fullness = self.get_rule_fullness(RULES_SAMPLE_SIZE);
        let load = |(name, plans): &LimitPlans<'_>| -> Result<(), CounterError> {
            self.register_rules(plans)?;
            let no_counters = CounterSet::default();
            let counters = no_counters.reload(plans, self.now());
            self.assign_placements(name, plans, &counters, &no_counters, &Arc::default())
                .map(drop)
        };
        // Rules that add nothing to a region are accepted even if that region is already
        // overfilled.
        let is_overfilled = |(new, old): (f64, f64)| new > old.max(1.0);
        if limits.iter().try_for_each(load).is_err()
            || self
                .get_rule_fullness(RULES_SAMPLE_SIZE)
                .into_iter()
                .zip(old_fullness)
                .any(is_overfilled)
        {
            let max_keys = self.max_keys;
            return Err(format!(
                "the rules do not fit a host file whose max_keys is {max_keys}; set a higher max_keys, and run `limitry resize` if the file exists"
            ));
        }
        Ok(())
    }
}

/// Returns zeroed private memory for only the header, the catalog and the names of `layout`.
fn map_scratch_memory(layout: &Layout) -> Result<Memory, String> {
    Memory::map_anonymous(layout.get_rule_cell_count())
        .map_err(|error| format!("cannot check that the rules fit the host file: {error}"))
}

impl HostSettings {
    /// Fails unless `limits` fit in a new file with these settings. No file is opened.
    pub(crate) fn check_capacity(&self, limits: &[LimitPlans<'_>]) -> Result<(), String> {
        let memory = map_scratch_memory(&Layout::new(self.max_keys))?;
        let clock = Clock::manual(&ManualClock::new());
        HostFile::new(memory, self.max_keys, (0, 0), clock, 0).load_into_scratch(limits)
    }
}

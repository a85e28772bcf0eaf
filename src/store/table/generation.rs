//! The meters that an array's words are under.
//!
//! A generation never changes. A table replaces it when its rules change or the time passes the end
//! of a meter's range, and then rebuilds its arrays. A generation has a bounded number of meters. A
//! key under any other rule is stored as a [record](super::record).

use super::word::{MAX_INDEXED_VALUE, MAX_METER_INDEX, RECORD_START};
use crate::Rule;
use crate::algorithm::{Conversion, MIN_VALUE, Meter};
use crate::memory::Block;
use crate::sync::{AcqRel, Acquire, hint};

/// The last number that was allocated to a reset in this process. An admission loads it before its
/// swap, and a reset increments it after loading the word of that swap, so the word's own ordering
/// is enough for one key. An admission that overlaps a reset may count as later than it. The
/// acquire and release order the number with a table's count of running resets.
static RESET_NUMBER: hint::AtomicU64 = hint::AtomicU64::new(0);

#[inline(always)]
pub(super) fn get_reset_number() -> u64 {
    RESET_NUMBER.load(Acquire)
}

pub(super) fn allocate_reset_number() -> u64 {
    RESET_NUMBER.fetch_add(1, AcqRel) + 1
}

type LaterMeters = [Option<Block<Meter>>; MAX_METER_INDEX];

pub(crate) struct Generation {
    pub(super) first_meter: Meter,
    /// The size of the first meter's rule.
    pub(super) first_size: u64,
    /// The meters with indexes from 1. None of them is a sliding window.
    later_meters: Option<Block<LaterMeters>>,
    /// One more than the version of the generation that this one replaces.
    pub(super) version: u64,
    /// If this is set, a rebuild converts every key to the first meter. Otherwise each key keeps
    /// its rule.
    pub(super) conversion: Option<Conversion>,
    /// The number of the last reset of all keys, or 0. Keys of a generation with a lower one are
    /// dropped.
    pub(super) reset_number: u64,
    /// The reset number that was allocated when every key was last converted to another period, or
    /// 0.
    pub(super) period_change_number: u64,
}

impl Generation {
    /// Returns a table's first generation, whose one meter is for `rule`.
    pub(crate) fn new(rule: Rule, now: u64) -> Self {
        let mut first_meter = Meter::new(rule, now);
        if rule.is_sliding() {
            first_meter = first_meter.truncate(RECORD_START);
        }
        Self {
            first_meter,
            first_size: rule.size(),
            later_meters: None,
            version: 0,
            conversion: None,
            reset_number: 0,
            period_change_number: 0,
        }
    }

    /// Returns the generation after this one, with a meter for `first_rule` and for as many
    /// `later_rules` as fit. Returns `None` if there is no memory.
    pub(super) fn create_next(
        &self,
        first_rule: Rule,
        later_rules: impl Iterator<Item = Rule>,
        conversion: Option<Conversion>,
        now: u64,
    ) -> Option<Self> {
        let now = now.max(self.first_meter.created_at());
        let mut later_meters: Option<Block<LaterMeters>> = None;
        for (index, rule) in later_rules.take(MAX_METER_INDEX).enumerate() {
            let meters = match &mut later_meters {
                Some(meters) => meters,
                None => later_meters.insert(Block::try_new(Default::default())?),
            };
            // The other half of the range is for what a key has in use.
            meters[index] = Some(Block::try_new(
                Meter::new(rule, now).truncate(MIN_VALUE.midpoint(MAX_INDEXED_VALUE)),
            )?);
        }
        let is_same_kind =
            first_rule.get_counter_kind() == self.first_meter.rule.get_counter_kind();
        let period_change_number = if is_same_kind || conversion.is_none() {
            self.period_change_number
        } else {
            allocate_reset_number()
        };
        Some(Self {
            later_meters,
            period_change_number,
            version: self.version + 1,
            conversion,
            reset_number: self.reset_number,
            ..Self::new(first_rule, now)
        })
    }

    /// Returns the next generation with the same rules, for a time that a meter of this one does
    /// not cover.
    pub(super) fn renew(&self, now: u64) -> Option<Self> {
        let conversion = self.conversion.and(Some(Conversion::MarkQueue));
        self.create_next(
            self.first_meter.rule,
            self.iter_meters().skip(1).map(|meter| meter.rule),
            conversion,
            now,
        )
    }

    #[inline(always)]
    pub(super) fn get_meter(&self, index: usize) -> Option<&Meter> {
        match index.checked_sub(1) {
            None => Some(&self.first_meter),
            Some(later_index) => self.later_meters.as_ref()?.get(later_index)?.as_deref(),
        }
    }

    /// Returns the meters in the order of their indexes.
    pub(super) fn iter_meters(&self) -> impl Iterator<Item = &Meter> + Clone {
        (0..).map_while(|index| self.get_meter(index))
    }

    /// Returns the index and the meter of `rule`, if it has one.
    pub(super) fn find_meter(&self, rule: Rule) -> Option<(usize, &Meter)> {
        self.iter_meters()
            .enumerate()
            .find(|(_, meter)| meter.rule == rule)
    }

    /// Returns a meter for `rule` that covers `now`. If possible, the meter is one of this
    /// generation's or is derived from one.
    pub(super) fn compile_meter(&self, rule: Rule, now: u64) -> Meter {
        let known_meter = self
            .find_meter(rule)
            .map(|(_, meter)| *meter)
            .or_else(|| self.first_meter.derive_window(rule));
        known_meter
            .filter(|meter| meter.covers(now))
            .unwrap_or_else(|| Meter::new(rule, now))
    }

    /// Returns the meter for `rule` that was created at `created_at`.
    pub(super) fn recompile_meter(&self, rule: Rule, created_at: u64) -> Meter {
        if created_at == self.first_meter.created_at() {
            self.compile_meter(rule, created_at)
        } else {
            Meter::new(rule, created_at)
        }
    }

    pub(super) fn ring_len(&self) -> usize {
        self.first_meter.ring_len()
    }

    /// Returns whether a key's value has no timestamp, as with a count of permits.
    pub(super) fn is_timeless(&self) -> bool {
        self.first_meter.rule.is_in_flight()
    }

    pub(super) fn get_byte_count(&self) -> usize {
        let later_meters = self
            .later_meters
            .as_ref()
            .map_or(0, |_| size_of::<LaterMeters>());
        size_of::<Self>() + later_meters + (self.iter_meters().count() - 1) * size_of::<Meter>()
    }
}

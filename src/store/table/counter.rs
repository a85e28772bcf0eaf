//! A counter that applies one rule to the words of a table or a single key in this process.

use std::sync::Arc;

use super::Table;
use super::generation::{Generation, allocate_reset_number, get_reset_number};
use super::map::{Entry, Word, WordMap};
use super::permits::update_permits;
use super::slot::Slot;
use super::word::{self, Content, Encoding, HELD, UNSET};
use crate::Rule;
use crate::algorithm::{Conversion, Meter, State};
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::{Pin, pin};
use crate::store::{
    ChargeStatus, Counter, CounterError, FastCounter, Lease, Location, OverflowWord, Role, Target,
    View,
};
use crate::sync::{Acquire, AtomicU64, SeqCst, fence};

/// Defines which rule a counter applies, and to which words.
pub(crate) trait Binding: Send + Sync {
    type Map: WordMap;

    /// Whether other rules store words in the same map. If not, every value is under the first
    /// meter.
    const SHARES_MAP: bool;

    fn get_map(&self) -> &Self::Map;

    fn get_role(&self) -> Role;

    fn get_rule(&self, generation: &Generation) -> Rule;

    fn get_size(&self, generation: &Generation) -> u64;

    /// Returns the meter that the rule's values are stored under in `generation`, if it has one.
    fn get_meter<'a>(&self, generation: &'a Generation) -> Option<&'a Meter>;

    /// Returns how the values under that meter are stored.
    fn get_encoding(&self) -> Encoding;

    /// Returns the multiple of `max_keys` at which the table gives no slot to a new key of this
    /// rule.
    fn get_capacity_factor(&self) -> usize;
}

/// The words of a limiter that has no plans. Its rule is that of their generation's first meter.
pub(crate) struct OwnRule<M> {
    pub(crate) map: M,
    pub(super) role: Role,
}

impl<M: WordMap> Binding for OwnRule<M> {
    type Map = M;

    const SHARES_MAP: bool = false;

    #[inline(always)]
    fn get_map(&self) -> &M {
        &self.map
    }

    #[inline(always)]
    fn get_role(&self) -> Role {
        self.role
    }

    fn get_rule(&self, generation: &Generation) -> Rule {
        generation.first_meter.rule
    }

    #[inline(always)]
    fn get_size(&self, generation: &Generation) -> u64 {
        generation.first_size
    }

    #[inline(always)]
    fn get_meter<'a>(&self, generation: &'a Generation) -> Option<&'a Meter> {
        Some(&generation.first_meter)
    }

    #[inline(always)]
    fn get_encoding(&self) -> Encoding {
        Encoding::for_meter(0)
    }

    fn get_capacity_factor(&self) -> usize {
        1
    }
}

/// One plan's rule, on a table that other plans may use too.
#[derive(Clone)]
pub(crate) struct PlanRule {
    pub(crate) table: Arc<Table>,
    /// Identifies the rule of the meter that this binding expects at `meter_index`. An array of an
    /// earlier generation may have another.
    pub(super) meter_rule_id: u64,
    pub(super) size: u64,
    pub(super) meter_index: usize,
    pub(super) encoding: Encoding,
    pub(super) role: Role,
    /// Keys of other plans and of overrides have `max_keys` slots more, so that a flood under the
    /// default plan leaves them some.
    pub(super) is_default_plan: bool,
    pub(super) rule: Rule,
}

impl Binding for PlanRule {
    type Map = Table;

    const SHARES_MAP: bool = true;

    #[inline(always)]
    fn get_map(&self) -> &Table {
        &self.table
    }

    #[inline(always)]
    fn get_role(&self) -> Role {
        self.role
    }

    fn get_rule(&self, _: &Generation) -> Rule {
        self.rule
    }

    #[inline(always)]
    fn get_size(&self, _: &Generation) -> u64 {
        self.size
    }

    #[inline(always)]
    fn get_meter<'a>(&self, generation: &'a Generation) -> Option<&'a Meter> {
        let meter = generation.get_meter(self.meter_index)?;
        (meter.rule_id == self.meter_rule_id).then_some(meter)
    }

    #[inline(always)]
    fn get_encoding(&self) -> Encoding {
        self.encoding
    }

    fn get_capacity_factor(&self) -> usize {
        if self.is_default_plan { 1 } else { 2 }
    }
}

/// A counter that applies one rule to the words of a table or a single key in this process.
#[derive(Clone, Copy)]
pub(crate) struct TableCounter<B>(pub(crate) B);

type MapWord<'a, B> = Word<'a, <<B as Binding>::Map as WordMap>::Owner<'a>>;

/// Returns the value of `word` under `meter`, which differs from the meter that the word is stored
/// under, and whether it has usage.
#[inline(never)]
fn convert_word(
    generation: &Generation,
    word: u64,
    meter: &Meter,
    now: u64,
) -> Option<(u64, bool)> {
    let Content::Value { meter_index, value } = word::decode(word) else {
        return None;
    };
    let source = generation.get_meter(meter_index)?;
    // A window of an earlier period may have usage to keep as an excess.
    if !source.rule.is_bucket() || source.rule.period != meter.rule.period {
        return None;
    }
    let converted = meter.try_convert(source, value, now)?;
    Some((converted, converted > meter.get_idle_value(now)))
}

impl<B: Binding> TableCounter<B> {
    /// Returns the held word for a `value` under this rule's meter, if it fits in one.
    #[inline(always)]
    fn encode(&self, value: u64) -> Option<u64> {
        if B::SHARES_MAP {
            self.0.get_encoding().encode(value)
        } else {
            Some(value)
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct WordSwap<'a> {
    state: &'a AtomicU64,
    old_word: u64,
    new_word: u64,
}

impl<B: Binding> FastCounter for TableCounter<B> {
    type Word<'a>
        = MapWord<'a, B>
    where
        Self: 'a;

    type Swap<'a>
        = WordSwap<'a>
    where
        Self: 'a;

    #[inline(always)]
    fn get_role(&self) -> Role {
        self.0.get_role()
    }

    #[inline(always)]
    fn get_clock(&self) -> &Clock {
        self.0.get_map().get_clock()
    }

    #[inline(always)]
    fn get_time_offset(&self) -> u64 {
        0
    }

    #[inline(always)]
    fn get_reset_number(&self) -> u64 {
        self.0
            .get_map()
            .as_table()
            .map_or_else(get_reset_number, Table::get_reset_number)
    }

    #[inline(always)]
    fn prefetch(&self, key: KeyHash, pin: &Pin) {
        if let Some(table) = self.0.get_map().as_table() {
            table.prefetch(key, pin);
        }
    }

    #[inline(always)]
    fn read_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<Self::Word<'a>> {
        self.0.get_map().read_word(key, pin)
    }

    #[inline(always)]
    fn read_present_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<Self::Word<'a>> {
        self.0.get_map().read_held_word(key, pin)
    }

    #[inline(always)]
    fn is_maintenance_due<'a>(&'a self, _: Self::Word<'a>, now: u64) -> bool {
        self.0
            .get_map()
            .as_table()
            .is_some_and(|table| table.sweep.is_due(now))
    }

    #[inline(always)]
    fn is_absent<'a>(&'a self, word: Self::Word<'a>) -> bool {
        word.state.is_none()
    }

    #[inline(always)]
    fn view_stored<'a>(&'a self, word: Self::Word<'a>) -> Option<View<'a>> {
        let meter = self.0.get_meter(word.generation)?;
        let value = self.0.get_encoding().decode(word.word)?;
        Some(View {
            meter,
            value,
            size: self.0.get_size(word.generation),
            is_converted: false,
        })
    }

    #[inline(always)]
    fn view_derived<'a>(&'a self, word: Self::Word<'a>, now: u64) -> Option<View<'a>> {
        if !B::SHARES_MAP && word.word != UNSET {
            return None;
        }
        let meter = self.0.get_meter(word.generation)?;
        let (value, is_converted) = if word.word == UNSET {
            (meter.get_idle_value(now), false)
        } else {
            convert_word(word.generation, word.word, meter, now)?
        };
        Some(View {
            meter,
            value,
            size: self.0.get_size(word.generation),
            is_converted,
        })
    }

    #[inline(always)]
    fn get_ring<'a>(word: Self::Word<'a>) -> &'a [AtomicU64]
    where
        Self: 'a,
    {
        B::Map::get_ring(&word)
    }

    #[inline(always)]
    fn view_for_settlement<'a>(
        &'a self,
        word: Self::Word<'a>,
        now: u64,
        reset_number: u64,
    ) -> Option<View<'a>> {
        // A key that was reset by itself has a record.
        if word
            .generation
            .reset_number
            .max(word.generation.period_change_number)
            > reset_number
        {
            return None;
        }
        let view = self.view(word, now)?;
        (!view.is_converted).then_some(view)
    }

    #[inline(always)]
    fn prepare_swap<'a>(&'a self, word: Self::Word<'a>, next_value: u64) -> Option<WordSwap<'a>> {
        let new_word = self.encode(next_value)?;
        Some(WordSwap {
            state: word.state?,
            old_word: word.word,
            new_word,
        })
    }

    #[inline(always)]
    fn commit_swap(swap: WordSwap<'_>) -> bool {
        word::compare_and_swap(swap.state, swap.old_word, swap.new_word)
    }

    #[inline(always)]
    fn can_insert<'a>(&'a self, word: Self::Word<'a>) -> bool {
        let table = self.0.get_map().as_table();
        let array = B::Map::get_array(&word);
        table.zip(array).is_some_and(|(table, array)| {
            table.accepts_inserts(array, self.0.get_capacity_factor())
        })
    }

    #[inline(always)]
    fn store_value<'a>(
        &'a self,
        key: KeyHash,
        word: Self::Word<'a>,
        next_value: u64,
        now: u64,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let new_word = self.encode(next_value).ok_or(CounterError::NoCapacity)?;
        if let Some(state) = word.state {
            let slot = Slot {
                generation: word.generation,
                state,
                ring: B::Map::get_ring(&word),
            };
            return slot.replace_value(word.word, new_word);
        }
        let table = self.0.get_map().as_table();
        let array = B::Map::get_array(&word);
        let (table, array) = table.zip(array).ok_or(CounterError::NoCapacity)?;
        table.try_insert(array, key, new_word, now, self.0.get_capacity_factor(), pin)
    }

    #[inline(always)]
    fn is_current<'a>(&'a self, word: Self::Word<'a>) -> bool {
        word.state
            .is_none_or(|state| state.load(Acquire) == word.word)
    }
}

/// A key's word, and that of its overflow bucket if its state is there.
pub(crate) struct TableEntry<'a> {
    own: Entry<'a>,
    overflow: Option<Entry<'a>>,
    target: Target,
}

impl<B: Binding> Counter for TableCounter<B> {
    type Entry<'a>
        = TableEntry<'a>
    where
        Self: 'a;

    fn get_rule(&self) -> Rule {
        self.0.get_rule(self.0.get_map().get_generation(&pin()))
    }

    fn get_current_meter(&self) -> Option<Meter> {
        let pin = pin();
        let generation = self.0.get_map().get_generation(&pin);
        let now = self
            .get_clock()
            .now()
            .max(generation.first_meter.created_at());
        Some(generation.compile_meter(self.0.get_rule(generation), now))
    }

    #[inline]
    fn load<'a>(
        &'a self,
        key: KeyHash,
        target: Target,
        is_exact: bool,
        state: &mut State,
        pin: &'a Pin,
    ) -> Result<(TableEntry<'a>, Location), CounterError> {
        let map = self.0.get_map();
        let own = map.find(key, pin)?;
        let mut overflow = None;
        let mut location = Location::Own;
        if (target == Target::OverflowBucket || !word::is_held(own.word))
            && let Some(bucket) = own.get_overflow_bucket()
        {
            location = Location::Overflow;
            if target == Target::Key && word::is_inserting(own.word) {
                // Pairs with the fence in `Entry::is_unchanged`.
                fence(SeqCst);
                location = Location::Inserting;
            }
            overflow = Some(map.find(bucket, pin)?);
        }
        let source = overflow.unwrap_or(own);
        let generation = own.generation;
        if !std::ptr::eq(generation, source.generation) {
            return Err(CounterError::Raced);
        }

        let now = if is_exact {
            self.get_clock().exact_now()
        } else {
            self.get_clock().now()
        };
        // A time before the generation's is a stale reading.
        let now = now.max(generation.first_meter.created_at());
        let own_meter = self.0.get_meter(generation);
        if !generation.first_meter.covers(now) || own_meter.is_some_and(|meter| !meter.covers(now))
        {
            map.replace_generation(
                generation,
                generation.renew(now).ok_or(CounterError::NoCapacity)?,
            )?;
            return Err(CounterError::Raced);
        }
        source.read(now, state)?;
        Ok((
            TableEntry {
                own,
                overflow,
                target,
            },
            location,
        ))
    }

    #[inline]
    fn convert(&self, entry: &TableEntry<'_>, state: &mut State) -> bool {
        let generation = entry.own.generation;
        let rule = self.0.get_rule(generation);
        if state.meter.rule == rule {
            return false;
        }
        // A window's word is under no particular count, so the caller's count changes nothing that
        // is stored.
        let is_shared_window = !rule.is_bucket() && state.meter.rule == generation.first_meter.rule;
        state.convert(
            &generation.compile_meter(rule, state.now),
            Conversion::KeepUsage,
        );
        !is_shared_window
    }

    fn is_reset_since(&self, entry: &TableEntry<'_>, reset_number: u64) -> bool {
        entry.own.generation.reset_number > reset_number
    }

    fn is_period_changed_since(&self, entry: &TableEntry<'_>, reset_number: u64) -> bool {
        entry.own.generation.period_change_number > reset_number
    }

    fn begin_insert(
        &self,
        entry: &TableEntry<'_>,
        now: u64,
        _: bool,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let table = self
            .0
            .get_map()
            .as_table()
            .ok_or(CounterError::NoCapacity)?;
        table.begin_insert(&entry.own, self.0.get_capacity_factor(), now, pin)
    }

    #[inline]
    fn store(
        &self,
        entry: &TableEntry<'_>,
        state: &mut State,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let is_inserting = entry.target == Target::Key && word::is_inserting(entry.own.word);
        let destination = entry
            .overflow
            .as_ref()
            .filter(|_| !is_inserting)
            .unwrap_or(&entry.own);
        self.0
            .get_map()
            .write(destination, state, self.0.get_capacity_factor(), pin)
    }

    fn verify_charge(&self, entry: &TableEntry<'_>, _: &Pin) -> ChargeStatus {
        let is_in_own_slot = entry.overflow.is_none() || word::is_inserting(entry.own.word);
        if is_in_own_slot || entry.own.is_unchanged() {
            ChargeStatus::Counted
        } else {
            ChargeStatus::Uncertain
        }
    }

    #[inline]
    fn read_overflow_word<'a>(
        &'a self,
        key: KeyHash,
        pin: &'a Pin,
    ) -> Option<OverflowWord<'a, Self>> {
        let (own, word) = self.0.get_map().read_overflow_word(key, pin)?;
        // An overflow bucket is never held.
        let view = self.view_stored(Word {
            word: word.word | HELD,
            ..word
        })?;
        let entry = TableEntry {
            own,
            overflow: None,
            target: Target::Key,
        };
        Some(OverflowWord { word, view, entry })
    }

    #[inline]
    fn charge_overflow_word<'a>(
        &'a self,
        bucket: &OverflowWord<'a, Self>,
        next_value: u64,
        now: u64,
        _: &Pin,
    ) -> Result<ChargeStatus, CounterError> {
        let is_full = |table: &&Table| table.is_known_full(self.0.get_capacity_factor(), now);
        let table = self
            .0
            .get_map()
            .as_table()
            .filter(is_full)
            .ok_or(CounterError::NoCapacity)?;
        let swap = self
            .prepare_swap(bucket.word, next_value)
            .ok_or(CounterError::NoCapacity)?;
        table.sweep.mark_dirty();
        let bucket_swap = WordSwap {
            new_word: swap.new_word & !HELD,
            ..swap
        };
        if !Self::commit_swap(bucket_swap) {
            return Err(CounterError::Raced);
        }
        let is_unchanged = bucket.entry.own.is_unchanged();
        Ok(if is_unchanged {
            ChargeStatus::Counted
        } else {
            ChargeStatus::Uncertain
        })
    }

    fn allocate_reset_number(&self) -> u64 {
        allocate_reset_number()
    }

    fn count_permits(&self, key: KeyHash) -> Result<u64, CounterError> {
        update_permits(self.0.get_map(), key, |_| None)
    }

    fn acquire_permit(
        &self,
        key: KeyHash,
        max_permits: u64,
    ) -> Result<Option<Lease>, CounterError> {
        let increment =
            |permit_count: u64| (permit_count < max_permits).then_some(permit_count + 1);
        let old_count = update_permits(self.0.get_map(), key, increment)?;
        self.run_maintenance(self.get_clock().now());
        Ok((old_count < max_permits).then_some(Lease::IN_PROCESS))
    }

    #[inline]
    fn run_maintenance(&self, now: u64) {
        if let Some(table) = self.0.get_map().as_table()
            && table.sweep.is_due(now)
        {
            table.run_maintenance(now);
        }
    }
}

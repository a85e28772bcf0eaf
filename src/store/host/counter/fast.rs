//! The fast path's view of a record that is stored at its counter's home salt, under the caller's
//! own rule.

use super::HostCounter;
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::store::host::generation::Generation;
use crate::store::host::memory::{Cell, Pair};
use crate::store::{FastCounter, Role, View};
use crate::sync::{AtomicU64, Relaxed};

/// The first word of a key's record, as the fast path read it.
#[derive(Clone, Copy)]
pub(crate) struct HostWord<'a> {
    generation: &'a Generation,
    /// The cell with the record's first word, or `None` for a key that has no lock-out.
    cell: Option<&'a Cell>,
    pair: Pair,
    /// Whether the first word is the entire record.
    is_inline: bool,
}

/// A prepared compare-and-swap of the value in a cell.
#[derive(Clone, Copy)]
pub(crate) struct CellSwap<'a> {
    cell: &'a Cell,
    old_pair: Pair,
    new_value: u64,
}

impl HostCounter {
    /// Returns whether `key` has a record at the counter's private salt, if its home is shared.
    #[inline(always)]
    fn has_contested_record(&self, key: KeyHash) -> bool {
        self.contested_salt
            .is_some_and(|salt| self.has_record(key.fingerprint() ^ salt))
    }

    #[inline(never)]
    fn has_record(&self, map_key: u64) -> bool {
        self.file.get_key_map().contains(map_key)
    }

    /// [`read_word`](FastCounter::read_word) for a key that has no record of `generation` in the
    /// map's own slots.
    #[inline(never)]
    fn read_word_after_miss<'a>(
        &'a self,
        key: KeyHash,
        generation: &'a Generation,
    ) -> Option<HostWord<'a>> {
        let keys = self.file.get_key_map();
        let home_key = key.fingerprint() ^ self.home_salt;
        let may_be_wide = generation.meter.ring_len() > 0;
        if !keys.archive.is_empty()
            && let Some((cell, pair, is_inline)) =
                keys.find_archived(home_key, generation.number, may_be_wide)
        {
            return (!self.has_contested_record(key)).then_some(HostWord {
                generation,
                cell: Some(cell),
                pair,
                is_inline,
            });
        }
        let is_absent = self.role == Role::Lockout
            && !keys.contains(home_key)
            && !self.file.get_lockout_map().contains(home_key);
        is_absent.then_some(HostWord {
            generation,
            cell: None,
            pair: (0, 0),
            is_inline: true,
        })
    }
}

impl FastCounter for HostCounter {
    type Word<'a> = HostWord<'a>;
    type Swap<'a> = CellSwap<'a>;

    #[inline(always)]
    fn get_role(&self) -> Role {
        self.role
    }

    #[inline(always)]
    fn get_clock(&self) -> &Clock {
        &self.file.clock
    }

    #[inline(always)]
    fn get_time_offset(&self) -> u64 {
        self.file.time_offset_nanos
    }

    #[inline(always)]
    fn get_reset_number(&self) -> u64 {
        self.file.get_serial_count()
    }

    #[inline(always)]
    fn read_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<HostWord<'a>> {
        // An in-flight rule has no generation: its leases need the general path.
        let generation = self.generation.get(pin)?;
        let keys = self.file.get_key_map();
        let home_key = key.fingerprint() ^ self.home_salt;
        // A sliding window's check within a slice needs nothing else of its record, and does not
        // make it last longer.
        let may_be_wide = generation.meter.ring_len() > 0;
        let Some((cell, pair, is_inline)) = keys.find(home_key, generation.number, may_be_wide)
        else {
            return self.read_word_after_miss(key, generation);
        };
        if self.has_contested_record(key) {
            return None;
        }
        Some(HostWord {
            generation,
            cell: Some(cell),
            pair,
            is_inline,
        })
    }

    #[inline(always)]
    fn is_maintenance_due(&self, word: HostWord<'_>, now: u64) -> bool {
        now >= word.generation.next_extension_at.load(Relaxed)
    }

    #[inline(always)]
    fn is_absent(&self, word: HostWord<'_>) -> bool {
        word.cell.is_none()
    }

    #[inline(always)]
    fn view_stored<'a>(&'a self, word: HostWord<'a>) -> Option<View<'a>> {
        let meter = &word.generation.meter;
        let (_, value) = word.pair;
        // A frozen or damaged word is no valid value.
        let is_valid = word.cell.is_some() && meter.is_valid_value(value);
        is_valid.then_some(View {
            meter,
            value,
            size: self.rule.size(),
            is_converted: false,
        })
    }

    #[inline(always)]
    fn view_derived<'a>(&'a self, word: HostWord<'a>, now: u64) -> Option<View<'a>> {
        let meter = &word.generation.meter;
        let value = meter.get_idle_value(now);
        let view = View {
            meter,
            value,
            size: self.rule.size(),
            is_converted: false,
        };
        word.cell.is_none().then_some(view)
    }

    #[inline(always)]
    fn get_ring<'a>(_: HostWord<'a>) -> &'a [AtomicU64]
    where
        Self: 'a,
    {
        &[]
    }

    #[inline(always)]
    fn view_for_settlement<'a>(
        &'a self,
        word: HostWord<'a>,
        now: u64,
        reset_number: u64,
    ) -> Option<View<'a>> {
        // A reset marker is in the rest of a record.
        if !word.is_inline || self.file.get_unmarked_reset_number() > reset_number {
            return None;
        }
        self.view(word, now)
    }

    #[inline(always)]
    fn prepare_swap<'a>(&'a self, word: HostWord<'a>, next_value: u64) -> Option<CellSwap<'a>> {
        Some(CellSwap {
            cell: word.cell?,
            old_pair: word.pair,
            new_value: next_value,
        })
    }

    #[inline(always)]
    fn commit_swap(swap: CellSwap<'_>) -> bool {
        swap.cell
            .compare_and_swap(swap.old_pair, (swap.old_pair.0, swap.new_value))
    }

    /// Always true: this store exposes no ring entries, and the word was read atomically.
    #[inline(always)]
    fn is_current(&self, _: HostWord<'_>) -> bool {
        true
    }
}

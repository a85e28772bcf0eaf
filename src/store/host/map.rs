//! A lock-free map of a fixed size, from keys to small records. The map is independent of the
//! rate-limiting algorithms.
//!
//! **States.** A slot is a cell. Its tag has 40 bits of the key, the record's label, and one of
//! four kinds:
//!
//! | Kind | Its value |
//! |---|---|
//! | Free | Nothing. A slot that was never used ends a search |
//! | Inserting | The time at which the key claimed the slot |
//! | Inline | The record's one word |
//! | Wide | The tag of the record's [body](super::bodies) |
//!
//! A new key takes a slot that is free, or whose record is idle. Tag and value are swapped
//! together, so a thread that was delayed cannot write to a slot that has been reused for another
//! key. A body's first word is swapped in place, and is *frozen* before its slot is given another
//! record.
//!
//! **Invariant.** A key has a record in at most one slot. An insert first claims a slot as
//! *inserting*. The key gets its record only from a thread that has then searched all the key's
//! other slots, found no record, and freed any other inserting slot. A fence precedes that search,
//! so of two concurrent inserts, at least one observes the other.
//!
//! **Linearisation.** A change takes effect at its swap of the slot, or of the first word.
//!
//! In a resized file, a key may instead have a slot in the map's [archive](super::archive).
//!
//! **Progress.** Lock-free. Any thread may finish an insert or replace a frozen record, and all
//! prefer a key's earliest slot.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::{ptr, slice};

use super::archive::Archive;
use super::bodies::{self, Bodies, Words};
use super::header::raise_time_watermark;
use super::memory::{Cell, Pair};
use crate::store::CounterError;
use crate::sync::{Relaxed, SeqCst, fence, hint, select_size};

/// The slots in a cache line.
pub(super) const SLOTS_PER_LINE: usize = select_size(4, 1);
/// The number of cache lines that a key may be in. At `max_keys`, a few new keys in 100,000 find
/// all their slots in use.
pub(super) const MAX_PROBES: usize = select_size(8, 2);

const KIND_MASK: u64 = 3;
const INSERTING: u64 = 1;
const INLINE: u64 = 2;
const WIDE: u64 = 3;
/// The contents of a freed slot. The tag's kind is free, but the tag is not 0, so it does not end a
/// search.
pub(super) const FREED: Pair = (4, 0);
pub(super) const LABEL_COUNT: u64 = 1 << 22;
pub(super) const KEY_SHIFT: u32 = 24;
const FROZEN: u64 = 1 << 63;
/// An idle record keeps its slot this long while there are others, so that busy keys under a
/// generous rule do not evict each other. An insert that is older than this has been abandoned.
const GRACE_NANOS: u64 = 1_000_000_000;

#[derive(Clone, Copy)]
pub(super) struct Map<'a> {
    pub(super) lines: &'a [[Cell; SLOTS_PER_LINE]],
    /// The cells of the map's [`Archive`] in the file.
    pub(super) archive: &'a Range<usize>,
    pub(super) bodies: Bodies<'a>,
}

/// A snapshot of a key's slot and of its record's first word.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    key: u64,
    slot: Option<(&'a Cell, Pair)>,
    /// The record's first word, as it is stored.
    first: Option<u64>,
}

#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub(super) label: u64,
    /// The first word, which is below 2^63.
    pub(super) first: u64,
    pub(super) rest: &'a [u64],
    /// The time until which the record must be retained. Ignored if `rest` is empty.
    pub(super) expires_at: u64,
}

/// How many of a map's slots are in use, as fractions of a sample.
pub(super) struct UsageSample {
    pub(super) used_share: f64,
    /// The share that is in use with the requested label.
    pub(super) label_share: f64,
}

fn get_label(tag: u64) -> u64 {
    (tag >> 2) % LABEL_COUNT
}

/// Returns whether a slot with `tag` has a record or an insert with the low 40 bits of `key`.
#[inline(always)]
pub(super) fn has_key(tag: u64, key: u64) -> bool {
    tag & KIND_MASK != 0 && (tag ^ key << KEY_SHIFT) >> KEY_SHIFT == 0
}

#[inline(always)]
fn make_tag(key: u64, label: u64, kind: u64) -> u64 {
    key << KEY_SHIFT | label << 2 | kind
}

impl Entry<'_> {
    pub(super) fn is_absent(self) -> bool {
        self.slot.is_none()
    }

    pub(super) fn is_inserting(self) -> bool {
        self.slot
            .is_some_and(|(_, (tag, _))| tag & KIND_MASK == INSERTING)
    }

    /// Returns whether `other`, a later reading of the key, is of the same record with the same
    /// first word.
    pub(super) fn is_same_as(self, other: Self) -> bool {
        let get_identity = |entry: Self| {
            (
                entry.slot.map(|(slot, pair)| (ptr::from_ref(slot), pair)),
                entry.first,
            )
        };
        get_identity(self) == get_identity(other)
    }

    /// Returns the record's label and first word, or `None` if the key has no readable record.
    pub(super) fn get_label_and_word(self) -> Option<(u64, u64)> {
        Some((get_label(self.slot?.1.0), self.first? & !FROZEN))
    }

    fn get_body_tag(self) -> Option<u64> {
        self.slot
            .and_then(|(_, (tag, value))| (tag & KIND_MASK == WIDE).then_some(value))
    }

    /// Returns the expiry time of the record's body, or 0 if there is no body.
    pub(super) fn get_expiry_time(self) -> u64 {
        self.get_body_tag().map_or(0, bodies::get_expiry_time)
    }

    /// Returns whether the body is missing before its expiry time, as can happen after a power cut.
    /// `now` must have been read after the entry.
    pub(super) fn is_damaged(self, now: u64) -> bool {
        self.first.is_none() && now < self.get_expiry_time()
    }
}

/// Returns which of `line_count` lines a `probe` for `key` reads. Each probe advances by the same
/// odd stride, which is derived from the key bits in the tag.
#[inline(always)]
pub(super) fn get_line_index(key: u64, probe: usize, line_count: usize) -> usize {
    let hash = key.wrapping_add((probe as u64).wrapping_mul(key << KEY_SHIFT | 1));
    ((u128::from(hash) * line_count as u128) >> 64) as usize
}

impl<'a> Map<'a> {
    #[inline(always)]
    fn get_archive_cells(self) -> &'a [Cell] {
        let cells = self.bodies.memory.get(self.archive.clone());
        cells.unwrap_or_default()
    }

    #[inline(always)]
    pub(super) fn get_archive(self) -> Archive<'a> {
        Archive::new(self.get_archive_cells())
    }

    /// Returns this map, or if `key` is archived, a map of only the line that has its slot.
    #[inline(always)]
    fn select_lines(self, key: u64) -> Self {
        if self.archive.is_empty() {
            return self;
        }
        std::hint::cold_path();
        match self.get_archive().find_line(key) {
            Some(line) => Self {
                lines: slice::from_ref(line),
                ..self
            },
            None => self,
        }
    }

    #[inline(always)]
    fn get_line(self, key: u64, probe: usize) -> Option<&'a [Cell; SLOTS_PER_LINE]> {
        let index = get_line_index(key, probe, self.lines.len());
        // Under loom, keys must collide.
        self.lines
            .get(if cfg!(limitry_loom) && self.lines.len() == MAX_PROBES {
                probe
            } else {
                index
            })
    }

    /// Iterates over the slots that hold `key`, in probe order, each with the contents that were
    /// read.
    fn iter_key_slots(self, key: u64) -> impl Iterator<Item = (&'a Cell, Pair)> {
        let map = self.select_lines(key);
        let matches_key = move |tag: u64| has_key(tag, key);
        let slots = (0..MAX_PROBES)
            .filter_map(move |probe| map.get_line(key, probe))
            .flatten();
        let tagged = slots
            .map(|slot| (slot, slot.load_tag()))
            .take_while(|&(_, tag)| tag != 0);
        tagged
            .filter(move |&(_, tag)| matches_key(tag))
            .map(|(slot, _)| (slot, slot.load()))
            .filter(move |&(_, (tag, _))| matches_key(tag))
    }

    /// Returns whether `key` has a slot.
    #[inline(never)]
    pub(super) fn contains(self, key: u64) -> bool {
        self.iter_key_slots(key).next().is_some()
    }

    /// Returns the cell with the first word of the record of `key` with `label`, the cell's
    /// contents, and whether the record is inline. A body is read only if `may_be_wide`, and the
    /// word may then be frozen. The archive is not searched.
    #[inline(always)]
    pub(super) fn find(
        self,
        key: u64,
        label: u64,
        may_be_wide: bool,
    ) -> Option<(&'a Cell, Pair, bool)> {
        let wide_tag = make_tag(key, label, WIDE);
        let mut probe = 0;
        loop {
            let line = self.get_line(key, probe)?;
            // Which slot matches is random, so this has no branch.
            let mut slot = &line[SLOTS_PER_LINE - 1];
            for other in &line[..SLOTS_PER_LINE - 1] {
                slot = select_unpredictable(other.load_tag() | 1 == wide_tag, other, slot);
            }
            let pair = slot.load();
            if pair.0 == make_tag(key, label, INLINE) {
                return Some((slot, pair, true));
            }
            if pair.0 == wide_tag && may_be_wide {
                let cell = self.bodies.get_first_cell(pair.1)?;
                let first = cell.load();
                return if first.0 == pair.1 {
                    Some((cell, first, false))
                } else {
                    None
                };
            }
            probe += 1;
            if pair.0 == 0 || probe == MAX_PROBES {
                return None;
            }
        }
    }

    /// [`find`](Self::find) for a key that may be in the archive.
    #[inline(always)]
    pub(super) fn find_archived(
        self,
        key: u64,
        label: u64,
        may_be_wide: bool,
    ) -> Option<(&'a Cell, Pair, bool)> {
        let lines = slice::from_ref(self.get_archive().find_line(key)?);
        Self { lines, ..self }.find(key, label, may_be_wide)
    }

    /// Reads the record of `key`, and fills `rest` with its words after the first.
    pub(super) fn read(self, key: u64, rest: &mut Words) -> Entry<'a> {
        loop {
            rest.clear();
            let found = self.iter_key_slots(key).next();
            let first = match found {
                None => None,
                Some((_, (tag, value))) if tag & KIND_MASK == INLINE => Some(value),
                Some((slot, pair)) if pair.0 & KIND_MASK == WIDE => {
                    match self.bodies.read(pair.1, rest) {
                        // Body numbers wrap around, so another key's body may have had the same tag
                        // since.
                        _ if slot.load() != pair => continue,
                        None => {
                            rest.clear();
                            None
                        }
                        first => first,
                    }
                }
                Some(inserting) if self.is_only_slot(key, inserting) => None,
                Some(_) => continue,
            };
            return Entry {
                key,
                slot: found,
                first,
            };
        }
    }

    /// Reads the record in `slot`, if it has a body that is complete. The entry can be committed,
    /// but has only a part of its key.
    pub(super) fn read_wide_slot(self, slot: &'a Cell, rest: &mut Words) -> Option<Entry<'a>> {
        rest.clear();
        let pair = Some(slot.load()).filter(|pair| pair.0 & KIND_MASK == WIDE)?;
        let first = self.bodies.read(pair.1, rest)?;
        (slot.load() == pair).then_some(Entry {
            key: pair.0 >> KEY_SHIFT,
            slot: Some((slot, pair)),
            first: Some(first),
        })
    }

    /// Returns whether `own`, an inserting slot with the contents `pair`, is the only slot of
    /// `key`. If the key has another slot, this frees one of the two.
    fn is_only_slot(self, key: u64, (own, pair): (&Cell, Pair)) -> bool {
        fence(SeqCst);
        let mut is_earlier = true;
        let other = self.iter_key_slots(key).find(|&(slot, _)| {
            is_earlier &= !ptr::eq(slot, own);
            !ptr::eq(slot, own)
        });
        match other {
            None => return true,
            Some((slot, other)) if other.0 & KIND_MASK == INSERTING && !is_earlier => {
                slot.compare_and_swap(other, FREED)
            }
            Some(_) => own.compare_and_swap(pair, FREED),
        };
        false
    }

    /// Returns whether `key` is still absent, after a swap of another cell that a concurrent insert
    /// of `key` must observe.
    pub(super) fn is_still_absent(self, key: u64) -> bool {
        // Pairs with the fence in `is_only_slot`.
        fence(SeqCst);
        !self.contains(key)
    }

    /// Returns whether a slot with `tag` and `value` may be reused at `time`. `is_idle` evaluates
    /// an inline record from its label, its word and the time.
    fn is_vacant((tag, value): Pair, time: u64, is_idle: &impl Fn(u64, u64, u64) -> bool) -> bool {
        match tag & KIND_MASK {
            INSERTING => value.abs_diff(time) >= 2 * GRACE_NANOS,
            INLINE => is_idle(get_label(tag), value, time),
            WIDE => bodies::get_expiry_time(value) <= time,
            _ => true,
        }
    }

    /// Returns whether a slot with the contents `pair` has a record that is not idle at `time`.
    pub(super) fn has_record_in_use(
        pair: Pair,
        time: u64,
        is_idle: &impl Fn(u64, u64, u64) -> bool,
    ) -> bool {
        pair.0 & KIND_MASK != INSERTING && !Self::is_vacant(pair, time, is_idle)
    }

    /// Returns a slot that `key` may claim, with its contents. A slot that has been vacant for less
    /// than `GRACE_NANOS` is returned only if there is no other.
    fn find_vacant_slot(
        self,
        key: u64,
        now: u64,
        is_idle: &impl Fn(u64, u64, u64) -> bool,
    ) -> Option<(&'a Cell, Pair)> {
        let mut recently_vacant = None;
        for line in (0..MAX_PROBES).filter_map(|probe| self.get_line(key, probe)) {
            for slot in line {
                let pair = slot.load();
                if pair.0 & KIND_MASK == 0 {
                    return Some((slot, pair));
                }
            }
            for slot in line {
                let pair = slot.load();
                if !Self::is_vacant(pair, now, is_idle) {
                    continue;
                }
                if Self::is_vacant(pair, now.saturating_sub(GRACE_NANOS), is_idle) {
                    return Some((slot, pair));
                }
                recently_vacant.get_or_insert((slot, pair));
            }
        }
        recently_vacant
    }

    /// Tries to claim a slot for the absent `key`. Returns `NoCapacity` if no slot is vacant, and
    /// otherwise `Raced`, since the caller must read the key again.
    pub(super) fn begin_insert(
        self,
        key: u64,
        now: u64,
        is_idle: impl Fn(u64, u64, u64) -> bool,
    ) -> CounterError {
        static INSERT_COUNT: hint::AtomicU64 = hint::AtomicU64::new(0);

        let Some((slot, old)) = self.find_vacant_slot(key, now, &is_idle) else {
            return CounterError::NoCapacity;
        };
        if old.0 & KIND_MASK != 0 {
            // The time is rounded up so that the header is seldom written.
            raise_time_watermark(
                self.bodies.memory,
                now.next_multiple_of(select_size(1_000_000, 1) as u64),
            );
        }
        // The label is a counter, so that a delayed thread cannot mistake this insert for an
        // earlier one.
        let label = INSERT_COUNT.fetch_add(1, Relaxed) % LABEL_COUNT;
        slot.compare_and_swap(old, (make_tag(key, label, INSERTING), now));
        CounterError::Raced
    }

    /// Calls [`commit`](Self::commit), or [`begin_insert`](Self::begin_insert) if the key is
    /// absent. `read` is the entry and its words after the first.
    pub(super) fn store(
        self,
        read: (Entry<'_>, &[u64]),
        record: Record<'_>,
        now: u64,
        is_idle: impl Fn(u64, u64, u64) -> bool,
    ) -> Result<(), CounterError> {
        let (entry, _) = read;
        if entry.is_absent() {
            Err(self.begin_insert(entry.key, now, is_idle))
        } else {
            self.commit(read, record, now)
        }
    }

    /// Replaces the record that was read as `entry` and `rest` with `record`. Fails with `Raced` if
    /// the record has changed or the key has no slot.
    pub(super) fn commit(
        self,
        (entry, rest): (Entry<'_>, &[u64]),
        record: Record<'_>,
        now: u64,
    ) -> Result<(), CounterError> {
        let Some((slot, old)) = entry.slot else {
            return Err(CounterError::Raced);
        };
        let to_result = |is_swapped: bool| {
            if is_swapped {
                Ok(())
            } else {
                Err(CounterError::Raced)
            }
        };
        let body = entry.get_body_tag().zip(entry.first);
        let swap_first = |(tag, word): Pair, next: u64| {
            self.bodies
                .get_first_cell(tag)
                .is_some_and(|cell| cell.compare_and_swap((tag, word), (tag, next)))
        };
        let is_only_first_word_changed = get_label(old.0) == record.label && rest == record.rest;
        if let Some(body @ (_, ..FROZEN)) = body
            && is_only_first_word_changed
            && record.expires_at.max(now) < entry.get_expiry_time()
        {
            return to_result(swap_first(body, record.first));
        }
        let new = match record.rest {
            [] => (make_tag(entry.key, record.label, INLINE), record.first),
            words => {
                let tag = self
                    .bodies
                    .write(record.first, words, record.expires_at, now);
                (
                    make_tag(entry.key, record.label, WIDE),
                    tag.ok_or(CounterError::NoCapacity)?,
                )
            }
        };
        let is_frozen =
            body.is_none_or(|body| body.1 >= FROZEN || swap_first(body, body.1 | FROZEN));
        let is_swapped = is_frozen && slot.compare_and_swap(old, new);
        match body {
            Some((tag, _)) if is_swapped => self.bodies.free(tag, rest.len()),
            _ if !is_swapped && !record.rest.is_empty() => {
                self.bodies.free(new.1, record.rest.len())
            }
            _ => {}
        }
        to_result(is_swapped)
    }

    /// Copies each record to the same slot of `target`, an empty map of the same size that no other
    /// thread uses. Each record is copied as it was at one moment, while other threads go on
    /// changing this map.
    pub(super) fn copy_to(self, target: Map<'_>, now: u64) {
        let mut rest = Words::new();
        let slots = self.lines.as_flattened().iter();
        let target_slots = target.lines.as_flattened().iter();
        for (slot, target_slot) in slots
            .chain(self.get_archive_cells())
            .zip(target_slots.chain(target.get_archive_cells()))
        {
            let copy = loop {
                let pair = slot.load();
                let entry = self
                    .read_wide_slot(slot, &mut rest)
                    .filter(|entry| now < entry.get_expiry_time());
                if let Some(
                    entry @ Entry {
                        slot: Some((_, (tag, old_body))),
                        first: Some(first),
                        ..
                    },
                ) = entry
                {
                    // With no space for its body, the record reads as damaged, and so as fully
                    // consumed.
                    let body = target.bodies.write(
                        first & !FROZEN,
                        &rest,
                        entry.get_expiry_time() - 1,
                        now,
                    );
                    break (tag, body.unwrap_or(old_body));
                }
                if pair.0 & KIND_MASK != WIDE || slot.load() == pair {
                    break pair;
                }
            };
            if copy.0 != 0 {
                target_slot.compare_and_swap((0, 0), copy);
            }
        }
    }

    /// Returns the share of the first `sample_size` slots that are in use, and the share that are
    /// in use with that `label`.
    pub(super) fn sample_usage(
        self,
        sample_size: usize,
        label: u64,
        now: u64,
        is_idle: impl Fn(u64, u64, u64) -> bool,
    ) -> UsageSample {
        let sample =
            self.lines[..self.lines.len().min(sample_size / SLOTS_PER_LINE)].as_flattened();
        let mut used_count = 0_u32;
        let mut label_count = 0_u32;
        for pair in sample
            .iter()
            .map(Cell::load)
            .filter(|&pair| !Self::is_vacant(pair, now, &is_idle))
        {
            used_count += 1;
            label_count += u32::from(get_label(pair.0) == label);
        }
        UsageSample {
            used_share: f64::from(used_count) / sample.len() as f64,
            label_share: f64::from(label_count) / sample.len() as f64,
        }
    }
}

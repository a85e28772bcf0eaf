//! Encodes and decodes a record: the words of a state that follow its value, in the layout that
//! every store uses. The layout is part of the host file's format 1.
//!
//! A state with only a value has no words. Otherwise the words are, in order:
//!
//! | Words | Present if |
//! |---|---|
//! | Flags: 1 for an excess, 2 for a reset marker, and 4 for each legacy range | Always |
//! | The excess's tokens as of the meter's creation, as the bits of an `f64`, and its decay | Flagged |
//! | The reset's number and expiry | Flagged |
//! | For each legacy range: its start and end values, and its vacant units | Flagged. They are read, and never written |
//! | A sliding window's past slices, each at least 2^62 | The window has past slices |
//! | A lock-out's extension: its extra shortfall, and the counter that caused it | Either is set |
//! | Another rule's extension: 0, the second until which usage is inherited, and the ranges | Any is set |
//!
//! A reader that does not support extensions ignores them: an extension's first two words are below
//! 2^62, and only a level has ranges.

use arrayvec::ArrayVec;

use super::excess::Excess;
use super::level::Queue;
use super::meter::Meter;
use super::meter::MeterKind;
use super::ranges::{CancelledRange, MAX_RANGES, RANGE_WORDS};
use super::sliding::{get_ring_slices, get_stored_slice};
use super::state::ResetMarker;
use super::state::State;
use super::value::MIN_VALUE;

const HAS_EXCESS: u64 = 1;
const HAS_RESET: u64 = 2;
/// The flags increase by this for each legacy range, which is stored as values.
const VALUE_RANGE: u64 = 4;
const MAX_VALUE_RANGES: u64 = 16;
const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// Seven words for the flags, the excess, the reset and the extension, plus the ranges. A ring
/// takes fewer words than [`MAX_RANGES`] ranges.
const MAX_RECORD_WORDS: usize = 7 + MAX_RANGES * RANGE_WORDS;

/// The words of a state that follow its value.
pub(crate) type RecordWords = ArrayVec<u64, MAX_RECORD_WORDS>;

impl State {
    /// Loads this state from `value` and the record `words` under `meter`, as of `now`. Returns
    /// `None` if `value` or `words` are damaged.
    pub(crate) fn read_record(
        &mut self,
        meter: &Meter,
        value: u64,
        words: &[u64],
        now: u64,
    ) -> Option<()> {
        if !meter.is_valid_value(value) {
            return None;
        }
        self.set_value(meter, value, now);
        let Some((&flags, mut words)) = words.split_first() else {
            return Some(());
        };
        if flags & HAS_EXCESS != 0 {
            let [tokens, decay] = take_words(&mut words)?;
            self.excess = Excess {
                tokens: f64::from_bits(tokens),
                decay,
            }
            .advance_stored(meter, value, now);
            if matches!(meter.kind, MeterKind::Level(_)) {
                // The excess now includes the idle time, which must not count a second time.
                self.value = value.max(meter.get_idle_value(now));
            }
        }
        if flags & HAS_RESET != 0 {
            let [number, expires_at] = take_words(&mut words)?;
            if now < expires_at {
                self.reset = ResetMarker { number, expires_at };
            }
        }
        for _ in 0..(flags / VALUE_RANGE).min(MAX_VALUE_RANGES) {
            self.read_value_range(take_words(&mut words)?);
        }
        while let [entry, rest @ ..] = words
            && *entry >= MIN_VALUE
        {
            if let Some(index) = (get_stored_slice(*entry) as usize).checked_rem(self.ring.len()) {
                self.ring[index] = *entry;
            }
            words = rest;
        }
        if meter.rule.is_lockout() {
            if let Some(extension) = take_words(&mut words).filter(|_| !self.is_empty()) {
                [self.extra_shortfall, self.cause_counter_id] = extension;
            }
        } else if let Some([_, inherited_until_second]) = take_words(&mut words) {
            let inherited_until = inherited_until_second.saturating_mul(NANOS_PER_SECOND);
            self.inherited_until = if now < inherited_until {
                inherited_until
            } else {
                0
            };
            for &range in words.as_chunks().0 {
                self.ranges
                    .push_stored(CancelledRange::from_words(range), now);
            }
        }
        Some(())
    }

    /// Adds a legacy range, which is stored as values. A range that still contains waiters has no
    /// equivalent, and is never refunded.
    fn read_value_range(&mut self, [start_value, end_value, vacant_units]: [u64; 3]) {
        let Meter {
            kind: MeterKind::Level(level),
            timeline,
            ..
        } = &self.meter
        else {
            return;
        };
        let is_valid =
            self.meter.is_valid_value(start_value) && self.meter.is_valid_value(end_value);
        if is_valid && end_value.checked_sub(start_value) == Some(vacant_units) {
            let queue = Queue { level, timeline };
            let start = queue.get_point(start_value);
            let end = queue.get_point(end_value);
            let range =
                CancelledRange::new(start, end, start_value, self.meter.get_idle_time(end_value));
            self.ranges.push_stored(range, self.now);
        }
    }

    /// Replaces `words` with this state's record.
    pub(crate) fn write_record(&self, words: &mut RecordWords) {
        words.clear();
        words.push(0);
        if self.has_excess() {
            words[0] |= HAS_EXCESS;
            words.extend([
                self.excess
                    .to_stored_tokens(&self.meter, self.now)
                    .to_bits(),
                self.excess.decay,
            ]);
        }
        if self.reset.number != 0 {
            words[0] |= HAS_RESET;
            words.extend([self.reset.number, self.reset.expires_at]);
        }
        let needed_slices = get_ring_slices(self.value);
        words.extend(
            self.ring
                .iter()
                .copied()
                .filter(|&entry| needed_slices.contains(&get_stored_slice(entry))),
        );
        let ranges = if self.ring.is_empty() {
            self.ranges.as_slice()
        } else {
            &[]
        };
        if self.extra_shortfall != 0 || self.cause_counter_id != 0 {
            words.extend([
                self.extra_shortfall.min(MIN_VALUE - 1),
                self.cause_counter_id,
            ]);
        } else if self.inherited_until != 0 || !ranges.is_empty() {
            words.extend([0, self.inherited_until.div_ceil(NANOS_PER_SECOND)]);
            words.extend(ranges.iter().flat_map(|range| range.to_words()));
        }
        if words[..] == [0] {
            words.clear();
        }
    }
}

/// Removes the first `N` of `words` and returns them.
fn take_words<const N: usize>(words: &mut &[u64]) -> Option<[u64; N]> {
    let (&first, rest) = words.split_first_chunk()?;
    *words = rest;
    Some(first)
}

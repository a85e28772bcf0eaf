//! A slot's word: two tags, and a value or a pointer.
//!
//! | With the tags `HELD` and not `FROZEN`, a word from | Is |
//! |---|---|
//! | 2^62 | A value under the generation's first meter, as it is |
//! | `RECORD_START` | The address of a [`Record`](super::record::Record) |
//! | `RECORD_START` + `index` × 2^54 | A value, minus 2^62, under the generation's meter with that index |

use crate::algorithm::{MAX_LEVEL_VALUE, MIN_VALUE};
use crate::sync::{AcqRel, AtomicU64, Relaxed, hint};

/// The word is final. The key has moved to a later array, or was dropped.
pub(super) const FROZEN: u64 = 1 << 63;
/// The key counts against `max_keys`. A released key keeps its value, so that a word never returns
/// to an earlier one with another meaning.
pub(super) const HELD: u64 = MIN_VALUE;
/// No value has been written. With [`FROZEN`], none ever will be.
pub(super) const UNSET: u64 = 0;

const INDEX_SHIFT: u32 = 54;
/// Every value under the first meter is below this.
pub(super) const RECORD_START: u64 = MAX_LEVEL_VALUE.next_multiple_of(1 << 20);
/// Every value under a later meter is below this.
pub(super) const MAX_INDEXED_VALUE: u64 = MIN_VALUE + (1 << INDEX_SHIFT);
/// The maximum number of meters that a generation has after its first.
pub(super) const MAX_METER_INDEX: usize = 30;

/// From here up, a word that is not held says that its key is *inserting*: it counts against
/// `max_keys`, and is to start from its overflow bucket.
const INSERTING: u64 = HELD - (1 << 32);
const _: () =
    assert!(RECORD_START - HELD + ((MAX_METER_INDEX as u64 + 1) << INDEX_SHIFT) <= INSERTING);

/// What a word that is set, and not inserting, holds.
#[derive(Clone, Copy)]
pub(super) enum Content {
    Value { meter_index: usize, value: u64 },
    Record { address: usize },
}

#[inline(always)]
pub(super) fn decode(word: u64) -> Content {
    let word = word & !FROZEN | HELD;
    let Some(offset) = word.checked_sub(RECORD_START) else {
        return Content::Value {
            meter_index: 0,
            value: word,
        };
    };
    match (offset >> INDEX_SHIFT) as usize {
        0 => Content::Record {
            address: offset as usize,
        },
        meter_index => Content::Value {
            meter_index,
            value: MIN_VALUE + offset % (1 << INDEX_SHIFT),
        },
    }
}

/// How the values under one of a generation's meters are stored as held words.
#[derive(Clone, Copy)]
pub(crate) struct Encoding {
    /// The word for `MIN_VALUE`.
    first_word: u64,
    /// How many values fit in a word.
    value_count: u64,
}

impl Encoding {
    #[inline(always)]
    pub(super) fn for_meter(meter_index: usize) -> Self {
        if meter_index == 0 {
            return Self {
                first_word: MIN_VALUE,
                value_count: RECORD_START - MIN_VALUE,
            };
        }
        let first_word = RECORD_START + ((meter_index as u64) << INDEX_SHIFT);
        Self {
            first_word,
            value_count: MAX_INDEXED_VALUE - MIN_VALUE,
        }
    }

    /// Returns the word for `value`, if it fits.
    #[inline(always)]
    pub(super) fn encode(self, value: u64) -> Option<u64> {
        let offset = value.wrapping_sub(MIN_VALUE);
        (offset < self.value_count).then(|| self.first_word + offset)
    }

    /// Returns the value in `word`, if that is held and is under this meter.
    #[inline(always)]
    pub(super) fn decode(self, word: u64) -> Option<u64> {
        let offset = word.wrapping_sub(self.first_word);
        (offset < self.value_count).then(|| MIN_VALUE + offset)
    }
}

/// Returns the held word for a record at `address`.
pub(super) fn encode_record(address: usize) -> u64 {
    assert!(
        (address as u64) < 1 << INDEX_SHIFT,
        "the record's address {address:#x} is above 2^54"
    );
    RECORD_START + address as u64
}

#[inline(always)]
pub(super) fn is_frozen(word: u64) -> bool {
    word & FROZEN != 0
}

/// Returns whether `word` is held and not frozen.
#[inline(always)]
pub(super) fn is_held(word: u64) -> bool {
    word.cast_signed() >= HELD.cast_signed()
}

/// Returns a word for a key that is inserting, which no stalled thread can mistake for an earlier
/// one.
pub(super) fn create_inserting_word() -> u64 {
    static SERIAL: hint::AtomicU64 = hint::AtomicU64::new(0);
    INSERTING | u64::from(SERIAL.fetch_add(1, Relaxed) as u32)
}

#[inline(always)]
pub(super) fn is_inserting(word: u64) -> bool {
    (INSERTING..HELD).contains(&word)
}

/// Returns whether `word`, frozen or not, holds a value or a record.
#[inline(always)]
pub(super) fn has_content(word: u64) -> bool {
    word & !FROZEN != UNSET && !is_inserting(word & !FROZEN)
}

/// Returns whether the key of a `word` that is not frozen counts against `max_keys`.
pub(super) fn is_counted(word: u64) -> bool {
    is_held(word) || is_inserting(word)
}

/// Replaces `word`, unless it has changed, with `next`. The release publishes the ring and any
/// record to the acquiring loads of the word.
#[inline(always)]
pub(super) fn compare_and_swap(state: &AtomicU64, word: u64, next: u64) -> bool {
    debug_assert!(next & !HELD != UNSET && !is_frozen(next));
    state.compare_exchange(word, next, AcqRel, Relaxed).is_ok()
}

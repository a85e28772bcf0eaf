//! The records that a map had when its file was [resized](super::resize).
//!
//! A slot stores 40 bits of its key, and the other 24 select its line. So a record's line in a map of
//! another size cannot be computed. An archive instead indexes each record by the 40 bits, and stores
//! its *origin*: the line that the record had, and that map's line count. A key owns an archived slot
//! if it has those 40 bits and probes that line, which is the test that the old map made.
//!
//! An archive is an array of buckets, searched linearly. A bucket is a line of slots followed by a
//! line with their origins.
//!
//! **Invariant.** No key is added to an archive or removed from it while its file is open. So every
//! thread finds the same slot for a key, and changes that slot as it would any other.

use super::map::{FREED, KEY_SHIFT, MAX_PROBES, SLOTS_PER_LINE, get_line_index, has_key};
use super::memory::{Cell, Pair};

type Line = [Cell; SLOTS_PER_LINE];

/// The line of a map in which a record was first stored.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) line_index: usize,
    pub(super) line_count: usize,
}

impl Origin {
    /// The tag's kind is free, so code that scans an archive's cells as slots skips the origins.
    fn encode(self) -> Pair {
        ((self.line_count as u64) << 2, self.line_index as u64)
    }

    #[inline(always)]
    fn decode((tag, value): Pair) -> Self {
        Self {
            line_index: value as usize,
            line_count: (tag >> 2) as usize,
        }
    }

    #[inline(always)]
    fn is_probed_by(self, key: u64) -> bool {
        (0..MAX_PROBES).any(|probe| get_line_index(key, probe, self.line_count) == self.line_index)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Archive<'a> {
    buckets: &'a [[Line; 2]],
}

impl<'a> Archive<'a> {
    #[inline(always)]
    pub(super) fn new(cells: &'a [Cell]) -> Self {
        Self {
            buckets: cells.as_chunks().0.as_chunks().0,
        }
    }

    /// Returns how many lines an archive of `record_count` records has. Two thirds of its slots are
    /// then in use.
    pub(super) fn get_line_count(record_count: usize) -> usize {
        match record_count {
            0 => 0,
            _ => 2 * ((record_count * 3 / 2).div_ceil(SLOTS_PER_LINE) + 1),
        }
    }

    /// Iterates over every bucket, from the one that the low 40 bits of `key` select.
    #[inline(always)]
    fn iter_buckets(self, key: u64) -> impl Iterator<Item = &'a [Line; 2]> {
        // 2^64 over the golden ratio spreads similar keys evenly.
        let hash = (key << KEY_SHIFT >> KEY_SHIFT).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let start = get_line_index(hash, 0, self.buckets.len());
        let (before, from) = self.buckets.split_at_checked(start).unwrap_or_default();
        from.iter().chain(before)
    }

    /// Returns the line with the slot of `key`, if the key is archived. No other slot of that line
    /// has the key's 40 bits.
    #[inline(never)]
    pub(super) fn find_line(self, key: u64) -> Option<&'a Line> {
        for [slots, origins] in self.iter_buckets(key) {
            for (slot, origin) in slots.iter().zip(origins) {
                let tag = slot.load_tag();
                if tag == 0 {
                    return None;
                }
                if has_key(tag, key) && Origin::decode(origin.load()).is_probed_by(key) {
                    return Some(slots);
                }
            }
        }
        None
    }

    /// Iterates over every slot, with its origin.
    pub(super) fn iter_slots(self) -> impl Iterator<Item = (&'a Cell, Origin)> {
        self.buckets.iter().flat_map(|[slots, origins]| {
            let origins = origins.iter().map(|origin| Origin::decode(origin.load()));
            slots.iter().zip(origins)
        })
    }

    /// Adds a slot with the contents `record`, to an archive that no other thread uses. Returns false
    /// if the archive is full.
    pub(super) fn insert(self, record: Pair, origin: Origin) -> bool {
        let key = record.0 >> KEY_SHIFT;
        for [slots, origins] in self.iter_buckets(key) {
            let has_same_bits = slots.iter().any(|slot| has_key(slot.load_tag(), key));
            for (slot, origin_cell) in slots.iter().zip(origins) {
                if has_same_bits {
                    // The record needs another line, and an unused slot would end its search here.
                    slot.compare_and_swap((0, 0), FREED);
                } else if slot.compare_and_swap((0, 0), record) {
                    return origin_cell.compare_and_swap((0, 0), origin.encode());
                }
            }
        }
        false
    }
}

#[cfg(all(test, not(limitry_loom)))]
mod tests {
    use super::*;
    use crate::store::host::memory::Memory;

    #[test]
    fn keys_with_the_same_stored_bits_keep_their_own_slots() {
        let line_count = 1 << 20;
        let keys = [0x1111_1100_0000_0007_u64, 0x8765_4300_0000_0007];
        let memory = Memory::map_anonymous(Archive::get_line_count(20) * SLOTS_PER_LINE).unwrap();
        let archive = Archive::new(&memory);
        for (probe, key) in keys.into_iter().enumerate() {
            let origin = Origin {
                line_index: get_line_index(key, probe, line_count),
                line_count,
            };
            assert!(archive.insert((key << KEY_SHIFT | 2, key), origin));
        }
        for key in keys {
            let slots = archive.find_line(key).unwrap().iter().map(Cell::load);
            let values: Vec<_> = slots.filter(|&(tag, _)| has_key(tag, key)).collect();
            assert_eq!(values, [(key << KEY_SHIFT | 2, key)]);
        }
        assert!(archive.find_line(0x4444_4400_0000_0007).is_none());
    }
}

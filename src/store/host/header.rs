//! The header of a host file: the indexes of its cells, and the updates of its counters.
//!
//! | Cell | Tag | Value |
//! |---|---|---|
//! | 0 | `limitry\0` | The format version, plus 2^32 for a manual clock |
//! | 1 | The first half of the hashing seed | The second half |
//! | 2 | A checksum of the format, the seed and `max_keys` | `max_keys` |
//! | 3 | A checksum of the value and the boot ID | The file's time minus the time since that boot |
//! | 4 | A checksum | The high-water mark of the file's time |
//! | 5 | 0 | The count of allocated generation numbers and lease holder IDs |
//! | 6 | 0 | The number of the last reset whose marker could not be stored |
//! | 7 | A checksum | The wall clock's [skew](super::skew) |
//! | 8 | 0 | The count of allocated serial numbers |
//! | 9 to 11 | In format 2, the six numbers of a [`ResizedLayout`](super::layout::ResizedLayout), which cell 2's checksum covers too | |
//! | 13 | A bit for each limit that has had a [pause](super::pauses) | 0 |
//! | 14 | 0 | The count of processes that have used the [statistics](super::statistics) |
//! | 15 | 0 | The count of [resets of a whole limit](super::limit_reset) |

use siphasher::sip::SipHasher13;

use super::memory::{Cell, Memory};
use crate::sync::select_size;

pub(super) const TIME_WATERMARK_CELL: usize = 4;
pub(super) const GENERATION_COUNT_CELL: usize = 5;
pub(super) const UNMARKED_RESET_CELL: usize = 6;
pub(super) const SKEW_CELL: usize = 7;
/// The serial counter is written often, so it has a cache line of its own.
pub(super) const SERIAL_COUNT_CELL: usize = 8;
/// Every check reads this cell, so it is not on the cache line of the serial counter.
pub(super) const PAUSED_LIMITS_CELL: usize = select_size(13, 9);
pub(super) const PROCESS_COUNT_CELL: usize = 14;
pub(super) const LIMIT_RESET_COUNT_CELL: usize = select_size(15, 1);
pub(super) const HEADER_CELL_COUNT: usize = select_size(16, 10);

/// Returns a checksum of `words`, for detecting a damaged header. The checksum is never 0.
pub(super) fn compute_checksum(words: &[u64]) -> u64 {
    let chain = |checksum: u64, word: &u64| {
        SipHasher13::new_with_keys(checksum, 0).hash(&word.to_le_bytes())
    };
    words.iter().fold(0, chain) | 1
}

/// Increments the value of `cell`, and returns the previous value.
pub(super) fn fetch_increment(cell: &Cell) -> u64 {
    // Loom would explore the counter's interleavings as if they were part of the protocol.
    #[cfg(limitry_loom)]
    return cell.fetch_increment();
    #[cfg(not(limitry_loom))]
    loop {
        let old = cell.load();
        if cell.compare_and_swap(old, (0, old.1.wrapping_add(1))) {
            return old.1;
        }
    }
}

/// Makes the value of a `cell` whose tag is 0 at least `min_value`.
pub(super) fn raise_value(cell: &Cell, min_value: u64) {
    loop {
        let old = cell.load();
        if old.1 >= min_value || cell.compare_and_swap(old, (0, min_value)) {
            return;
        }
    }
}

/// Raises the high-water mark of the file's time to `now`. After a reboot, the file's time resumes
/// at or after that mark, so a key that was dropped as idle cannot consume tokens again at an
/// earlier time.
pub(super) fn raise_time_watermark(memory: &Memory, now: u64) {
    let cell = &memory[TIME_WATERMARK_CELL];
    loop {
        let old = cell.load();
        if old.1 >= now || cell.compare_and_swap(old, (compute_checksum(&[now]), now)) {
            return;
        }
    }
}

//! Keeps fixed windows aligned to the wall clock, after that has been corrected.
//!
//! The file's time never steps, since a step would refill buckets. Its header has the *skew*: the
//! wall clock minus the file's time, in whole seconds. Each generation of a fixed window keeps the
//! skew that it began with. A new skew begins new generations, and keys are converted to those with
//! their usage, as after a change of rule.

use super::file::HostFile;

use super::header::{SKEW_CELL, compute_checksum};
use super::memory::Pair;
use crate::rule::Algorithm;
use crate::{Rule, clock};

const SECOND_NANOS: i128 = 1_000_000_000;
/// 142 years, in nanoseconds. A record's word has a skew plus this, which keeps it from 0 to 2^63.
pub(super) const MAX_SKEW_NANOS: i64 = 4_500_000_000_000_000_000;
/// Two clocks that are read further apart than this are read again.
const MAX_READING_NANOS: u64 = 100_000_000;

/// Returns the skew in the header's cell, in nanoseconds. It is 0 if the cell is unset or damaged.
pub(super) fn decode_skew((checksum, word): Pair) -> i64 {
    if checksum == compute_checksum(&[word]) {
        word.cast_signed().clamp(-MAX_SKEW_NANOS, MAX_SKEW_NANOS)
    } else {
        0
    }
}

impl HostFile {
    /// Returns the skew that a generation of `rule` must have now.
    pub(super) fn get_skew(&self, rule: Rule) -> i64 {
        let is_fixed_window = matches!(rule.algorithm, Algorithm::FixedWindow { .. });
        if self.has_real_clock && is_fixed_window {
            decode_skew(self.memory[SKEW_CELL].load())
        } else {
            0
        }
    }

    /// Stores the wall clock's skew, if the stored one is wrong by more than a second.
    pub(crate) fn correct_skew(&self) {
        if self.has_real_clock && self.clock.get_manual_time().is_none() {
            self.store_skew(clock::read_wall_time);
        }
    }

    /// [`correct_skew`](Self::correct_skew) for the wall clock that `read_wall_time` reads.
    pub(super) fn store_skew(&self, read_wall_time: impl Fn() -> u64) {
        loop {
            let old = self.memory[SKEW_CELL].load();
            let before = self.now();
            let wall_time = read_wall_time();
            let after = self.now();
            if after.abs_diff(before) > MAX_READING_NANOS {
                continue;
            }
            let measured = (i128::from(wall_time) - i128::from(after))
                .clamp((-MAX_SKEW_NANOS).into(), MAX_SKEW_NANOS.into());
            let word =
                ((measured + SECOND_NANOS / 2).div_euclid(SECOND_NANOS) * SECOND_NANOS) as u64;
            if (measured - i128::from(decode_skew(old))).abs() <= SECOND_NANOS {
                return;
            }
            // The next iteration verifies the new skew: the wall clock may have stepped back, and
            // another process found `old` accurate.
            self.memory[SKEW_CELL].compare_and_swap(old, (compute_checksum(&[word]), word));
        }
    }
}

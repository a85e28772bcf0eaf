//! A limit's [pauses](crate::engine::pause) in a host file.
//!
//! A cell of the header has a bit for each limit that has ever had a pause, chosen by a hash of its
//! name. So the calls of other limits need not look for one. The bit is set before the pause is
//! stored, so a call that starts after a pause has returned finds both.

use std::sync::Arc;

use super::counter::HostCounter;
use super::file::HostFile;
use super::header::PAUSED_LIMITS_CELL;
use crate::{Key, Rule};

pub(crate) struct HostPauses {
    file: Arc<HostFile>,
    limit_bit: u64,
    counter: HostCounter,
}

impl HostPauses {
    /// Returns the pauses of the limit `name`, which are stored under the lock-out `rule`.
    pub(super) fn new(file: &Arc<HostFile>, name: &str, rule: Rule, reset_salt: u64) -> Self {
        let limit_hash = file.hash_to_map_key(Key::Bytes(name.as_bytes()));
        let placement = file
            .create_pause_placement(limit_hash, rule)
            .after_reset(reset_salt);
        Self {
            file: file.clone(),
            limit_bit: 1 << ((limit_hash >> 8) % 64),
            counter: HostCounter::new(file.clone(), rule, placement, None),
        }
    }

    /// Returns the counter, unless no process has ever paused a key of the limit.
    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&HostCounter> {
        let limit_bits = self.file.memory.get(PAUSED_LIMITS_CELL)?.load_tag();
        (limit_bits & self.limit_bit != 0).then_some(&self.counter)
    }

    /// See [`HostFile::has_unapplied_reset`]. Its cell shares a cache line with that of the pauses.
    #[inline(always)]
    pub(crate) fn has_unapplied_reset(&self) -> bool {
        self.file.has_unapplied_reset()
    }

    /// Makes every process look for the limit's pauses from now on, and returns the counter.
    pub(crate) fn activate(&self) -> &HostCounter {
        let cell = &self.file.memory[PAUSED_LIMITS_CELL];
        loop {
            let old @ (limit_bits, _) = cell.load();
            if limit_bits & self.limit_bit != 0
                || cell.compare_and_swap(old, (limit_bits | self.limit_bit, 0))
            {
                return &self.counter;
            }
        }
    }
}

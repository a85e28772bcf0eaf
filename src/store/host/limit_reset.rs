//! Resets every key of one limit.
//!
//! A record does not say which limit it belongs to, so a limit's records cannot be found and cleared.
//! Instead the region of names has a count of the limit's resets, from which each of the limit's
//! salts is derived. After a reset, the limit reads its records at new salts, and the old ones keep
//! their slots until they are idle. Permits are not usage, so their salt stays.
//!
//! The header counts the resets of all limits. It is incremented last, and every call compares it
//! with the total that its process has applied. So a process's first call after a reset loads the limit
//! again, and finds the limit's new count.

use super::file::HostFile;
use super::header::{LIMIT_RESET_COUNT_CELL, fetch_increment};
use super::map::{Entry, Record};
use crate::Key;
use crate::store::CounterError;
use crate::sync::Relaxed;

impl HostFile {
    fn get_reset_record_key(&self, name: &str) -> u64 {
        self.hash_to_map_key(Key::Bytes(format!("resets of {name}").as_bytes()))
    }

    /// Returns what is XORed into each salt of the limit `name`, which is 0 before its first reset.
    pub(super) fn read_reset_salt(&self, name: &str) -> u64 {
        let record = self.read_named_record(self.get_name_map(), self.get_reset_record_key(name));
        record.map_or(0, |(_, reset_count)| {
            self.hash_to_map_key(Key::Bytes(format!("reset {reset_count}").as_bytes()))
        })
    }

    /// Returns how many times any limit has been reset.
    #[inline(always)]
    pub(crate) fn get_limit_reset_count(&self) -> u64 {
        let cell = self.memory.get(LIMIT_RESET_COUNT_CELL);
        cell.map_or(0, |cell| cell.load().1)
    }

    /// Returns whether a limit has been reset since this process last looked for such limits.
    #[inline(always)]
    pub(crate) fn has_unapplied_reset(&self) -> bool {
        self.get_limit_reset_count() != self.applied_reset_count.load(Relaxed)
    }

    /// Resets the limit `name`, for each process that loads it from now on. Fails if the region of
    /// names is full.
    pub(crate) fn reset_limit(&self, name: &str) -> Result<(), CounterError> {
        let increment = |entry: Entry<'_>| {
            let reset_count = entry.get_label_and_word().map_or(0, |(_, word)| word);
            Some(Record {
                label: 0,
                first: (reset_count + 1) & u64::MAX >> 1,
                rest: &[],
                expires_at: 0,
            })
        };
        let key = self.get_reset_record_key(name);
        self.update_named_record(self.get_name_map(), key, increment)?;
        fetch_increment(&self.memory[LIMIT_RESET_COUNT_CELL]);
        self.flush_catalog();
        Ok(())
    }
}

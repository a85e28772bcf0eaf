//! Overflow buckets, which the keys that find no slot in a full table share.
//!
//! A key's hash selects one of its shard's overflow buckets. Each bucket is a slot like any other,
//! but is never held, so it is stored only while it has something in use and does not count against
//! `max_keys`. A shard has none until one is first needed, and gets them by a rebuild, which fails
//! any insert that began without looking at them.
//!
//! **Invariant.** All of a key's usage is in its own word if that is held, and otherwise in its
//! overflow bucket. So a key takes its slot in two steps: it is marked as *inserting*, and only
//! then is its overflow bucket read and copied to its word. A thread that charges an overflow
//! bucket reads the key again afterwards, and rolls the charge back if the key has changed. With a
//! fence on each side, one of the two sees the other.
//!
//! **Progress.** Lock-free. Any thread that finds a key inserting may take the second step.

use super::array::{Probe, to_stored};
use super::map::Entry;
use super::word::{self, UNSET};
use super::{MAX_SHARDS, Table};
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::store::CounterError;
use crate::sync::{Acquire, Relaxed, SeqCst, fence, select_size};

/// The low half of an overflow bucket's fingerprint. A key that has it by chance is only slower,
/// and not counted.
const BUCKET_MARKER: u32 = 0x5a7e_a110;
/// There is an overflow bucket for this many of `max_keys`, within the bounds below for each shard.
const KEYS_PER_BUCKET: usize = 4;
const MIN_BUCKETS: usize = select_size(16, 1);
const MAX_BUCKETS: usize = select_size(1 << 14, 1);

pub(super) fn is_overflow_bucket(key: KeyHash) -> bool {
    key.fingerprint() as u32 == BUCKET_MARKER
}

impl Entry<'_> {
    /// Returns the key's overflow bucket, if its shard has any.
    pub(super) fn get_overflow_bucket(&self) -> Option<KeyHash> {
        let bucket_count = self.position?.0.overflow_buckets as u64;
        if bucket_count == 0 || is_overflow_bucket(self.key) {
            return None;
        }
        let bucket_index =
            ((u128::from(self.key.fingerprint()) * u128::from(bucket_count)) >> 64) as u32;
        // An odd factor spreads the numbers over the array, and keeps them apart.
        let fingerprint =
            u64::from(bucket_index.wrapping_mul(0x9e37_79b9)) << 32 | u64::from(BUCKET_MARKER);
        Some(KeyHash::new(self.key.shard() as u8, fingerprint))
    }

    /// After a charge to its overflow bucket, returns whether the key is still as it was read.
    pub(super) fn is_unchanged(&self) -> bool {
        // Pairs with the fence before an inserting key's overflow bucket is read.
        fence(SeqCst);
        let Some((array, _)) = self.position else {
            return false;
        };
        match array.probe(to_stored(self.key.fingerprint())) {
            Probe::Found(_, state) => state.load(Acquire) == self.word,
            Probe::Vacant(_) => self.word == UNSET,
            // Unless it is being rebuilt, the array is full.
            Probe::Closed => self.word == UNSET && array.next().is_none(),
        }
    }
}

impl Table {
    /// Adds overflow buckets to the shard of `entry`, unless it has them or stores lock-outs.
    /// Returns the error for the write that found the table full. The number of buckets never
    /// changes, or keys would map to other buckets.
    pub(super) fn add_overflow_buckets(&self, entry: &Entry<'_>, pin: &Pin) -> CounterError {
        // A shared lock-out would deny keys for what other keys did.
        let is_lockout = entry.generation.first_meter.rule.is_lockout();
        let Some((array, _)) = entry
            .position
            .filter(|(array, _)| array.overflow_buckets == 0 && !is_lockout)
        else {
            return CounterError::NoCapacity;
        };
        let bucket_count = self.max_keys.load(Relaxed) / KEYS_PER_BUCKET / MAX_SHARDS;
        let _ = self.overflow_buckets.compare_exchange(
            0,
            bucket_count.clamp(MIN_BUCKETS, MAX_BUCKETS),
            Relaxed,
            Relaxed,
        );
        self.get_or_create_next(array, pin)
            .err()
            .unwrap_or(CounterError::Raced)
    }

    /// Marks the key of `entry` as inserting, which is the first step of taking a slot. A write is
    /// the second.
    pub(super) fn begin_insert(
        &self,
        entry: &Entry<'_>,
        capacity_factor: usize,
        now: u64,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        self.commit_counted(
            entry,
            word::create_inserting_word(),
            capacity_factor,
            now,
            pin,
        )
    }
}

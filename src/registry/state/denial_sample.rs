//! A fixed-size sample of the keys that a limit has recently denied most often.
//!
//! A key's hash selects a set of slots. A new key takes the slot with the lowest count in that set
//! and inherits the count as its *overestimate*, as in Metwally, Agrawal and El Abbadi's
//! Space-Saving. So a key with more than its slot's share of the denials is never evicted. At a
//! high denial rate only some denials are recorded, and each also represents those that are skipped
//! after it.
//!
//! The sample is plain words, so that the processes of a host file can share it. A slot's key takes
//! several words, and is valid only if they match their checksum. Each denial of the key rewrites
//! them if they do not, so a race or a killed process needs no repair.
//!
//! No decision depends on these counts, so all accesses are relaxed, and a race may credit a denial
//! to the key that has just taken the slot.

use std::hash::BuildHasher;
use std::io;

use super::stored_key::{KEY_WORD_COUNT, StoredKey};
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::Lazy;
use crate::store::host::{HostFile, SharedWords};
use crate::sync::Relaxed;
use crate::sync::hint::AtomicU64;

const NANOS_PER_SECOND: u64 = 1_000_000_000;
const NANOS_PER_MINUTE: u64 = 60 * NANOS_PER_SECOND;
/// The sets of a sample in the process, each of which is allocated when it is first used.
const PRIVATE_SET_COUNT: usize = 64;
/// The sets of a sample in a host file, which take 46 KB.
const SHARED_SET_COUNT: usize = 32;
const SLOTS_PER_SET: usize = 8;
/// A slot has the key's fingerprint, two counts of two words each, a checksum and the key.
const SLOT_WORD_COUNT: usize = 6 + KEY_WORD_COUNT;
/// Up to this many denials in a second are all recorded. Beyond that, the mean skip count grows
/// with the rate.
const MAX_UNSAMPLED_PER_SECOND: u64 = 1024;
/// The maximum mean skip count. A single skip count can be twice the mean.
const MAX_MEAN_SKIP_COUNT: u64 = 256;

type Set = [[AtomicU64; SLOT_WORD_COUNT]; SLOTS_PER_SET];

/// A count for one time interval. The low bits of the word hold the count, and the high bits the
/// interval's index.
#[derive(Clone, Copy)]
struct IntervalCount<'a>(&'a AtomicU64);

impl IntervalCount<'_> {
    const BITS: u32 = 40;

    fn decode(word: u64, interval: u64) -> u64 {
        if (word ^ interval << Self::BITS) >> Self::BITS == 0 {
            word % (1 << Self::BITS)
        } else {
            0
        }
    }

    fn get(self, interval: u64) -> u64 {
        Self::decode(self.0.load(Relaxed), interval)
    }

    fn add(self, interval: u64, amount: u64) {
        self.0.update(Relaxed, Relaxed, |word| {
            (interval << Self::BITS).wrapping_add(Self::decode(word, interval) + amount)
        });
    }
}

/// Counts for the current minute and the previous one.
#[derive(Clone, Copy)]
struct RecentCount<'a>([&'a AtomicU64; 2]);

impl<'a> RecentCount<'a> {
    fn select_minute(self, minute: u64) -> IntervalCount<'a> {
        IntervalCount(self.0[minute as usize % 2])
    }

    fn get(self, minute: u64) -> u64 {
        let previous = minute.wrapping_sub(1);
        self.select_minute(minute).get(minute) + self.select_minute(previous).get(previous)
    }

    fn add(self, minute: u64, amount: u64) {
        self.select_minute(minute).add(minute, amount);
    }

    /// Adds these counts to `target`, and clears them. They move by minute, so that they expire under
    /// a continuous stream of new keys.
    fn move_to(self, target: Self, minute: u64) {
        for minute in [minute, minute.wrapping_sub(1)] {
            let word = self.select_minute(minute).0.swap(0, Relaxed);
            target.add(minute, IntervalCount::decode(word, minute));
        }
    }
}

#[derive(Clone, Copy)]
struct Slot<'a> {
    fingerprint: &'a AtomicU64,
    denials: RecentCount<'a>,
    overestimate: RecentCount<'a>,
    checksum: &'a AtomicU64,
    key: &'a [AtomicU64; KEY_WORD_COUNT],
}

/// Returns a checksum that is the same in every process and release.
fn compute_checksum(fingerprint: u64, key_words: &[u64]) -> u64 {
    key_words.iter().fold(fingerprint, |checksum, word| {
        (checksum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}

impl<'a> Slot<'a> {
    fn new(words: &'a [AtomicU64; SLOT_WORD_COUNT]) -> Self {
        let [
            fingerprint,
            even_denials,
            odd_denials,
            even_overestimate,
            odd_overestimate,
            checksum,
            key @ ..,
        ] = words;
        Self {
            fingerprint,
            denials: RecentCount([even_denials, odd_denials]),
            overestimate: RecentCount([even_overestimate, odd_overestimate]),
            checksum,
            key,
        }
    }

    fn write_key(self, fingerprint: u64, key: &StoredKey) {
        let key_words = key.encode();
        let checksum = compute_checksum(fingerprint, &key_words);
        let words = self.key.iter().zip(key_words);
        for (word, value) in words.chain([(self.checksum, checksum)]) {
            // A key that is already there is not written, so its cache lines stay shared.
            if word.load(Relaxed) != value {
                word.store(value, Relaxed);
            }
        }
    }

    fn read_key(self, fingerprint: u64) -> Option<StoredKey> {
        let key_words = self.key.each_ref().map(|word| word.load(Relaxed));
        if compute_checksum(fingerprint, &key_words) != self.checksum.load(Relaxed) {
            return None;
        }
        StoredKey::decode(key_words)
    }
}

/// Returns the slot of `set` that has `fingerprint`, after evicting another key if there is none.
fn find_or_claim_slot(set: &Set, fingerprint: u64, minute: u64) -> Option<Slot<'_>> {
    let slots = || set.iter().map(Slot::new);
    loop {
        if let Some(slot) = slots().find(|slot| slot.fingerprint.load(Relaxed) == fingerprint) {
            return Some(slot);
        }
        let slot =
            slots().min_by_key(|slot| slot.denials.get(minute) + slot.overestimate.get(minute))?;
        let evicted = slot.fingerprint.load(Relaxed);
        if evicted != fingerprint
            && slot
                .fingerprint
                .compare_exchange(evicted, fingerprint, Relaxed, Relaxed)
                .is_ok()
        {
            slot.denials.move_to(slot.overestimate, minute);
            return Some(slot);
        }
    }
}

enum Storage {
    Private {
        this_second: AtomicU64,
        sets: Lazy<[Lazy<Set>; PRIVATE_SET_COUNT]>,
    },
    /// The count for this second, and then the sets.
    Shared(SharedWords),
}

pub(crate) struct DenialSample {
    clock: Clock,
    /// The sample's time minus the time of `clock`, wrapping.
    time_offset_nanos: u64,
    storage: Storage,
}

/// Returns the sets in the `words` of [`Storage::Shared`].
fn get_shared_sets(words: &[AtomicU64]) -> &[Set] {
    words[1..].as_chunks().0.as_chunks().0
}

impl DenialSample {
    pub(crate) fn new(clock: &Clock) -> Self {
        Self {
            clock: clock.clone(),
            time_offset_nanos: 0,
            storage: Storage::Private {
                this_second: AtomicU64::new(0),
                sets: Lazy::new(),
            },
        }
    }

    /// Returns the sample that the processes of `file` share for the limit `limit_name`.
    pub(crate) fn map(file: &HostFile, limit_name: &str, clock: &Clock) -> io::Result<Self> {
        let word_count = 1 + SHARED_SET_COUNT * SLOTS_PER_SET * SLOT_WORD_COUNT;
        let words = file.map_statistics(&format!("denials of {limit_name}"), word_count)?;
        Ok(Self {
            clock: clock.clone(),
            time_offset_nanos: file.time_offset_nanos,
            storage: Storage::Shared(words),
        })
    }

    fn now(&self) -> u64 {
        self.clock.now().wrapping_add(self.time_offset_nanos)
    }

    /// Returns the set of the key with `key_hash`, or `None` if there is no memory for it.
    fn get_or_create_set(&self, key_hash: KeyHash) -> Option<&Set> {
        match &self.storage {
            Storage::Private { sets, .. } => {
                let sets = sets.get_or_init(|| Some([(); _].map(|()| Lazy::new())))?;
                sets[key_hash.shard() % PRIVATE_SET_COUNT].get_or_init(|| Some(Set::default()))
            }
            Storage::Shared(words) => {
                get_shared_sets(words).get(key_hash.shard() % SHARED_SET_COUNT)
            }
        }
    }

    fn list_sets(&self) -> Vec<&Set> {
        match &self.storage {
            Storage::Private { sets, .. } => {
                let sets = sets.get().into_iter().flatten();
                sets.filter_map(Lazy::get).collect()
            }
            Storage::Shared(words) => get_shared_sets(words).iter().collect(),
        }
    }

    /// Records a denial of `key`, and returns how many denials this thread should skip before it
    /// records another.
    #[cold]
    pub(crate) fn record_denial(&self, key_hash: KeyHash, key: StoredKey) -> u64 {
        let now = self.now();
        let second = now / NANOS_PER_SECOND;
        let minute = now / NANOS_PER_MINUTE;
        let this_second = IntervalCount(match &self.storage {
            Storage::Private { this_second, .. } => this_second,
            Storage::Shared(words) => &words[0],
        });
        let second_count = this_second.get(second);
        // The skip count is random, so that sampling does not synchronise with periodic traffic.
        let random_bits = foldhash::quality::FixedState::default().hash_one((now, second_count));
        let skip_count = random_bits
            % (2 * (second_count / MAX_UNSAMPLED_PER_SECOND).min(MAX_MEAN_SKIP_COUNT) + 1);
        this_second.add(second, 1 + skip_count);

        let fingerprint = key_hash.fingerprint();
        if let Some(set) = self.get_or_create_set(key_hash)
            && let Some(slot) = find_or_claim_slot(set, fingerprint, minute)
        {
            slot.write_key(fingerprint, &key);
            slot.denials.add(minute, 1 + skip_count);
        }
        skip_count
    }

    /// Returns up to `max_count` keys, each with its denials in the current and the previous
    /// minute, in descending order.
    pub(crate) fn list_top_keys(&self, max_count: usize) -> Vec<(StoredKey, u64)> {
        let minute = self.now() / NANOS_PER_MINUTE;
        let read_slot = |slot: Slot<'_>| {
            let count = Some(slot.denials.get(minute)).filter(|&count| count > 0)?;
            let fingerprint = slot.fingerprint.load(Relaxed);
            Some((fingerprint, slot.read_key(fingerprint)?, count))
        };
        let slots = self.list_sets().into_iter().flatten().map(Slot::new);
        let mut entries: Vec<_> = slots.filter_map(read_slot).collect();
        // Two threads may each have given one key a slot.
        entries.sort_by_key(|&(fingerprint, ..)| fingerprint);
        entries.dedup_by(|(fingerprint, _, count), (kept_fingerprint, _, sum)| {
            let is_duplicate = fingerprint == kept_fingerprint;
            if is_duplicate {
                *sum += *count;
            }
            is_duplicate
        });
        entries.sort_by_key(|&(.., count)| std::cmp::Reverse(count));
        entries
            .into_iter()
            .take(max_count)
            .map(|(_, key, count)| (key, count))
            .collect()
    }
}

//! Keeps one rule's flood of keys from taking every slot of a file that other limits use too.
//!
//! The file has about 1.6 slots for each of `max_keys`. Once it holds well over `max_keys`, a rule
//! that has a large share of them gets no more slots, and the rest stay free for the other rules.
//! The flooding rule's new keys then use its own overflow buckets.

use super::file::HostFile;
use super::generation::Generation;
use crate::memory::Pin;
use crate::sync::Relaxed;

const SAMPLE_SIZE: usize = 4096;
/// The share of the slots in use from which a flood gets no more slots. `max_keys` keys fill 0.62,
/// which is lower by ten standard errors of the sample.
const CROWDED_SHARE: f64 = 0.70;
/// A rule with less than this share of the slots is not the flood.
const FLOOD_SHARE: f64 = 0.15;
/// A process samples the file again after one insert for this many slots, but not before
/// `MIN_INSERTS_PER_SAMPLE` inserts.
const SLOTS_PER_INSERT: u64 = 256;
const MIN_INSERTS_PER_SAMPLE: u64 = 16;
/// A sample that found a flood is repeated after this long.
const MAX_REFUSAL_NANOS: u64 = 100_000_000;

impl HostFile {
    /// Returns whether a new key under `generation` must leave the free slots to other rules.
    pub(super) fn is_flooding(&self, generation: &Generation, now: u64, pin: &Pin) -> bool {
        let check = &generation.flood_check;
        let keys = self.get_key_map();
        let slot_count = keys.lines.as_flattened().len() as u64;
        let inserts_per_sample = (slot_count / SLOTS_PER_INSERT).max(MIN_INSERTS_PER_SAMPLE);
        let is_refusal_stale = check.is_flooding.load(Relaxed)
            && now.abs_diff(check.sampled_at.load(Relaxed)) > MAX_REFUSAL_NANOS;
        if check.inserts_since_sample.fetch_add(1, Relaxed) >= inserts_per_sample
            || is_refusal_stale
        {
            check.inserts_since_sample.store(0, Relaxed);
            check.sampled_at.store(now, Relaxed);
            let is_idle = |label, value, time| self.is_idle((label, value), time, pin);
            let usage = keys.sample_usage(SAMPLE_SIZE, generation.number, now, is_idle);
            check.is_flooding.store(
                usage.used_share >= CROWDED_SHARE && usage.label_share >= FLOOD_SHARE,
                Relaxed,
            );
        }
        check.is_flooding.load(Relaxed)
    }
}

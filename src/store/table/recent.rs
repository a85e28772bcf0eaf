//! A cache of the generations for the rules of recently created limiters. Limiters with one rule
//! share a generation, as a table's keys do, so each limiter owns only its word.
//!
//! A thread removes a generation from its cache entry to examine it. A thread that finds the entry
//! empty creates its own generation.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ptr;

use super::generation::Generation;
use crate::Rule;
use crate::memory::PoolArc;
use crate::sync::AcqRel;
use crate::sync::hint::AtomicPtr;

/// Each entry is null, or owns a reference to its generation.
static GENERATION_CACHE: [AtomicPtr<Generation>; 256] =
    [const { AtomicPtr::new(ptr::null_mut()) }; _];

/// Returns a cached or new generation for `rule`. `now` is from the real clock.
pub(super) fn get_or_create_generation(rule: Rule, now: u64) -> PoolArc<Generation> {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(rule);
    let swap_entry = |new: *mut Generation| {
        let old = GENERATION_CACHE[hash as usize % GENERATION_CACHE.len()].swap(new, AcqRel);
        // SAFETY: the swap has transferred the entry's reference to this thread.
        (!old.is_null()).then(|| unsafe { PoolArc::from_raw(old) })
    };
    let cached = swap_entry(ptr::null_mut()).filter(|old| {
        old.first_meter.rule == rule && old.first_meter.has_half_span_remaining_at(now)
    });
    let generation = cached.unwrap_or_else(|| PoolArc::new(Generation::new(rule, now)));
    swap_entry(generation.clone().into_raw());
    generation
}

//! Random IDs for leases, queues, call logs and nodes.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

/// Returns a random number. Forked siblings have the same hasher state, so the time is hashed too.
pub(in crate::redis) fn generate_random() -> u64 {
    RandomState::new().hash_one(Instant::now())
}

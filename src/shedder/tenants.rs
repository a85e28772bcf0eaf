//! How long each tenant has recently held permits, in a fixed amount of memory.
//!
//! The table is a count-min sketch. A tenant has one counter in each row, and its usage is the
//! lowest of those. So a light tenant is taken for a heavy one only if they share every counter.
//! The counters are statistics, so all accesses are relaxed.

use crate::Key;
use crate::key::Secret;
use crate::sync::hint::AtomicU64;
use crate::sync::{Relaxed, select_size};

const ROW_COUNT: usize = 2;
const COLUMN_COUNT: usize = select_size(2048, 2);

/// A tenant's column in each row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tenant([u16; ROW_COUNT]);

impl Tenant {
    pub(super) fn from_key(key: Key<'_>) -> Self {
        let hash = Secret::get_global().hash_key(key).fingerprint();
        Self(std::array::from_fn(|row| {
            ((hash >> (16 * (row + 1))) as usize % COLUMN_COUNT) as u16
        }))
    }
}

pub(super) struct TenantUsage {
    /// Nanoseconds, one row after another.
    counters: Box<[AtomicU64]>,
}

impl TenantUsage {
    pub(super) fn new() -> Self {
        Self {
            counters: (0..ROW_COUNT * COLUMN_COUNT)
                .map(|_| AtomicU64::new(0))
                .collect(),
        }
    }

    fn iter_counters(&self, tenant: Tenant) -> impl Iterator<Item = &AtomicU64> {
        (0..ROW_COUNT)
            .map(move |row| &self.counters[row * COLUMN_COUNT + usize::from(tenant.0[row])])
    }

    pub(super) fn get_usage_nanos(&self, tenant: Tenant) -> u64 {
        self.iter_counters(tenant)
            .map(|counter| counter.load(Relaxed))
            .fold(u64::MAX, u64::min)
    }

    /// Replaces a charge of `old_nanos` to `tenant` with one of `new_nanos`.
    pub(super) fn correct_charge(&self, tenant: Tenant, old_nanos: u64, new_nanos: u64) {
        for counter in self.iter_counters(tenant) {
            counter.update(Relaxed, Relaxed, |usage| {
                usage.saturating_add(new_nanos).saturating_sub(old_nanos)
            });
        }
    }

    /// Halves every tenant's usage `halving_count` times.
    pub(super) fn decay(&self, halving_count: u32) {
        for counter in self
            .counters
            .iter()
            .filter(|counter| counter.load(Relaxed) != 0)
        {
            counter.update(Relaxed, Relaxed, |usage| usage.unbounded_shr(halving_count));
        }
    }
}
